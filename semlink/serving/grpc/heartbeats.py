"""Server-side detection of a frozen client whose long-lived stream has the slow-link ping timeout.

While such a stream is open, `Connection` sends a health check every second on a second TCP connection, where it is not
queued behind the stream's data. The stream and the checks carry the same client id.
"""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from semlink.serving.grpc.transport import CLIENT_ID_KEY, SUBSCRIBE_METHOD

HEARTBEAT_TIMEOUT_S = 4.0
_POLL_INTERVAL_S = 0.25


class HeartbeatInterceptor(grpc.ServerInterceptor):
    """Cancels a subscription whose client has started no call for `HEARTBEAT_TIMEOUT_S`."""

    def __init__(self) -> None:
        self._heartbeats: dict[str, threading.Event] = {}

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        handler = continuation(details)
        client_id = dict(details.invocation_metadata).get(CLIENT_ID_KEY, "")
        if heartbeat := self._heartbeats.get(client_id):
            heartbeat.set()
        if not (client_id and handler and details.method == SUBSCRIBE_METHOD):
            return handler

        def subscribe(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
            threading.Thread(target=self._watch, args=(client_id, context), daemon=True).start()
            return handler.stream_stream(requests, context)

        return grpc.stream_stream_rpc_method_handler(
            subscribe, handler.request_deserializer, handler.response_serializer
        )

    def _watch(self, client_id: str, context: grpc.ServicerContext) -> None:
        """Count polls instead of elapsed time, so that a pause of this process is not attributed to the client."""
        heartbeat = self._heartbeats[client_id] = threading.Event()
        silent_poll_count = 0
        while context.is_active():
            time.sleep(_POLL_INTERVAL_S)
            silent_poll_count += 1
            if heartbeat.is_set():
                heartbeat.clear()
                silent_poll_count = 0
            if silent_poll_count * _POLL_INTERVAL_S >= HEARTBEAT_TIMEOUT_S:
                context.cancel()
        if self._heartbeats.get(client_id) is heartbeat:
            del self._heartbeats[client_id]
