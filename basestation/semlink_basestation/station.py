"""The base station's components, their lifecycle, and the operations that span them."""

from prometheus_client import Gauge

from semlink.inference.transmitter import Transmitter
from semlink.models.checkpoint import SHIPPED_MODEL_PATH
from semlink.radio.settings import resolve_seed
from semlink.schemas.basestation import PushJob, PushParameters, PushRequest, ReceiverRow, UpdateRequest
from semlink.serving.grpc.channel_client import ChannelClient
from semlink.settings import Settings
from semlink_basestation.component_registry import ComponentRegistry
from semlink_basestation.deployments import DeploymentController
from semlink_basestation.galleries import GalleryManager
from semlink_basestation.jobs import JobQueue
from semlink_basestation.receiver_registry import ReceiverRegistry
from semlink_basestation.session import ReceiverSession
from semlink_basestation.store import EntriesByTask, Store

_CONNECTED_REPLICAS = Gauge("semlink_receivers_connected", "Replicas of receivers that are subscribed.")


class BaseStationService:
    """Construction opens and populates the store. Background work runs between `start` and `close`."""

    def __init__(self, settings: Settings, encoder: Transmitter, channel: ChannelClient) -> None:
        model = encoder.model
        self.settings = settings
        self.channel = channel
        self.store = Store(settings.state / "basestation" / "store.sqlite")
        self.receivers = ReceiverRegistry(self.store, model, settings)
        self.galleries = GalleryManager(self.store, self.receivers, encoder)
        self.components = ComponentRegistry(self.store, model)
        self.jobs = JobQueue()
        self._model = model
        model_bytes = (settings.model or SHIPPED_MODEL_PATH).stat().st_size
        self._deployments = DeploymentController(model, model_bytes, self.store, self.receivers, channel)
        self.galleries.prepare_galleries()
        self.components.add_shipped_components()

    def start(self) -> None:
        _CONNECTED_REPLICAS.set_function(lambda: len(self.receivers.list_sessions()))
        self._deployments.start()

    def close(self) -> None:
        self.jobs.close()
        self._deployments.close()
        self.galleries.close()
        self.store.close()

    def submit_push(self, request: PushRequest, request_id: str) -> PushJob:
        request = self._validate_request(request)
        component = self.components.load_component(request.component)
        parameters = PushParameters(
            component=component.metadata.name,
            mode=request.mode,
            bytes=len(component.file),
            seed=request.seed,
            bandwidth_hz=request.bandwidth_hz,
        )
        return self.jobs.submit_job(
            parameters,
            request_id,
            lambda job_id, on_progress: self._deployments.push_component(job_id, component, request, on_progress),
        )

    def submit_rollback(self, request: UpdateRequest, request_id: str) -> PushJob:
        request = self._validate_request(request)
        return self.jobs.submit_job(
            PushParameters(seed=request.seed, bandwidth_hz=request.bandwidth_hz),
            request_id,
            lambda _, on_progress: self._deployments.roll_back(request, on_progress),
        )

    def list_receivers(self) -> list[ReceiverRow]:
        """Return one row for each connected replica, and one for each offline receiver."""
        rows = []
        for name in self.store.list_receivers():
            entries = self.store.get_desired_entries(name, self._model)
            sessions = self.receivers.list_sessions(name)
            rows += [_describe_receiver(name, entries, session) for session in sessions]
            if not sessions:
                rows.append(_describe_receiver(name, entries, None))
        return rows

    def _validate_request[Request: UpdateRequest](self, request: Request) -> Request:
        """Reject an unknown receiver or invalid channel settings, and return the request with a seed."""
        self.receivers.resolve_names(request.receiver)
        self.channel.get_defaults().with_overrides(request.dump_overrides())
        return request.model_copy(update={"seed": resolve_seed(request.seed)})


def _describe_receiver(name: str, entries: EntriesByTask, session: ReceiverSession | None) -> ReceiverRow:
    """`entries` is the desired state, and `session` is None for an offline receiver."""
    desired = [entry.component.name for entry in entries.values()]
    if session is None:
        return ReceiverRow(
            name=name,
            desired=desired,
            connected=False,
            base=None,
            components=[],
            sequence=None,
            synced=False,
            problem=None,
        )
    offer = session.offer
    return ReceiverRow(
        name=name,
        desired=desired,
        connected=True,
        base=offer.model,
        components=[component.name for component in offer.components],
        sequence=offer.sequence,
        synced=offer.synced and not session.authentication_error and session.has_installed(entries),
        problem=session.authentication_error or session.reconciliation_error or None,
    )
