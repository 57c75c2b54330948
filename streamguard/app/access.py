"""Access control for every request: the Host header, the origin and the token."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK_ADDRESS = "127.0.0.1"
_SAFE_METHODS = ("GET", "HEAD")
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",  # Keeps unprotected audio out of the browser's disk cache.
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; object-src 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_TOKEN_MESSAGE = "This link is incomplete or out of date. Open the link that streamguard showed when it started."


class AccessPolicy:
    """The token is the first segment of every path. A cookie would also be sent to every other port of the host."""

    def __init__(self, port: int) -> None:
        self.host = LOOPBACK_ADDRESS if port == 80 else f"{LOOPBACK_ADDRESS}:{port}"  # Browsers omit the default port.
        self.origin = f"http://{self.host}"
        self.token = secrets.token_urlsafe(24)
        self._launch_token: str | None = None

    @property
    def page_url(self) -> str:
        return f"{self.origin}/{self.token}/"

    def create_launch_url(self) -> str:
        """Return a URL that redirects to `page_url` once. Other users can read a browser's command line."""
        self._launch_token = secrets.token_urlsafe(24)
        return f"{self.origin}/{self._launch_token}"

    def redeem_launch_token(self, token: str) -> bool:
        """Return whether `token` is that of the launch URL, which is then no longer valid."""
        is_valid = self._launch_token is not None and _compare_tokens(token, self._launch_token)
        if is_valid:
            self._launch_token = None
        return is_valid

    def find_header_violation(self, method: str, headers: Headers) -> str | None:
        """Return the reason to refuse a request for another host name (DNS rebinding) or from another origin."""
        if headers.getlist("host") != [self.host]:
            return f"The Host header must be {self.host}."
        # Browsers send no Origin with most GET requests, but they do send Sec-Fetch-Site.
        origin = headers.get("origin", self.origin if method in _SAFE_METHODS else None)
        if origin != self.origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            return f"The request must come from {self.origin}."
        return None


class AccessMiddleware:
    """Refuses the requests that `policy` does not allow, and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        await self._select_handler(scope)(scope, receive, send_with_headers)

    def _select_handler(self, scope: Scope) -> ASGIApp:
        if violation := self._policy.find_header_violation(scope["method"], Headers(scope=scope)):
            return PlainTextResponse(violation, 403)
        token = scope["path"].removeprefix("/").partition("/")[0]
        if _compare_tokens(token, self._policy.token):
            return self._app
        if self._policy.redeem_launch_token(token):
            return RedirectResponse(self._policy.page_url, 303)
        return PlainTextResponse(_TOKEN_MESSAGE, 403)


def _compare_tokens(actual: str, expected: str) -> bool:
    return secrets.compare_digest(actual.encode(errors="replace"), expected.encode())  # It refuses a non-ASCII str.
