"""The receiver's gRPC API."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from functools import partial

import grpc
from google.protobuf.empty_pb2 import Empty

from semlink.components.component import Component
from semlink.errors import UnavailableError, get_http_status
from semlink.inference.receiver import Receiver
from semlink.models.loading import load_compiled_model
from semlink.protos import receiver_pb2, receiver_pb2_grpc
from semlink.protos.receiver_pb2 import AnswerBatch, ReceivedBatch, ReceivedChunk
from semlink.protos.wire_pb2 import AnswerChunk, Offer
from semlink.radio.signal import Received
from semlink.runtime.backends import attach_backend
from semlink.schemas.frames import DecodeResult, FrameHeader
from semlink.serving.grpc import serde
from semlink.serving.grpc.server import peek_stream, report_errors, start_server
from semlink.serving.lifecycle import LARGE_FRAME_SYMBOL_COUNT, serve_grpc, trim_heap
from semlink.serving.telemetry import log_frame, set_model_info_metric
from semlink.serving.warmup import build_graphs, warm_up_receiver
from semlink.settings import Settings
from semlink.utils.batching import map_with_errors, unwrap_result
from semlink_receiver.consistency import ConsistencyGuard
from semlink_receiver.installer import Installer
from semlink_receiver.subscription import SubscriptionClient
from semlink_receiver.update_handler import UpdateHandler

_STARTUP_SYNC_TIMEOUT_S = 60


class ReceiverService(receiver_pb2_grpc.ReceiverServicer):
    def __init__(self, handler: UpdateHandler, guard: ConsistencyGuard) -> None:
        self._handler = handler
        self._guard = guard
        self._large_frame_lock = threading.Lock()

    def Receive(self, chunks: Iterator[ReceivedChunk], context: grpc.ServicerContext) -> Iterator[AnswerChunk]:
        with report_errors(context):
            first_chunk, chunks = peek_stream(chunks)
            (result,) = map_with_errors(
                lambda chunk: self._decode_frame(*self._read_frame(chunk, chunks), context), [first_chunk]
            )
            _log_result(first_chunk, result)
            yield from serde.serialize_answer(unwrap_result(result))

    def ReceiveBatches(self, batches: Iterator[ReceivedBatch], context: grpc.ServicerContext) -> Iterator[AnswerBatch]:
        for batch in batches:
            frames = map_with_errors(lambda chunk: self._read_frame(chunk, [chunk]), batch.frames)
            results = self._handler.receiver.decode_all(frames)
            answers = AnswerBatch()
            for result in results:
                if isinstance(result, Exception):
                    answers.outcomes.add(failure=serde.serialize_failure(result, "receiver"))
                else:
                    answers.outcomes.add(answer=next(serde.serialize_answer(result, sys.maxsize)))
            try:
                yield answers
            finally:  # Logging after the response keeps it out of the latency.
                for chunk, result in zip(batch.frames, results, strict=True):
                    _log_result(chunk, result)

    def Describe(self, request: Empty, context: grpc.ServicerContext) -> Offer:
        self._guard.wait_until_synchronized()
        return self._handler.build_offer()

    def _decode_frame(self, header: FrameHeader, received: Received, context: grpc.ServicerContext) -> DecodeResult:
        """Large frames are decoded serially, which bounds memory for any number of transmitters."""
        is_large = len(received.snr) > LARGE_FRAME_SYMBOL_COUNT
        with self._large_frame_lock if is_large else nullcontext():
            if not context.is_active():
                raise UnavailableError("the caller disconnected")
            decoded = self._handler.receiver.decode(header, received)
            if is_large:
                trim_heap()
        return decoded

    def _read_frame(self, first_chunk: ReceivedChunk, chunks: Iterable[ReceivedChunk]) -> tuple[FrameHeader, Received]:
        self._guard.check_task(first_chunk.header.task)
        if first_chunk.header.gallery:
            self._guard.check_galleries()
        received = Received.from_numpy(*serde.deserialize_equalized(chunk.signal for chunk in chunks))
        return serde.deserialize_header(first_chunk.header), received


def _log_result(first_chunk: ReceivedChunk, result: DecodeResult | Exception) -> None:
    if isinstance(result, Exception):
        log_frame(first_chunk.request_id, get_http_status(result))
    else:
        log_frame(first_chunk.request_id, 200, task=first_chunk.header.task, ms=round(result.decode_ms, 2))


def _compile_component(settings: Settings, component: Component) -> None:
    attach_backend(component, settings)
    component.validate_forward_pass()


def serve(settings: Settings) -> None:
    receiver = Receiver(load_compiled_model(settings))
    build_graphs(settings, receiver.model, "receiver")
    warm_up_receiver(receiver.model)
    name = settings.receiver_name
    directory = settings.state / "receivers" / name
    installer = Installer(name, receiver, directory, settings.trusted_key, partial(_compile_component, settings))
    set_model_info_metric(receiver.model.digest)
    handler = UpdateHandler(receiver, installer)
    guard = ConsistencyGuard(handler)
    subscription = SubscriptionClient(handler, guard, settings)
    subscription.start()
    with closing(subscription):
        guard.wait_until_synchronized(_STARTUP_SYNC_TIMEOUT_S)  # Until it listens, other replicas get its requests.
        server = start_server(
            ReceiverService(handler, guard),
            receiver_pb2_grpc.add_ReceiverServicer_to_server,
            receiver_pb2.DESCRIPTOR,
            settings,
            settings.receiver_port,
            guard.check_ready,
        )
        serve_grpc(server, settings)
