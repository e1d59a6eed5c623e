"""uvicorn's HTTP/1.1 protocol, with a timeout on stalled peers and support for TCP half-close."""

import asyncio
import socket
from typing import TYPE_CHECKING, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from semlink.schemas import deadlines

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_CHECKS_PER_TIMEOUT = 12
_RESET_POLL_INTERVAL_S = 0.05
_STATUS_LINE_PREFIX = b"HTTP/1.1 "


def make_server_config(app: ASGIApp, host: str, port: int) -> uvicorn.Config:
    """Return a configuration that does not depend on WEB_CONCURRENCY or FORWARDED_ALLOW_IPS, which uvicorn reads."""
    return uvicorn.Config(
        app,
        host=host,
        port=port,
        http=HttpProtocol,
        ws="none",
        workers=1,
        proxy_headers=False,
        forwarded_allow_ips=[],
        log_config=None,
        access_log=False,
    )


class HttpProtocol(HttpToolsProtocol):
    """Aborts a connection whose peer makes no progress for `STALL_TIMEOUT_S`.

    Progress is a complete header section, part of a body, or reading part of a response. Partial headers do not count.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._stalled_check_count = 0
        self._write_buffer_size = 0
        self._schedule_stall_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stall_timer.cancel()
        super().connection_lost(exc)

    def on_headers_complete(self) -> None:
        self._stalled_check_count = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._stalled_check_count = 0
        super().on_body(body)

    def eof_received(self) -> bool:  # type: ignore[override]
        """Keep the connection open if a complete request awaits its response. asyncio's TLS has no half-close."""
        cycle = self.cycle
        if self.scheme == "https" or cycle is None or cycle.response_complete or cycle.more_body:
            return False
        cycle.keep_alive = False
        cycle.waiting_for_100_continue = False
        if not (cycle.response_started or self.pipeline):
            # close() and shutdown(SHUT_WR) both send FIN, but only a closed socket replies to data with RST.
            cycle.transport = cast(asyncio.Transport, _PrefixedTransport(self.transport))
            self.loop.call_soon(self._poll_for_reset)
        return True

    def _poll_for_reset(self) -> None:
        """The event loop stops reading at EOF, so it would not report the reset."""
        if self.transport.is_closing():
            return
        if self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
        else:
            self.loop.call_later(_RESET_POLL_INTERVAL_S, self._poll_for_reset)

    def _schedule_stall_check(self) -> None:
        self._stall_timer = self.loop.call_later(deadlines.STALL_TIMEOUT_S / _CHECKS_PER_TIMEOUT, self._check_stall)

    def _check_stall(self) -> None:
        size = self.transport.get_write_buffer_size()
        stalled = size == self._write_buffer_size and (size > 0 or self._awaits_request_data())
        self._write_buffer_size = size
        self._stalled_check_count = self._stalled_check_count + 1 if stalled else 0
        # The extra interval lets the timeout in `bodies.bounded` respond first.
        if self._stalled_check_count > _CHECKS_PER_TIMEOUT:
            self.transport.abort()  # close() would wait for the write buffer to drain.
        else:
            self._schedule_stall_check()

    def _awaits_request_data(self) -> bool:
        if self.cycle is None or self.cycle.response_complete:
            return True
        return self.cycle.more_body and not (self.flow.read_paused or self.pipeline)


class _PrefixedTransport:
    """Sends the constant start of the status line at once, and omits it from the response that follows."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._prefix = _STATUS_LINE_PREFIX
        self.close = transport.close
        self.is_closing = transport.is_closing
        transport.write(self._prefix)

    def write(self, data: bytes) -> None:
        self._transport.write(data.removeprefix(self._prefix))
        self._prefix = b""
