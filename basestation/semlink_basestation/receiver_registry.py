"""The subscribed receivers, and the `Subscribe` RPC that synchronizes them."""

import json
import threading
from collections.abc import Callable, Iterator

import grpc

from semlink.auth import get_receiver_token, matches_bearer_token
from semlink.components.manifest import get_pushes_by_task, sign_challenge
from semlink.errors import ConflictError, NotFoundError, SemlinkError, UnauthorizedError, UnavailableError
from semlink.models.unified import UnifiedModel
from semlink.protos import basestation_pb2_grpc
from semlink.protos.basestation_pb2 import DesiredState, Identity, Status, Synced, Update
from semlink.protos.wire_pb2 import Offer
from semlink.schemas.responses import TaskInfo
from semlink.serving.grpc.server import get_metadata_value, peek_stream, report_errors
from semlink.settings import Settings
from semlink.tasks.heads import ExtensibleTask
from semlink.utils.validation import check_name
from semlink_basestation.session import IDENTITY_UPDATE_ID, ReceiverSession
from semlink_basestation.store import Store


class ReceiverRegistry(basestation_pb2_grpc.BaseStationServicer):
    """`status_received` is set whenever any receiver reports its state."""

    def __init__(self, store: Store, model: UnifiedModel, settings: Settings) -> None:
        self.status_received = threading.Event()
        self._store = store
        self._model = model
        self._settings = settings
        self._sessions: list[ReceiverSession] = []
        # Orders changes against new subscriptions, so that no receiver misses one. No network call holds it.
        self._lock = threading.Lock()

    def Subscribe(self, statuses: Iterator[Status], context: grpc.ServicerContext) -> Iterator[Update]:
        with report_errors(context):
            if not matches_bearer_token(
                get_metadata_value(context, "authorization"), get_receiver_token(self._settings)
            ):
                raise UnauthorizedError(
                    "a receiver needs the base station's token, or as SEMLINK_RECEIVER_TOKEN "
                    "what `semlink token --receiver` prints there"
                )
            first_status, statuses = peek_stream(statuses)
            session = ReceiverSession(first_status.offer, self._settings.deadline_s)
            check_name(session.name, "receiver")
            self._check_model_compatibility(session.offer)
            self._store.add_receiver(session.name)
            signature = sign_challenge(first_status.challenge, self._store.private_key)
            identity = Identity(public_key=self._store.public_key, signature=signature)
            yield Update(id=IDENTITY_UPDATE_ID, identity=identity)
            yield self._build_desired_update(session.name)  # Before the snapshot, which can take seconds to read.
            self._register_session(session)
            threading.Thread(target=self._run_session, args=(session, statuses), daemon=True).start()
            yield from session.iter_updates()

    def list_sessions(self, name: str | None = None) -> list[ReceiverSession]:
        """Return the connected replicas of one receiver, or of all receivers."""
        return [session for session in list(self._sessions) if name in (None, session.name)]

    def resolve_names(self, name: str | None) -> list[str]:
        """Return `[name]`, or for None the names of all receivers that have ever subscribed."""
        names = self._store.list_receivers()
        if not names:
            raise UnavailableError("no receiver has connected to the base station yet: they are down or still starting")
        if name is None:
            return names
        if name not in names:
            raise NotFoundError(
                f"unknown receiver {name!r}: the receivers are {', '.join(names)}", code="unknown_receiver"
            )
        return [name]

    def publish_desired_state(self, name: str) -> None:
        """Send a receiver's stored desired state to all of its replicas."""
        with self._lock:
            for session in self.list_sessions(name):
                session.post_update(self._build_desired_update(name))

    def publish_reconciliation_status(self, session: ReceiverSession, error: str = "") -> None:
        """Tell one replica that reconciliation is starting, or that it failed with `error`."""
        with self._lock:
            session.post_update(self._build_desired_update(session.name, error))

    def apply_gallery_change(self, write_change: Callable[[], Update]) -> None:
        """Call `write_change`, send the update that it returns to every receiver, and wait until they apply it."""
        with self._lock:
            update = write_change()
            futures = {session: session.submit_update(update) for session in self.list_sessions()}
        for session, future in futures.items():
            try:
                session.wait_for_status(future)
            except UnavailableError:
                pass  # It gets the change from its queue, or from its next snapshot.
            except SemlinkError:
                if not session.authentication_error:  # One that rejects our key must not block the others' galleries.
                    raise

    def _check_model_compatibility(self, offer: Offer) -> None:
        """Reject a receiver whose model differs in a task that galleries or components depend on."""
        if offer.model == self._model.digest:
            return
        task_infos: list[TaskInfo] = json.loads(offer.tasks_json)
        for task_info in task_infos:
            task_name = task_info["reads"]
            if task_name not in self._model.tasks:
                continue
            task = self._model.get_task(task_name)
            is_managed = task.searches_gallery or isinstance(task, ExtensibleTask)
            if is_managed and not self._model.is_compatible(task_name, task_info.get("digest", offer.model)):
                raise ConflictError(
                    f"the base station runs the model {self._model.digest}, and this receiver {offer.model}, "
                    f"whose task {task_name} differs",
                    code="model_mismatch",
                )

    def _build_desired_update(self, name: str, error: str = "") -> Update:
        entries = self._store.get_desired_entries(name, self._model)
        return Update(desired=DesiredState(pushes=get_pushes_by_task(entries), error=error))

    def _register_session(self, session: ReceiverSession) -> None:
        with self._lock:
            session.post_update(self._build_desired_update(session.name))  # It may have changed since it was sent.
            for chunk in self._store.iter_gallery_chunks(self._model):
                session.post_update(Update(gallery=chunk))
            session.post_update(Update(synced=Synced()))
            self._sessions.append(session)

    def _run_session(self, session: ReceiverSession, statuses: Iterator[Status]) -> None:
        try:
            session.read_statuses(statuses, self.status_received.set)
        finally:
            self._sessions.remove(session)
            session.close()
