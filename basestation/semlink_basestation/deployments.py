"""Deploys components to receivers: pushes, rollbacks, and reconciliation of replicas that missed one."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from semlink.components.analog_delivery import modulate_weights
from semlink.components.component import Component
from semlink.components.manifest import AnalogDelivery, Manifest, ManifestEntry, sign_manifest
from semlink.components.metadata import check_labels_kept
from semlink.errors import ConflictError, InputError, SemlinkError, UnavailableError, sanitize_error
from semlink.models.unified import UnifiedModel
from semlink.radio.settings import resolve_seed
from semlink.schemas.basestation import DeliveryReport, PushProgress, PushRequest, UpdateRequest
from semlink.serving.grpc.channel_client import ChannelClient
from semlink_basestation.downlink import Downlink, ProgressCallback
from semlink_basestation.receiver_registry import ReceiverRegistry
from semlink_basestation.session import ReceiverSession
from semlink_basestation.store import EntriesByTask, Store

_MIN_RETRY_DELAY_S = 1.0
_MAX_RETRY_DELAY_S = 60.0
_logger = logging.getLogger("semlink")


@dataclass
class DeploymentResult:
    """The result of one push or rollback on each receiver."""

    deliveries: list[DeliveryReport] = field(default_factory=list)
    offline_receivers: list[str] = field(default_factory=list)
    errors: list[SemlinkError] = field(default_factory=list)


class DeploymentController:
    """Runs one deployment at a time. It is stored once a replica has installed it, or at once if all are offline.

    Between `start` and `close`, a thread reconciles each replica that differs from its stored desired state.
    """

    def __init__(
        self, model: UnifiedModel, model_bytes: int, store: Store, registry: ReceiverRegistry, channel: ChannelClient
    ) -> None:
        self._model = model
        self._model_bytes = model_bytes
        self._store = store
        self._registry = registry
        self._channel = channel
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_reconciler, name="reconciler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Abort a running reconciliation before its next burst, and join the thread."""
        self._closed.set()
        self._registry.status_received.set()
        self._thread.join()

    def push_component(
        self, push_id: str, component: Component, request: PushRequest, on_progress: ProgressCallback
    ) -> DeploymentResult:
        metadata = component.metadata
        task = metadata.provides
        entry = ManifestEntry(push=push_id, component=metadata, digest=component.digest, size=len(component.file))
        transmitted_entry = entry.model_copy()  # Rollbacks and reconciliation send `entry`, which is always digital.
        if request.mode == "analog":
            min_snr_db = metadata.min_snr_db if request.min_snr_db is None else request.min_snr_db
            _, scale = modulate_weights(component.weights)
            transmitted_entry.analog = AnalogDelivery(scale=scale, min_snr_db=min_snr_db)
        result = DeploymentResult()
        with self._lock:
            names = self._registry.resolve_names(request.receiver)
            for name in names:
                entries = self._store.get_desired_entries(name, self._model)
                if task in entries and not request.replace:
                    check_labels_kept(entries[task].component.labels, metadata)
            for name in names:
                entries = self._store.get_desired_entries(name, self._model)
                is_inherited = task in entries and entries[task].push == push_id
                if self._deploy(name, entries | {task: transmitted_entry}, request, result, on_progress):
                    if not is_inherited:
                        is_broadcast = request.receiver is None
                        self._store.record_push(name, self._model, entry, broadcast=is_broadcast)
                    self._registry.publish_desired_state(name)
                # The loop also visits the receivers that first subscribed during this push.
                names += [new for new in self._registry.resolve_names(request.receiver) if new not in names]
        return result

    def roll_back(self, request: UpdateRequest, on_progress: ProgressCallback) -> DeploymentResult:
        """Undo the last push, on the named receiver or else on every receiver that has it."""
        result = DeploymentResult()
        with self._lock:
            names = self._store.find_last_push_receivers(self._registry.resolve_names(request.receiver), self._model)
            if not names:
                raise ConflictError("there is no push to roll back")
            for name in names:
                # A receiver that first subscribes now inherits the push from those that still have it.
                entries = self._store.get_desired_entries(name, self._model, rollback_count=1)
                is_deployed = self._deploy(name, entries, request, result, on_progress)
                holders = self._store.find_last_push_receivers(
                    self._registry.resolve_names(request.receiver), self._model
                )
                names += [new for new in holders if new not in names]
                if is_deployed:
                    self._store.delete_last_push(name, self._model)
                    self._registry.publish_desired_state(name)
        return result

    def _deploy(
        self,
        name: str,
        entries: EntriesByTask,
        request: UpdateRequest,
        result: DeploymentResult,
        on_progress: ProgressCallback,
    ) -> bool:
        """Update all replicas of a receiver. Return whether `entries` becomes its desired state."""
        sessions = self._registry.list_sessions(name)
        if not sessions:
            result.offline_receivers.append(name)
            return True
        is_installed = False
        errors = []
        for session in sessions:
            try:
                result.deliveries.append(self._deliver_entries(session, entries, request, on_progress))
                is_installed = True
            except SemlinkError as error:
                errors.append(error)
            sessions += [new for new in self._registry.list_sessions(name) if new not in sessions]
        # A replica that disconnected is reconciled when it reconnects.
        result.errors += [error for error in errors if not (is_installed and isinstance(error, UnavailableError))]
        return is_installed

    def _deliver_entries(
        self, session: ReceiverSession, entries: EntriesByTask, request: UpdateRequest, on_progress: ProgressCallback
    ) -> DeliveryReport:
        name = session.name
        settings = self._channel.get_defaults(name).with_overrides(request.dump_overrides())
        if settings.csi == "none" and any(entry.analog for entry in entries.values()):
            raise InputError("with csi none a receiver cannot estimate the SNR of analog weights: use digital")
        downlink = Downlink(self._channel, session, settings, resolve_seed(request.seed), on_progress)
        sequence = self._store.allocate_sequence(name, session.offer.sequence)
        manifest = Manifest(receiver=name, sequence=sequence, base=self._model.digest, entries=entries)
        missing_pushes = downlink.send_file(sign_manifest(manifest, self._store.private_key)).missing_pushes
        for entry in entries.values():
            if entry.push not in missing_pushes:
                continue
            file = self._store.read_component(entry.digest)
            if entry.analog:
                signal, _ = modulate_weights(Component(file, self._model).weights)
                downlink.send_analog_signal(signal, entry.push)
            else:
                downlink.send_file(file, entry.push)
        if session.offer.sequence != sequence:
            raise ConflictError(f"the receiver {name} did not install the manifest with sequence {sequence}")
        session.clear_reconciliation_error()
        return downlink.build_report(request.bandwidth_hz, self._model_bytes)

    def _run_reconciler(self) -> None:
        """Wake on each status from a receiver, and when a retry is due."""
        status_received = self._registry.status_received
        while not self._closed.is_set():
            for session in self._registry.list_sessions():
                with self._lock:
                    self._reconcile_session(session)
            retry_times = [session.retry_at for session in self._registry.list_sessions() if session.retry_at]
            status_received.wait(min(retry_times) - time.monotonic() if retry_times else None)
            status_received.clear()

    def _reconcile_session(self, session: ReceiverSession) -> None:
        """Send a replica its desired state over its default channel, with exponential backoff after a failure."""
        if self._closed.is_set() or time.monotonic() < session.retry_at:
            return
        session.retry_at = 0.0
        if session.authentication_error or not session.offer.synced:
            return
        try:
            entries = self._store.get_desired_entries(session.name, self._model)
            if session.has_installed(entries):
                session.clear_reconciliation_error()
                return
            if not session.reconciliation_error:
                self._registry.publish_reconciliation_status(session)
            self._deliver_entries(session, entries, UpdateRequest(), self._check_not_closed)
        except Exception as error:  # One replica's failure must not stop the others' reconciliation.
            self._schedule_retry(session, sanitize_error(error, "base station"))

    def _schedule_retry(self, session: ReceiverSession, error: SemlinkError) -> None:
        _logger.warning("cannot reconcile the receiver %s: %s", session.name, error)
        session.reconciliation_error = str(error)
        # An outage, unlike its subclass DeadlineError, is detected at once and is usually brief.
        if type(error) is UnavailableError:
            session.retry_delay_s = _MIN_RETRY_DELAY_S
        else:
            session.retry_delay_s = min(max(2 * session.retry_delay_s, _MIN_RETRY_DELAY_S), _MAX_RETRY_DELAY_S)
            with suppress(SemlinkError):  # The store itself may be what failed.
                self._registry.publish_reconciliation_status(session, str(error))
        session.retry_at = time.monotonic() + session.retry_delay_s

    def _check_not_closed(self, progress: PushProgress) -> None:
        if self._closed.is_set():
            raise UnavailableError("the base station is shutting down")
