"""Access control. The console shows a camera and can delete objects, so pages of other sites must not reach it."""

import hashlib
import ipaddress
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

TOKEN_BYTE_COUNT = 18  # 144 random bits, or 24 characters in a URL
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def select_token(host: str, configured_token: str | None = None) -> str | None:
    """Return the token to require: `configured_token` if set, else a random one, or None if `host` is loopback."""
    if configured_token:
        return configured_token
    return None if _is_loopback(host) else secrets.token_urlsafe(TOKEN_BYTE_COUNT)


def create_auth_middleware(token: str | None) -> Middleware:
    @web.middleware
    async def auth_middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if _is_cross_site(request):
            raise web.HTTPForbidden(text="Requests from other sites are refused.")
        if token is not None:
            _require_token(token, request)
        elif not _is_loopback(request.url.host):
            # DNS rebinding: a site that resolves its own name to 127.0.0.1 passes the same-origin check.
            raise web.HTTPForbidden(text="This console accepts requests for localhost only.")
        return await handler(request)

    return auth_middleware


async def add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-cache")


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _is_cross_site(request: web.Request) -> bool:
    origin = request.headers.get("Origin")
    if origin is not None:
        _, _, origin_host = origin.partition("://")
        if origin_host != request.host:
            return True
    if request.path == "/":
        return False  # another site may link to the page
    # For an embedded image, a browser sends Sec-Fetch-Site but no Origin.
    return request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")


def _require_token(token: str, request: web.Request) -> None:
    """Return if the request has the session cookie, and raise 401 if it has no valid credential.

    A token in the query is exchanged for the cookie by a redirect, which removes it from the address bar.
    """
    cookie_name = f"insitu-{request.url.port}"  # browsers do not separate a host's cookies by port
    cookie_value = _compute_digest(token)
    if _are_secrets_equal(request.query.get("token", ""), token):
        redirect = web.HTTPSeeOther("/")
        redirect.set_cookie(cookie_name, cookie_value, httponly=True, samesite="Lax")
        raise redirect
    if not _are_secrets_equal(request.cookies.get(cookie_name, ""), cookie_value):
        raise web.HTTPUnauthorized(text="This console requires its token. Open the URL that it printed at startup.")


def _are_secrets_equal(actual: str, expected: str) -> bool:
    """Compare in constant time. The strings are hashed first, since `compare_digest` accepts only ASCII text."""
    return secrets.compare_digest(_compute_digest(actual), _compute_digest(expected))


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
