"""The channel emulator's gRPC API. Its only state between calls is the default settings."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import grpc
import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.struct_pb2 import Struct
from pydantic_core import from_json, to_json

from semlink.auth import check_token
from semlink.errors import ConflictError, InputError, NotFoundError, get_http_status
from semlink.protos import channel_pb2, channel_pb2_grpc
from semlink.protos.channel_pb2 import (
    AppliedChunk,
    DeliveryBatch,
    DeliveryChunk,
    ReceiverName,
    Report,
    SentBatch,
    SentChunk,
)
from semlink.protos.receiver_pb2 import AnswerBatch, ReceivedBatch, ReceivedChunk
from semlink.protos.receiver_pb2_grpc import ReceiverStub
from semlink.protos.wire_pb2 import AnswerChunk, Offer
from semlink.radio.power_meter import PowerMeter
from semlink.radio.settings import ChannelSettings, resolve_seed
from semlink.radio.simulator import ChannelSimulator
from semlink.schemas.deadlines import estimate_delivery_time_s
from semlink.schemas.frames import ChannelReport
from semlink.serving.grpc import serde
from semlink.serving.grpc.connection import DEADLINE_MARGIN_S, GrpcConnection
from semlink.serving.grpc.server import get_metadata_value, peek_stream, report_errors, start_server
from semlink.serving.grpc.stream_pool import StreamPool
from semlink.serving.lifecycle import serve_grpc
from semlink.serving.telemetry import log_frame
from semlink.settings import Settings
from semlink.utils.batching import map_batches, map_with_errors, unwrap_result
from semlink.utils.validation import validate_model

_SNR_BYTES = 4
_SIMULATOR_CACHE_SIZE = 256


@dataclass(slots=True)
class _ReceivedFrame:
    """The channel's output for one frame, ready to forward to the receiver."""

    receiver_name: str
    chunks: list[ReceivedChunk]
    report: Report

    def estimate_decoding_time_s(self) -> float:
        symbol_count = sum(len(chunk.signal.snr) for chunk in self.chunks) // _SNR_BYTES
        return estimate_delivery_time_s(symbol_count, self.chunks[0].header.shape)

    def merge_chunks(self) -> ReceivedChunk:
        """Append the other chunks' signals to the first chunk, and return it."""
        merged = self.chunks[0]
        for chunk in self.chunks[1:]:
            merged.signal.samples += chunk.signal.samples
            merged.signal.snr += chunk.signal.snr
        return merged


