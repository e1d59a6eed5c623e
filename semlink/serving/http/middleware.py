"""The middleware of every HTTP request: request id, origin and API key checks, memory budget, metrics and log."""

import time
from contextlib import suppress
from urllib.parse import urlsplit

from prometheus_client import Histogram
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from semlink.auth import check_api_key
from semlink.errors import BusyError, ForbiddenError, SemlinkError, UnauthorizedError, drop_traceback, sanitize_error
from semlink.schemas.requests import MAX_BODY_BYTES
from semlink.serving.telemetry import LATENCY_BUCKETS_S, log_event, resolve_request_id
from semlink.settings import Settings

CLIENT_CLOSED_REQUEST = 499
_NOSNIFF_HEADER = (b"x-content-type-options", b"nosniff")
_EXEMPT_BYTES = 2**16  # Of each body, so that short requests pass while large ones exhaust the budget.
_REQUEST_SECONDS = Histogram(
    "semlink_request_seconds", "Request latency.", ["route", "status"], buckets=LATENCY_BUCKETS_S
)


def build_error_response(error: SemlinkError) -> JSONResponse:
    drop_traceback(error)
    headers = {"Retry-After": str(error.retry_after_s)} if isinstance(error, BusyError) else {}
    if isinstance(error, UnauthorizedError):
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(error.to_payload(), error.status, headers)


class RequestMiddleware:
    """Plain ASGI, because Starlette's middleware class takes longer than a short message's channel simulation."""

    def __init__(self, app: ASGIApp, service: str, settings: Settings) -> None:
        self._app = app
        self._service = service
        self._settings = settings
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time = time.perf_counter()
        headers = Headers(scope=scope)
        request_id = resolve_request_id(headers.get("x-request-id", ""))
        scope["request_id"] = request_id
        status = 0
        received_bytes = 0
        reserved_bytes = 0

        async def receive_within_budget() -> Message:
            nonlocal received_bytes, reserved_bytes
            if not received_bytes:
                declared_size = int(headers.get("content-length", 0))
                self._check_budget(declared_size, declared_size - _EXEMPT_BYTES)
            message = await receive()
            received_bytes += len(message.get("body", b""))
            added_bytes = received_bytes - _EXEMPT_BYTES - reserved_bytes
            if added_bytes > 0:
                self._check_budget(received_bytes, added_bytes)
                reserved_bytes += added_bytes
                self._buffered_bytes += added_bytes
            return message

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode()), _NOSNIFF_HEADER]
            await send(message)

        try:
            self._check_access(scope, headers)
            await self._app(scope, receive_within_budget, send_with_headers)
        except ClientDisconnect as error:
            drop_traceback(error)
        except Exception as error:
            sanitized_error = sanitize_error(error, self._service)
            if not status:
                await build_error_response(sanitized_error)(scope, receive, send_with_headers)
        finally:
            self._buffered_bytes -= reserved_bytes
            _record_request(scope, status, time.perf_counter() - start_time)

    def _check_budget(self, body_size: int, added_size: int) -> None:
        """A body that exceeds MAX_BODY_BYTES by itself passes here, and gets status 413 from its reader."""
        if added_size > 0 and self._buffered_bytes + added_size > MAX_BODY_BYTES >= body_size:
            raise BusyError(f"the {self._service} is buffering its limit of large requests: try again shortly")

    def _check_access(self, scope: Scope, headers: Headers) -> None:
        if scope["method"] not in ("GET", "HEAD") and _is_cross_origin(headers):
            raise ForbiddenError("a web page from another origin may not call this service")
        if self._settings.api_key and "/v1/" in scope["path"]:
            check_api_key(self._settings, headers.get("authorization"), headers.get("x-api-key"))


def _record_request(scope: Scope, status: int, elapsed_s: float) -> None:
    """`status` is 0 if the client disconnected before the response."""
    route = getattr(scope.get("route"), "path", "unknown")
    _REQUEST_SECONDS.labels(route, status or CLIENT_CLOSED_REQUEST).observe(elapsed_s)
    if (scope["method"] != "GET" or status >= 400) and not route.startswith("/health"):
        fields = {"route": route, "ms": round(1000 * elapsed_s, 2)} | scope.get("logged", {})
        log_event("request", scope["request_id"], status or CLIENT_CLOSED_REQUEST, **fields)


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers send Sec-Fetch-Site over HTTPS and on loopback. Elsewhere they send only Origin."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    with suppress(ValueError):
        return "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host")
    return True
