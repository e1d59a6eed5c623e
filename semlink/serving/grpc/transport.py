"""A gRPC client channel that tolerates slow links, detects dead peers, and is not subject to DNS backoff."""

import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, partialmethod
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from semlink.io.files import read_file
from semlink.settings import Settings

LIVE = "live"  # The health check of this name passes as long as the process responds.
# gRPC's own threads acknowledge pings however busy Python is, so pings detect a frozen peer before a deadline does.
PING_TIMEOUT_S = 3
# On a slow link, a ping is queued behind megabytes of data, and receiving data does not reset its timeout.
SLOW_LINK_PING_TIMEOUT_S = 300
# A subscription is too long-lived to retry, so it always assumes a slow link. See `semlink.serving.grpc.heartbeats`.
SUBSCRIBE_METHOD = "/semlink.v1.BaseStation/Subscribe"
CLIENT_ID_KEY = "semlink-client-id"

_CLIENT_OPTIONS = {
    "grpc.lb_policy_name": "round_robin",
    "grpc.enable_http_proxy": 0,
    # By default gRPC gives a connection 20 s to open, and waits up to two minutes before it retries.
    "grpc.min_reconnect_backoff_ms": 2000,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.dns_min_time_between_resolutions_ms": 500,
}
_PROBE_INTERVAL_S = 1.0
_UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
type _Metadata = tuple[tuple[str, str], ...]
_on_slow_link = ContextVar("on_slow_link", default=False)


def make_transport_options(ping_timeout_s: int) -> dict[str, int]:
    """Return the options that clients and servers share."""
    return {
        "grpc.max_receive_message_length": 8 * 2**20,  # A chunk, and the longest trace beside it.
        "grpc.keepalive_time_ms": 1000,
        "grpc.keepalive_timeout_ms": 1000 * ping_timeout_s,
        "grpc.http2.ping_timeout_ms": 1000 * ping_timeout_s,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_pings_without_data": 0,
    }


@contextmanager
def assume_slow_link(enabled: bool) -> Iterator[None]:
    """If `enabled`, give each call that starts in this block a new TCP connection with the long ping timeout."""
    with _on_slow_link.set(enabled):
        yield


class _Channel:
    """A gRPC channel that closes when it is no longer referenced."""

    def __init__(self, target: str, credentials: grpc.ChannelCredentials | None, *, slow_link: bool = False) -> None:
        options = _CLIENT_OPTIONS | make_transport_options(SLOW_LINK_PING_TIMEOUT_S if slow_link else PING_TIMEOUT_S)
        options["grpc.use_local_subchannel_pool"] = int(slow_link)
        if credentials:
            self.grpc_channel = grpc.secure_channel(target, credentials, list(options.items()))
        else:
            self.grpc_channel = grpc.insecure_channel(target, list(options.items()))
        self.slow_link = slow_link
        weakref.finalize(self, self.grpc_channel.close).atexit = False

    def probe(self, metadata: _Metadata = (), timeout_s: float = _PROBE_INTERVAL_S) -> grpc.StatusCode:
        check = health_pb2_grpc.HealthStub(self.grpc_channel).Check
        try:
            check(health_pb2.HealthCheckRequest(service=LIVE), timeout=timeout_s, metadata=metadata)
        except grpc.RpcError as error:
            return error.code()
        return grpc.StatusCode.OK


class Connection:
    """Takes the place of a `grpc.Channel` in a stub. From the first call on, a thread monitors the shared channel.

    While that is unavailable, the thread cancels slow-link calls, whose own pings would take minutes to time out.
    If `uses_dns`, it also tries a new channel every second: after failed lookups, gRPC's resolver backs off for up to
    120 s, which no option controls.
    """

    def __init__(self, target: str, settings: Settings, *, uses_dns: bool) -> None:
        files = settings.get_tls_files()
        credentials = grpc.ssl_channel_credentials(*map(read_file, files)) if files else None
        self._open_channel = partial(_Channel, target, credentials)
        self._uses_dns = uses_dns
        self._metadata = ((CLIENT_ID_KEY, secrets.token_hex(8)),)
        self._channel = self._open_channel()
        self._candidate: _Channel | None = None
        self._channels_by_call = weakref.WeakKeyDictionary[grpc.Call, _Channel]()
        self._monitor_started = threading.Lock()

    def _bind_method(self, kind: str, method: str, **method_kwargs: Any) -> Callable[..., Any]:
        def invoke(request: Any, **options: Any) -> Any:
            if self._monitor_started.acquire(blocking=False):
                threading.Thread(target=_monitor, args=[weakref.WeakMethod(self._check_peer)], daemon=True).start()
            channel = self._channel
            if _on_slow_link.get() or method == SUBSCRIBE_METHOD:
                channel = self._open_channel(slow_link=True)
                options["metadata"] = (*options.get("metadata", ()), *self._metadata)
            result = getattr(channel.grpc_channel, kind)(method, **method_kwargs)(request, **options)
            if isinstance(result, grpc.Call):  # A response stream keeps its channel open.
                self._channels_by_call[result] = channel
            return result

        return invoke

    unary_unary = partialmethod(_bind_method, "unary_unary")
    unary_stream = partialmethod(_bind_method, "unary_stream")
    stream_unary = partialmethod(_bind_method, "stream_unary")
    stream_stream = partialmethod(_bind_method, "stream_stream")

    def _check_peer(self) -> None:
        slow_link_calls = [call for call, channel in self._channels_by_call.copy().items() if channel.slow_link]
        if not (self._uses_dns or slow_link_calls):
            return
        if self._channel.probe(self._metadata) != grpc.StatusCode.UNAVAILABLE:
            self._candidate = None
            return
        if self._uses_dns:
            self._replace_channel()
        # The shared channel also fails when another call's data delays its pings, or while it backs off.
        if slow_link_calls and self._open_channel(slow_link=True).probe(self._metadata, PING_TIMEOUT_S) in _UNREACHABLE:
            for call in slow_link_calls:
                call.cancel()

    def _replace_channel(self) -> None:
        """Switch to a new channel if that reaches the peer."""
        candidate = self._candidate or self._open_channel()
        status = candidate.probe(self._metadata)
        self._candidate = candidate if status == grpc.StatusCode.DEADLINE_EXCEEDED else None  # It may be resolving.
        if status not in _UNREACHABLE:
            self._channel = candidate


def _monitor(reference: weakref.WeakMethod[Callable[[], None]]) -> None:
    """Run until the connection is garbage collected."""
    while True:
        time.sleep(_PROBE_INTERVAL_S)
        if (check_peer := reference()) is None:
            return
        check_peer()
        del check_peer
