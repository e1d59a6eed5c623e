"""A receiver's subscription to the base station."""

import logging
import queue
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from semlink.auth import get_receiver_token
from semlink.errors import sanitize_error
from semlink.protos.basestation_pb2 import Status, Update
from semlink.protos.basestation_pb2_grpc import BaseStationStub
from semlink.serving.grpc.connection import GrpcConnection
from semlink.serving.lifecycle import trim_heap
from semlink.settings import Settings
from semlink_receiver.consistency import ConsistencyGuard, SubscriptionState
from semlink_receiver.update_handler import UpdateHandler

_RETRY_DELAY_S = 0.2
_log = logging.getLogger("semlink")


class SubscriptionClient:
    """Between `start` and `close`, a thread applies updates, and subscribes again whenever the stream ends."""

    def __init__(self, handler: UpdateHandler, guard: ConsistencyGuard, settings: Settings) -> None:
        self._handler = handler
        self._guard = guard
        self._connection = GrpcConnection("base station", settings.subscription_address, settings)
        self._metadata = (*self._connection.metadata, ("authorization", f"Bearer {get_receiver_token(settings)}"))
        self._thread = threading.Thread(target=self._run_subscriptions, name="subscription", daemon=True)
        self._closed = threading.Event()
        self._call_lock = threading.Lock()
        self._call: Any = None
        self._last_warning = ""

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Cancel the stream, and wait for the update that is being applied."""
        with self._call_lock:
            self._closed.set()
            if self._call is not None:
                self._call.cancel()
        self._thread.join()

    def _run_subscriptions(self) -> None:
        while not self._closed.is_set():
            self._subscribe_once()
            self._closed.wait(_RETRY_DELAY_S)

    def _subscribe_once(self) -> None:
        statuses = queue.SimpleQueue[Status | None]()
        statuses.put(Status(offer=self._handler.build_offer(), challenge=self._handler.begin_subscription()))
        was_connected = False
        cause = ""
        try:
            for update in self._open_stream(iter(statuses.get, None)):
                was_connected = True
                statuses.put(self._handle_update(update))
        except grpc.RpcError as error:
            rejection = self._connection.parse_error(error)
            if rejection is not None:
                cause = f"the base station rejects this receiver: {rejection}"
                self._log_warning(cause)
        statuses.put(None)
        if was_connected:  # The fault may be this receiver's, and a push may have happened meanwhile.
            self._guard.set_state(SubscriptionState.CONNECTING)
        else:
            self._guard.set_state(SubscriptionState.OFFLINE, cause)

    def _open_stream(self, statuses: Iterator[Status]) -> Iterator[Update]:
        subscribe = BaseStationStub(self._connection.channel).Subscribe
        # While CONNECTING, requests are blocked, so the call must fail fast.
        wait_for_ready = self._guard.state is SubscriptionState.OFFLINE
        with self._call_lock:
            if self._closed.is_set():
                return iter(())
            self._call = subscribe(statuses, metadata=self._metadata, wait_for_ready=wait_for_ready)
            return self._call

    def _handle_update(self, update: Update) -> Status:
        installer = self._handler.installer
        previous_manifest = installer.manifest
        if update.HasField("identity"):
            self._guard.set_state(SubscriptionState.CONNECTING)
        elif update.HasField("desired") and self._guard.state is not SubscriptionState.UNTRUSTED:
            # Restart the timeout before any task becomes stale, so that its requests wait instead of failing.
            self._guard.set_state(self._guard.state)
        status = Status(update=update.id)
        try:
            status.missing_blocks.extend(self._handler.apply_update(update))
            status.missing_pushes.extend(installer.get_missing_entries())
        except Exception as error:  # No update may end the thread.
            reportable_error = sanitize_error(error, "receiver")
            status.error = str(reportable_error)
            status.error_status = reportable_error.status
        self._advance_state(update)
        if installer.manifest is not previous_manifest:
            self._guard.notify_installed()
            trim_heap()  # The LDPC decoder's buffers, and the graphs of replaced components.
        status.offer.CopyFrom(self._handler.build_offer())
        return status

    def _advance_state(self, update: Update) -> None:
        guard = self._guard
        authentication_error = self._handler.authentication_error
        if authentication_error is not None:
            self._log_warning(authentication_error)
            guard.set_state(SubscriptionState.UNTRUSTED, authentication_error)
        elif update.HasField("desired"):
            is_first = guard.state is SubscriptionState.CONNECTING
            guard.set_state(SubscriptionState.LOADING_GALLERIES if is_first else guard.state, update.desired.error)
        elif update.HasField("synced"):
            self._last_warning = ""
            guard.set_state(SubscriptionState.ONLINE)

    def _log_warning(self, message: str) -> None:
        """Log `message`, unless it repeats the previous one."""
        if message != self._last_warning:
            self._last_warning = message
            _log.warning("%s", message)
