"""The console's web server."""

import os
import socket
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from insitu_ros.console.api import Api
from insitu_ros.console.auth import add_security_headers, create_auth_middleware, select_token
from insitu_ros.errors import BadInput, InsituError, NameTaken, NoSuchObject, NoSuchTrack, TooLarge

if TYPE_CHECKING:
    from insitu_ros.ros.client import Client

STATIC_DIRECTORY = Path(__file__).parent / "static"
TOKEN_VARIABLE = "INSITU_CONSOLE_TOKEN"
WILDCARD_HOSTS = ("0.0.0.0", "::", "")
SHUTDOWN_TIMEOUT_SECONDS = 0.2  # short, since an open page's WebSocket never ends by itself
HTTP_STATUS_BY_ERROR_CODE = {
    BadInput.code: HTTPStatus.BAD_REQUEST,
    NoSuchObject.code: HTTPStatus.NOT_FOUND,
    NoSuchTrack.code: HTTPStatus.NOT_FOUND,
    NameTaken.code: HTTPStatus.CONFLICT,
    TooLarge.code: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
}


def run_server(client: "Client", host: str, port: int) -> None:
    """Print the page's URL, and serve until Ctrl-C. Port 0 selects any free port."""
    token = select_token(host, os.environ.get(TOKEN_VARIABLE))
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if _is_ipv6(host) else socket.AF_INET)
    except OSError as error:
        raise InsituError(f"The console cannot listen on {host}, port {port}: {error.strerror}.") from error
    bound_port = listener.getsockname()[1]
    print(f"The console is at {_format_url(host, bound_port, token)}", flush=True)
    web.run_app(
        create_application(client, token),
        sock=listener,
        handler_cancellation=True,  # so that closing a page ends its demonstration and its subscriptions
        shutdown_timeout=SHUTDOWN_TIMEOUT_SECONDS,
        print=None,
    )


def create_application(client: "Client", token: str | None) -> web.Application:
    application = web.Application(middlewares=[create_auth_middleware(token), _convert_errors])
    application.on_response_prepare.append(add_security_headers)
    application.add_routes([web.get("/", _serve_static_file), web.get("/{name}", _serve_static_file)])
    application.add_routes(Api(client).build_routes())
    return application


def _is_ipv6(host: str) -> bool:
    return ":" in host


def _format_url(host: str, port: int, token: str | None) -> str:
    if host in WILDCARD_HOSTS:
        host = socket.gethostname()
    elif _is_ipv6(host):
        host = f"[{host}]"
    query = f"?{urlencode({'token': token})}" if token else ""
    return f"http://{host}:{port}/{query}"


async def _serve_static_file(request: web.Request) -> web.FileResponse:
    """Replaces aiohttp's static route, which rejects the symbolic links that `colcon --symlink-install` creates."""
    path_by_name = {path.name: path for path in STATIC_DIRECTORY.iterdir()}
    name = request.match_info.get("name", "index.html")
    if name not in path_by_name:
        raise web.HTTPNotFound
    return web.FileResponse(path_by_name[name])


@web.middleware
async def _convert_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Convert an expected exception to an HTTP error, with a plain-text body that the page can display."""
    try:
        return await handler(request)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"])) or "body"
        return web.Response(status=HTTPStatus.BAD_REQUEST, text=f"{field_path}: {first_error['msg']}")
    except InsituError as error:
        status = HTTP_STATUS_BY_ERROR_CODE.get(error.code, HTTPStatus.SERVICE_UNAVAILABLE)
        return web.Response(status=status, text=str(error))
