"""The client of the channel service, for the transmitter and the base station."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from semlink.protos.channel_pb2 import DeliveryBatch, DeliveryChunk, ReceiverName, SentBatch, SentChunk
from semlink.protos.channel_pb2_grpc import ChannelStub
from semlink.protos.wire_pb2 import Offer
from semlink.radio.settings import ChannelSettings, LinkOptions
from semlink.schemas.deadlines import estimate_delivery_time_s, estimate_fading_time_s
from semlink.schemas.frames import ChannelReport, DecodeResult, FrameHeader
from semlink.serving.grpc import serde
from semlink.serving.grpc.connection import GrpcConnection
from semlink.serving.grpc.stream_pool import StreamPool
from semlink.settings import Settings
from semlink.utils.batching import map_batches, map_with_errors

# A batch's symbols, and its results, which take up to 6 bytes for each pixel, must each fit one gRPC message.
_MAX_BATCH_SYMBOL_COUNT = 2**18
_MAX_BATCH_PIXEL_COUNT = 2**20
_BASE_DEADLINE_SYMBOL_COUNT = 2**14  # So few cross any channel well within SEMLINK_DEADLINE_S.


class OutgoingFrame(NamedTuple):
    header: FrameHeader
    symbols: np.ndarray
    options: LinkOptions
    request_id: str


class Delivery(NamedTuple):
    report: ChannelReport
    receiver_name: str
    decode_result: DecodeResult


@dataclass(frozen=True, slots=True)
class _PreparedFrame:
    first_chunk: SentChunk
    symbols: np.ndarray
    work_s: float


class ChannelClient:
    def __init__(self, settings: Settings) -> None:
        self._connection = GrpcConnection("channel service", settings.channel_address, settings)
        self._stub = ChannelStub(self._connection.channel)
        self._stream_pool: StreamPool[SentBatch, DeliveryBatch] = StreamPool(
            self._connection, self._stub.TransmitBatches
        )

    def transmit_frames(self, frames: Sequence[OutgoingFrame | Exception]) -> list[Delivery | Exception]:
        """Send frames through the channel to their receivers. An exception in `frames` is passed through."""
        symbol_count = sum(len(frame.symbols) for frame in frames if not isinstance(frame, Exception))
        get_defaults = cache(self.get_defaults)

        def prepare_frame(frame: OutgoingFrame) -> _PreparedFrame:
            work_s = estimate_delivery_time_s(len(frame.symbols), frame.header.shape)
            if symbol_count > _BASE_DEADLINE_SYMBOL_COUNT:
                settings = get_defaults(frame.options.receiver or "").with_overrides(frame.options.dump_overrides())
                work_s += estimate_fading_time_s(len(frame.symbols), settings)
            return _PreparedFrame(_build_first_chunk(frame), frame.symbols, work_s)

        # As one batch, so that an unavailable channel service is not awaited once for each frame.
        prepared = map_batches(lambda batch: list(map(prepare_frame, batch)), frames, lambda _: None)
        if _fits_one_message([frame for frame in prepared if not isinstance(frame, Exception)]):
            replies = map_batches(self._transmit_batch, prepared, lambda frame: frame.first_chunk.receiver)
            return map_with_errors(_parse_delivery, replies)
        return map_with_errors(lambda frame: _parse_delivery(self._transmit_stream(frame)), prepared)

    def apply_channel(self, symbols: np.ndarray, settings: ChannelSettings, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the equalized symbols and their SNRs."""

        def call_apply(**options: Any) -> tuple[np.ndarray, np.ndarray]:
            first_chunk = SentChunk(settings_json=to_json(settings.dump_effective()).decode(), seed=seed)
            replies = self._stub.Apply(serde.serialize_signal(symbols, first_chunk), **options)
            return serde.deserialize_equalized(reply.signal for reply in replies)

        work_s = estimate_delivery_time_s(len(symbols)) + estimate_fading_time_s(len(symbols), settings)
        return self._connection.call(call_apply, self._connection.compute_timeout_s(work_s))

    def describe_receiver(self, receiver_name: str) -> Offer:
        return self._connection.call_unary(self._stub.DescribeReceiver, ReceiverName(name=receiver_name))

    def get_defaults(self, receiver_name: str = "") -> ChannelSettings:
        reply = self._connection.call_unary(self._stub.GetDefaults, ReceiverName(name=receiver_name))
        return ChannelSettings.model_validate(serde.deserialize_struct(reply))

    def update_defaults(self, overrides: Mapping[str, object], authorization: str) -> ChannelSettings:
        if not (authorization.isascii() and authorization.isprintable()):  # gRPC metadata must be printable ASCII.
            authorization = ""
        call_set_defaults = partial(self._stub.SetDefaults, serde.serialize_struct(overrides))
        reply = self._connection.call(call_set_defaults, self._connection.unary_timeout_s, authorization)
        return ChannelSettings.model_validate(serde.deserialize_struct(reply))

    def _transmit_batch(self, frames: list[_PreparedFrame]) -> list[list[DeliveryChunk]]:
        for frame in frames:
            frame.first_chunk.samples = frame.symbols.tobytes()
        timeout_s = self._connection.compute_timeout_s(sum(frame.work_s for frame in frames))
        reply = self._stream_pool.call(SentBatch(frames=[frame.first_chunk for frame in frames]), timeout_s)
        return [[delivery] for delivery in reply.deliveries]

    def _transmit_stream(self, frame: _PreparedFrame) -> list[DeliveryChunk]:
        def call_transmit(**options: Any) -> list[DeliveryChunk]:
            return list(self._stub.Transmit(serde.serialize_signal(frame.symbols, frame.first_chunk), **options))

        return self._connection.call(call_transmit, self._connection.compute_timeout_s(frame.work_s))


def _fits_one_message(frames: list[_PreparedFrame]) -> bool:
    symbol_count = sum(len(frame.symbols) + len(frame.first_chunk.settings_json) for frame in frames)
    pixel_count = sum(math.prod(frame.first_chunk.header.shape) for frame in frames)
    return symbol_count <= _MAX_BATCH_SYMBOL_COUNT and pixel_count <= _MAX_BATCH_PIXEL_COUNT


def _build_first_chunk(frame: OutgoingFrame) -> SentChunk:
    return SentChunk(
        settings_json=to_json(frame.options.dump_overrides()).decode(),
        seed=frame.options.seed,
        header=serde.serialize_header(frame.header),
        receiver=frame.options.receiver,
        request_id=frame.request_id,
    )


def _parse_delivery(chunks: list[DeliveryChunk]) -> Delivery:
    serde.raise_failure(chunks[0].failure)
    return Delivery(
        report=serde.deserialize_report(chunks[0].report),
        receiver_name=chunks[0].receiver,
        decode_result=serde.deserialize_answer([chunk.answer for chunk in chunks]),
    )
