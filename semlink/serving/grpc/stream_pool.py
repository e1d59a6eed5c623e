"""Requests and replies over a pool of long-lived gRPC streams, which have half the latency of unary calls."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grpc

from semlink.serving.grpc.connection import GrpcConnection

_MAX_USE_COUNT = 8  # A stream stays with one replica, so load is balanced only as streams are replaced.
_IDLE_TIMEOUT_S = 1.0  # An open stream occupies one of the server's threads, and delays its shutdown.
_REAP_INTERVAL_S = 0.25


class _Stream:
    def __init__(self, method: Callable[..., Any], metadata: Any) -> None:
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.replies = method(iter(self.requests.get, None), metadata=metadata)
        self.open_time = time.monotonic()
        self.expiry_time = math.inf
        self.use_count = 0


class StreamPool[Request, Reply]:
    """Calls a bidirectional streaming method that replies to each request in order. A stream has one user at a time."""

    def __init__(self, connection: GrpcConnection, method: Callable[..., Iterator[Reply]]) -> None:
        self._connection = connection
        self._method = method
        self._open_streams: set[_Stream] = set()
        self._idle_streams: list[_Stream] = []
        self._lock = threading.Lock()

    def call(self, request: Request, timeout_s: float) -> Reply:
        return self._connection.call(partial(self._call_once, request), timeout_s)

    def _call_once(self, request: Request, timeout: float, metadata: Any) -> Reply:
        stream = self._acquire_stream(time.monotonic() + timeout, metadata)
        stream.requests.put(request)
        try:
            reply: Reply = next(stream.replies)
        except grpc.RpcError:
            with self._lock:
                stream.expiry_time = 0
                self._idle_streams = []  # They may lead to the same failed server.
            raise
        self._release_stream(stream)
        return reply

    def _acquire_stream(self, deadline: float, metadata: Any) -> _Stream:
        with self._lock:
            if not self._open_streams:
                threading.Thread(target=self._reap_streams, daemon=True).start()
            stream = self._idle_streams.pop() if self._idle_streams else _Stream(self._method, metadata)
            stream.expiry_time = deadline
            self._open_streams.add(stream)
        return stream

    def _release_stream(self, stream: _Stream) -> None:
        stream.use_count += 1
        with self._lock:
            now = time.monotonic()
            stream.expiry_time = now + _IDLE_TIMEOUT_S
            is_exempt = self._connection.is_single_server and now < stream.open_time + _IDLE_TIMEOUT_S
            if stream.use_count >= _MAX_USE_COUNT and not is_exempt:
                stream.requests.put(None)
            elif stream in self._open_streams:
                self._idle_streams.append(stream)

    def _reap_streams(self) -> None:
        """Cancel the streams that are idle or past their deadline, until none is open."""
        while True:
            time.sleep(_REAP_INTERVAL_S)
            with self._lock:
                now = time.monotonic()
                for stream in [stream for stream in self._open_streams if stream.expiry_time <= now]:
                    self._open_streams.remove(stream)
                    stream.replies.cancel()
                    stream.requests.put(None)
                self._idle_streams = [stream for stream in self._idle_streams if stream in self._open_streams]
                if not self._open_streams:
                    return
