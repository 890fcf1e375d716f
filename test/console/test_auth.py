"""Access control and request validation, through HTTP requests to a running `insitu console`."""

from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from insitu_ros.console.auth import select_token

WEBSOCKET_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


def send_request(console_url, path, headers=(), body=None):
    connection = HTTPConnection(urlsplit(console_url).netloc, timeout=30)
    connection.request("POST" if body else "GET", path, body, dict(headers))
    response = connection.getresponse()
    connection.close()
    return response


@pytest.mark.integration
@pytest.mark.parametrize("host", ["127.0.0.1:8765", "localhost:9000", "[::1]:8765"])
def test_loopback_hosts_are_served_on_any_forwarded_port(offline_console_url, host):
    response = send_request(offline_console_url, "/", {"Host": host, "Origin": f"http://{host}"})
    assert response.status == 200
    assert "default-src 'self'" in response.headers["Content-Security-Policy"]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("path", "headers", "body"),
    [
        ("/", {"Host": "other.example"}, None),
        ("/api/objects", {"Host": "localhost.other.example:8765"}, None),
        ("/api/forget", {"Origin": "http://other.example"}, '{"name": "mug"}'),
        ("/api/forget", {"Origin": "http://127.0.0.1:1"}, '{"name": "mug"}'),
        ("/api/forget", {"Origin": "null"}, '{"name": "mug"}'),
        ("/api/live", {**WEBSOCKET_HEADERS, "Origin": "http://other.example"}, None),
        ("/api/thumbnail?name=mug", {"Sec-Fetch-Site": "cross-site"}, None),
        ("/api/export", {"Sec-Fetch-Site": "same-site"}, None),
    ],
)
def test_cross_site_requests_are_forbidden(offline_console_url, path, headers, body):
    assert send_request(offline_console_url, path, headers, body).status == 403


@pytest.mark.integration
@pytest.mark.parametrize(
    ("path", "body", "expected_status"),
    [
        ("/api/forget", None, 405),
        ("/api/forget", "{", 400),
        ("/api/rename", '{"name": "mug", "to": 5}', 400),
        ("/api/teach", '{"name": "mug", "roi": [-1, 0, 5, 5]}', 400),
        ("/api/objects?limit=100000", None, 400),
        ("/..%2Fserver.py", None, 404),
    ],
)
def test_invalid_requests_are_rejected(offline_console_url, path, body, expected_status):
    assert send_request(offline_console_url, path, body=body).status == expected_status


def test_every_host_but_loopback_gets_a_random_token():
    for host in ("127.0.0.1", "::1", "localhost"):
        assert select_token(host) is None
    tokens = {select_token(host) for host in ("0.0.0.0", "::", "", "192.0.2.7", "robot.example")}
    assert len(tokens) == 5
    assert min(map(len, tokens)) >= 24
    assert select_token("0.0.0.0", configured_token="") is not None


@pytest.mark.integration
def test_configured_token_is_required_for_every_path(start_console):
    url = start_console("no_nodes", INSITU_CONSOLE_TOKEN="test token é")
    for path in ("/", "/main.js", "/api/objects", "/api/live", "/?token=wrong", "/?token="):
        assert send_request(url, path).status == 401

    redirect = send_request(url, f"/?{urlsplit(url).query}")
    cookie, _, cookie_attributes = redirect.headers["Set-Cookie"].partition(";")
    assert redirect.status == 303
    assert redirect.headers["Location"] == "/"
    assert "HttpOnly" in cookie_attributes

    assert send_request(url, "/", {"Cookie": cookie}).status == 200
    assert send_request(url, "/", {"Cookie": cookie + "0"}).status == 401
    assert send_request(url, "/api/forget", {"Cookie": cookie, "Origin": "http://other.example"}, "{}").status == 403
