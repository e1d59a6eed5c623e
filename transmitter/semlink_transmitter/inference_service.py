"""The transmitter's operations, independent of their HTTP routes."""

import json

from starlette.concurrency import run_in_threadpool
from starlette.types import Receive

from semlink.errors import ConflictError, UnavailableError
from semlink.inference.transmitter import Frame, ReceiverLookup, Transmitter
from semlink.radio.settings import ChannelOptions, ChannelSettingsDict
from semlink.schemas.requests import DigitalRequest, Request
from semlink.schemas.responses import DigitalResponse, InferResponse, TaskInfo
from semlink.serving.grpc.channel_client import ChannelClient, Delivery, OutgoingFrame
from semlink.serving.lifecycle import LARGE_FRAME_SYMBOL_COUNT, trim_heap
from semlink.settings import Settings
from semlink.utils.batching import map_with_errors, unwrap_result
from semlink_transmitter.batcher import DynamicBatcher
from semlink_transmitter.channel_defaults import ChannelDefaultsCache
from semlink_transmitter.digital_baseline import DigitalBaseline


class StaleDefaultsError(ConflictError):
    """The frame was encoded for channel defaults that have changed since."""

    code = "stale_channel_defaults"


class InferenceService:
    """Encodes requests in batches, sends the frames through the channel service, and builds the responses."""

    def __init__(self, settings: Settings, transmitter: Transmitter, channel: ChannelClient) -> None:
        self._transmitter = transmitter
        self._channel = channel
        self._defaults_cache = ChannelDefaultsCache(channel)
        self._lookup = ReceiverLookup(get_tasks=self.list_tasks, get_channel_defaults=self._defaults_cache.get_defaults)
        self.batcher = DynamicBatcher(self._encode_requests, self._deliver_frames, settings.deadline_s)
        self.digital_baseline = DigitalBaseline(transmitter, self._lookup)

    def check_ready(self) -> None:
        """Raise `UnavailableError` unless the first receiver is synchronized and can decode at least one task."""
        description = self._channel.describe_receiver("")
        model = self._transmitter.model
        task_infos: list[TaskInfo] = json.loads(description.tasks_json)
        if not any(model.is_compatible(task_info["reads"], task_info.get("digest", "")) for task_info in task_infos):
            raise UnavailableError(
                f"the receiver {description.receiver} runs {description.model}, which shares no task with "
                f"{model.digest}",
                code="model_mismatch",
            )
        if not description.synced:
            raise UnavailableError(f"the receiver {description.receiver} has not synchronized with the base station")

    def list_tasks(self, receiver_name: str) -> list[TaskInfo]:
        return list(json.loads(self._channel.describe_receiver(receiver_name).tasks_json))

    def get_channel_defaults(self) -> ChannelSettingsDict:
        return self._channel.get_defaults().dump_effective()

    def update_channel_defaults(self, options: ChannelOptions, authorization: str) -> ChannelSettingsDict:
        """Apply the fields that `options` sets. The channel service checks `authorization`."""
        defaults = self._channel.update_defaults(options.dump_overrides(), authorization)
        self._defaults_cache.clear()
        return defaults.dump_effective()

    async def infer(self, task_name: str, request: Request, request_id: str, receive: Receive) -> InferResponse:
        """Send one message. It is encoded again, once, if the cached channel defaults were stale."""
        try:
            return await self.batcher.submit(task_name, request, request_id, receive)
        except StaleDefaultsError:
            return await self.batcher.submit(task_name, request, request_id, receive)

    async def infer_digital(
        self, task_name: str, request: DigitalRequest, request_id: str, receive: Receive
    ) -> DigitalResponse:
        """Send one message with the digital baseline, and run the task on the received source."""
        response, noiseless_request = await run_in_threadpool(self.digital_baseline.send_message, task_name, request)
        if noiseless_request is not None:
            response["result"] = (await self.infer(task_name, noiseless_request, request_id, receive))["result"]
        return response

    def _encode_requests(self, requests: list[tuple[str, Request]]) -> list[Frame | Exception]:
        return self._transmitter.encode(requests, self._lookup)

    def _deliver_frames(
        self, frames: list[Frame | Exception], request_ids: list[str]
    ) -> list[InferResponse | Exception]:
        indices = range(len(frames))
        outgoing_frames = map_with_errors(
            lambda index: _prepare_frame(unwrap_result(frames[index]), request_ids[index]), indices
        )
        deliveries = self._channel.transmit_frames(outgoing_frames)
        return map_with_errors(
            lambda index: self._build_response(unwrap_result(frames[index]), unwrap_result(deliveries[index])), indices
        )

    def _build_response(self, frame: Frame, delivery: Delivery) -> InferResponse:
        report = delivery.report
        if frame.assumed_channel and frame.assumed_channel.dump_effective() != report.settings.dump_effective():
            self._defaults_cache.clear()
            raise StaleDefaultsError("the channel's defaults changed while the message was in transit: send it again")
        return self._transmitter.build_response(
            frame,
            report,
            delivery.receiver_name,
            delivery.decode_result,
            # The seed determines the noise, so the channel can reproduce the received symbols.
            lambda: self._channel.apply_channel(frame.symbols.numpy(), report.settings, report.seed)[0],
        )


def _prepare_frame(frame: Frame, request_id: str) -> OutgoingFrame:
    if len(frame.symbols) > LARGE_FRAME_SYMBOL_COUNT:
        trim_heap()  # The receiver is about to need as much memory as encoding took.
    return OutgoingFrame(frame.header, frame.symbols.numpy(), frame.request, request_id)
