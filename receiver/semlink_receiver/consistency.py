"""Delays or rejects the requests that a receiver would answer from outdated components or galleries."""

import threading
import time
from collections.abc import Callable
from enum import Enum, auto

from semlink.errors import UnavailableError
from semlink_receiver.update_handler import UpdateHandler

# Counted from a state change, not for each request. It must end before the 9 s deadline of `Describe`.
SYNC_TIMEOUT_S = 7.0


class SubscriptionState(Enum):
    CONNECTING = auto()  # A change may have been missed, and the desired state has not arrived yet.
    LOADING_GALLERIES = auto()  # The desired state has arrived, and the gallery snapshot is incomplete.
    ONLINE = auto()
    OFFLINE = auto()  # The base station is unreachable or rejects the receiver. The last known desired state applies.
    UNTRUSTED = auto()  # As OFFLINE, but the base station failed authentication.


class ConsistencyGuard:
    """The subscription's thread reports state changes. Request threads block until they may proceed, or raise."""

    def __init__(self, handler: UpdateHandler) -> None:
        self.state = SubscriptionState.CONNECTING
        self._handler = handler
        self._condition = threading.Condition()
        self._deadline = time.monotonic() + SYNC_TIMEOUT_S
        self._error = ""  # Why authentication or reconciliation failed.

    def set_state(self, state: SubscriptionState, error: str = "") -> None:
        """Enter `state`, and restart the timeout."""
        with self._condition:
            self.state = state
            self._error = error
            self._deadline = time.monotonic() + SYNC_TIMEOUT_S
            self._condition.notify_all()

    def notify_installed(self) -> None:
        with self._condition:
            self._error = ""
            self._condition.notify_all()

    def wait_until_synchronized(self, timeout_s: float | None = None) -> None:
        """Wait until no update is expected, by default for the rest of the state's timeout."""
        self._wait_while(
            lambda: self._is_loading() or (bool(self._handler.installer.stale_tasks) and self._is_reconciling()),
            timeout_s,
        )

    def check_task(self, task: str) -> None:
        """Raise UnavailableError if `task` is stale, after waiting for a reconciliation in progress."""
        installer = self._handler.installer
        # A base station that is still silent after the timeout is treated as unreachable.
        self._wait_while(
            lambda: (
                self.state is SubscriptionState.CONNECTING or (task in installer.stale_tasks and self._is_reconciling())
            )
        )
        if task in installer.stale_tasks:
            raise UnavailableError(
                f"the receiver {installer.manifest.receiver} has not installed the latest push or rollback "
                f"for the task {task}: {self._describe_cause()}"
            )

    def check_galleries(self) -> None:
        """Raise UnavailableError if the galleries are absent or outdated, after waiting for a snapshot in progress."""
        self._wait_while(self._is_loading)
        if self.state is SubscriptionState.LOADING_GALLERIES:
            raise UnavailableError("the receiver is still loading its galleries from the base station: retry shortly")
        self.check_ready()

    def check_ready(self) -> None:
        """Stale tasks do not affect readiness: the channel's depends on it, and reconciliation needs the channel."""
        if not self._handler.has_galleries:
            raise UnavailableError(f"the receiver has no galleries: {self._describe_cause()}")

    def _is_loading(self) -> bool:
        return self.state in (SubscriptionState.CONNECTING, SubscriptionState.LOADING_GALLERIES)

    def _is_reconciling(self) -> bool:
        return self.state in (SubscriptionState.LOADING_GALLERIES, SubscriptionState.ONLINE) and not self._error

    def _describe_cause(self) -> str:
        if self._is_reconciling():
            return "the update is in progress, so retry shortly"
        return self._error or "the base station is down or still starting"

    def _wait_while(self, is_blocked: Callable[[], bool], timeout_s: float | None = None) -> None:
        with self._condition:
            if timeout_s is None:
                timeout_s = self._deadline - time.monotonic()
            self._condition.wait_for(lambda: not is_blocked(), max(timeout_s, 0))
