"""The base station's end of one subscription: sends updates, and matches acknowledgments to them."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress

import grpc

from semlink.errors import DeadlineError, UnavailableError, restore_error
from semlink.protos.basestation_pb2 import Status, Update
from semlink.protos.wire_pb2 import Offer
from semlink_basestation.store import EntriesByTask

IDENTITY_UPDATE_ID = 1


class ReceiverSession:
    """One connected replica of a receiver.

    `offer` is its latest report. `authentication_error` is set if it rejects this base station's key, and
    `reconciliation_error` if the last attempt to bring it to the desired state failed.
    """

    def __init__(self, offer: Offer, timeout_s: float) -> None:
        self.name = offer.receiver
        self.offer = offer
        self.authentication_error = ""
        self.reconciliation_error = ""
        self.retry_delay_s = 0.0
        self.retry_at = 0.0  # On the clock of time.monotonic.
        self._timeout_s = timeout_s
        self._outgoing = queue.SimpleQueue[Update | None]()
        self._pending: dict[int, Future[Status | None]] = {}
        self._update_ids = itertools.count(IDENTITY_UPDATE_ID + 1)
        self._lock = threading.Lock()
        self._is_closed = False

    def has_installed(self, entries: EntriesByTask) -> bool:
        return {component.push for component in self.offer.components} == {entry.push for entry in entries.values()}

    def clear_reconciliation_error(self) -> None:
        self.reconciliation_error = ""
        self.retry_delay_s = 0.0
        self.retry_at = 0.0

    def post_update(self, update: Update) -> None:
        """Queue an update whose acknowledgment is not awaited."""
        self._outgoing.put(update)

    def send_update(self, update: Update, work_s: float = 0.0) -> Status:
        """Send an update, and wait until the receiver has applied it. `work_s` extends the timeout."""
        return self.wait_for_status(self.submit_update(update), work_s)

    def submit_update(self, update: Update) -> Future[Status | None]:
        """Queue a copy of an update. The future resolves to its acknowledgment, or to None on disconnection."""
        future = Future[Status | None]()
        with self._lock:
            if self._is_closed:
                future.set_result(None)
                return future
            numbered_update = Update(id=next(self._update_ids))
            numbered_update.MergeFrom(update)
            self._pending[numbered_update.id] = future
            self._outgoing.put(numbered_update)
        return future

    def wait_for_status(self, future: Future[Status | None], work_s: float = 0.0) -> Status:
        timeout_s = self._timeout_s + work_s
        try:
            status = future.result(timeout_s)
        except TimeoutError:
            raise DeadlineError(f"the receiver {self.name} did not answer within {timeout_s:g} s") from None
        if status is None:
            raise UnavailableError(f"the receiver {self.name} disconnected")
        if status.error:
            raise restore_error(status.error_status, f"the receiver {self.name} rejected the update: {status.error}")
        return status

    def iter_updates(self) -> Iterator[Update]:
        """Yield queued updates until the session is closed."""
        return iter(self._outgoing.get, None)

    def read_statuses(self, statuses: Iterator[Status], on_status: Callable[[], None]) -> None:
        """Resolve pending updates until the receiver disconnects."""
        with suppress(grpc.RpcError):
            for status in statuses:
                if status.update == IDENTITY_UPDATE_ID:
                    self.authentication_error = status.error
                self.offer = status.offer
                with self._lock:
                    future = self._pending.pop(status.update, None)
                if future is not None:
                    future.set_result(status)
                on_status()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._outgoing.put(None)
            for future in self._pending.values():
                future.set_result(None)
            self._pending.clear()