class _ReceiverClient:
    """The connection to one receiver's replicas."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.connection = GrpcConnection(f"receiver {name}", settings.receivers[name], settings)
        self.stub = ReceiverStub(self.connection.channel)
        self.stream_pool: StreamPool[ReceivedBatch, AnswerBatch] = StreamPool(self.connection, self.stub.ReceiveBatches)


class ChannelService(channel_pb2_grpc.ChannelServicer):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._receivers = {name: _ReceiverClient(name, settings) for name in settings.receivers}
        unknown_names = settings.receiver_snr_db.keys() - settings.receivers.keys()
        if unknown_names:
            raise InputError(
                f"an SNR is set for {min(unknown_names)}, but the receivers are {', '.join(settings.receivers)}"
            )
        try:
            defaults = validate_model(ChannelSettings, from_json(settings.channel_defaults))
        except ValueError as error:
            raise InputError(f"SEMLINK_CHANNEL_DEFAULTS is invalid: {error}") from None
        self._set_defaults(defaults)

    def Apply(self, chunks: Iterator[SentChunk], context: grpc.ServicerContext) -> Iterator[AppliedChunk]:
        with report_errors(context):
            yield from self._apply_channel("", *peek_stream(chunks))

    def Transmit(self, chunks: Iterator[SentChunk], context: grpc.ServicerContext) -> Iterator[DeliveryChunk]:
        with report_errors(context):
            first_chunk, chunks = peek_stream(chunks)
            (outcome,) = map_with_errors(
                lambda chunk: self._forward_frame(self._simulate_frame(chunk, chunks), context), [first_chunk]
            )
            _log_outcome(first_chunk, outcome if isinstance(outcome, Exception) else outcome[0])
            yield from unwrap_result(outcome)

    def TransmitBatches(self, batches: Iterator[SentBatch], context: grpc.ServicerContext) -> Iterator[DeliveryBatch]:
        for batch in batches:
            frames = map_with_errors(lambda chunk: self._simulate_frame(chunk, [chunk]), batch.frames)
            outcomes = map_batches(self._forward_batch, frames, lambda frame: frame.receiver_name)
            deliveries = [_convert_to_delivery(outcome) for outcome in outcomes]
            try:
                yield DeliveryBatch(deliveries=deliveries)
            finally:  # Logging after the response keeps it off the request's latency.
                for chunk, delivery in zip(batch.frames, deliveries, strict=True):
                    _log_outcome(chunk, delivery)

    def DescribeReceiver(self, request: ReceiverName, context: grpc.ServicerContext) -> Offer:
        with report_errors(context):
            receiver = self._receivers[self._resolve_receiver_name(request.name)]
            timeout_s = _compute_upstream_timeout_s(receiver.connection.unary_timeout_s, context)
            return receiver.connection.call_unary(receiver.stub.Describe, Empty(), timeout_s)

    def GetDefaults(self, request: ReceiverName, context: grpc.ServicerContext) -> Struct:
        return serde.serialize_struct(self._get_receiver_defaults(request.name).dump_effective())

    def SetDefaults(self, request: Struct, context: grpc.ServicerContext) -> Struct:
        with report_errors(context):
            check_token(self._settings, get_metadata_value(context, "authorization"))
            if self._settings.fixed_defaults:
                raise ConflictError("this channel has replicas, which must agree: set SEMLINK_CHANNEL_DEFAULTS for all")
            self._set_defaults(self._defaults.with_overrides(serde.deserialize_struct(request)))
            return serde.serialize_struct(self._defaults.dump_effective())

    def check_ready(self) -> None:
        connection = self._receivers[self._resolve_receiver_name("")].connection
        connection.check_health(timeout_s=connection.unary_timeout_s - DEADLINE_MARGIN_S)

    def _set_defaults(self, defaults: ChannelSettings) -> None:
        self._defaults = defaults
        # A new cache, because a call in progress could refill a cleared one with the old defaults.
        self._get_cached_simulator = lru_cache(_SIMULATOR_CACHE_SIZE)(self._create_simulator)

    def _get_receiver_defaults(self, receiver_name: str) -> ChannelSettings:
        snr_db = self._settings.receiver_snr_db.get(receiver_name)
        if snr_db is None or self._defaults.trace_snr_db:
            return self._defaults
        return self._defaults.with_overrides({"snr_db": snr_db})

    def _resolve_receiver_name(self, name: str) -> str:
        name = name or next(iter(self._receivers))
        if name not in self._receivers:
            raise NotFoundError(
                f"unknown receiver {name[:80]!r}: the receivers are {', '.join(self._receivers)}",
                code="unknown_receiver",
            )
        return name

    def _forward_frame(self, frame: _ReceivedFrame, context: grpc.ServicerContext) -> list[DeliveryChunk]:
        receiver = self._receivers[frame.receiver_name]

        def call_receive(**options: Any) -> list[AnswerChunk]:
            return list(receiver.stub.Receive(iter(frame.chunks), **options))

        timeout_s = receiver.connection.compute_timeout_s(frame.estimate_decoding_time_s())
        answers = receiver.connection.call(call_receive, _compute_upstream_timeout_s(timeout_s, context))
        first_delivery = DeliveryChunk(answer=answers[0], report=frame.report, receiver=frame.receiver_name)
        return [first_delivery, *(DeliveryChunk(answer=answer) for answer in answers[1:])]

    def _forward_batch(self, frames: list[_ReceivedFrame]) -> list[DeliveryChunk]:
        """Forward frames that all have the same receiver."""
        receiver_name = frames[0].receiver_name
        receiver = self._receivers[receiver_name]
        decoding_time_s = sum(frame.estimate_decoding_time_s() for frame in frames)
        batch = ReceivedBatch(frames=[frame.merge_chunks() for frame in frames])
        answers = receiver.stream_pool.call(
            batch, receiver.connection.compute_timeout_s(decoding_time_s) - DEADLINE_MARGIN_S
        )
        return [
            DeliveryChunk(answer=outcome.answer, failure=outcome.failure, report=frame.report, receiver=receiver_name)
            for frame, outcome in zip(frames, answers.outcomes, strict=True)
        ]

    def _get_simulator(self, receiver_name: str, first_chunk: SentChunk) -> ChannelSimulator:
        """Cache simulators, except for overrides that may hold or copy a trace, which can take megabytes."""
        overrides_json = first_chunk.settings_json or to_json(serde.deserialize_struct(first_chunk.settings)).decode()
        is_small = len(overrides_json) < serde.MAX_CACHED_SETTINGS_LENGTH and self._defaults.channel != "trace"
        if is_small or overrides_json == "{}":
            return self._get_cached_simulator(receiver_name, overrides_json)
        return self._create_simulator(receiver_name, overrides_json)

    def _create_simulator(self, receiver_name: str, overrides_json: str) -> ChannelSimulator:
        try:
            overrides = from_json(overrides_json)
        except ValueError as error:
            raise InputError(f"settings_json is not JSON: {error}") from None
        return ChannelSimulator(self._get_receiver_defaults(receiver_name).with_overrides(overrides))

    def _simulate_frame(self, first_chunk: SentChunk, chunks: Iterable[SentChunk]) -> _ReceivedFrame:
        receiver_name = self._resolve_receiver_name(first_chunk.receiver)
        received_chunks: list[ReceivedChunk] = []
        symbol_count = 0
        for applied in self._apply_channel(receiver_name, first_chunk, chunks):
            if not applied.HasField("signal"):  # The last chunk has only the report.
                continue
            symbol_count += len(applied.signal.snr) // _SNR_BYTES
            serde.check_frame_size(symbol_count)
            if received_chunks:
                received_chunks.append(ReceivedChunk(signal=applied.signal))
            else:
                received_chunks.append(
                    ReceivedChunk(signal=applied.signal, header=first_chunk.header, request_id=first_chunk.request_id)
                )
        return _ReceivedFrame(receiver_name=receiver_name, chunks=received_chunks, report=applied.report)

    def _apply_channel(
        self, receiver_name: str, first_chunk: SentChunk, chunks: Iterable[SentChunk]
    ) -> Iterator[AppliedChunk]:
        """Yield the equalized signal and then the report. `chunks` includes `first_chunk`."""
        simulator = self._get_simulator(receiver_name, first_chunk)
        seed = resolve_seed(first_chunk.seed if first_chunk.HasField("seed") else None)
        meter = PowerMeter()
        elapsed_s = 0.0
        for offset, signal in simulator.align_to_slots(serde.deserialize_samples(chunk.samples) for chunk in chunks):
            start_time = time.perf_counter()
            symbols, snr = simulator.apply_channel(signal, seed, offset, meter)
            elapsed_s += time.perf_counter() - start_time
            yield from (AppliedChunk(signal=equalized) for equalized in serde.serialize_equalized(symbols, snr))
        report = ChannelReport(
            settings=simulator.settings, seed=seed, measured=meter.get_measurements(), channel_ms=1000 * elapsed_s
        )
        yield AppliedChunk(report=serde.serialize_report(report, as_json=bool(first_chunk.settings_json)))


def _convert_to_delivery(outcome: DeliveryChunk | Exception) -> DeliveryChunk:
    return (
        DeliveryChunk(failure=serde.serialize_failure(outcome, "service"))
        if isinstance(outcome, Exception)
        else outcome
    )


def _compute_upstream_timeout_s(timeout_s: float, context: grpc.ServicerContext) -> float:
    return min(timeout_s, context.time_remaining()) - DEADLINE_MARGIN_S


def _log_outcome(first_chunk: SentChunk, outcome: DeliveryChunk | Exception) -> None:
    if isinstance(outcome, Exception):
        log_frame(first_chunk.request_id, get_http_status(outcome))
    else:
        elapsed_ms = round(outcome.report.channel_ms, 2)
        log_frame(first_chunk.request_id, outcome.failure.status or 200, receiver=outcome.receiver, ms=elapsed_ms)


def serve(settings: Settings) -> None:
    # Compile the kernels before the first request.
    ChannelSimulator(ChannelSettings()).apply_channel(np.ones(1, np.complex64), 0, 0, PowerMeter())
    service = ChannelService(settings)
    register = channel_pb2_grpc.add_ChannelServicer_to_server
    server = start_server(
        service, register, channel_pb2.DESCRIPTOR, settings, settings.channel_port, service.check_ready
    )
    serve_grpc(server, settings)
