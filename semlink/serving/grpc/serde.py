"""Serialization between the library's values and protobuf messages. Large payloads are streams of chunks."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from pydantic_core import from_json, to_json

from semlink.errors import InputError, TooLargeError, restore_error, sanitize_error
from semlink.protos import channel_pb2, wire_pb2
from semlink.radio.settings import ChannelSettings
from semlink.schemas.frames import ChannelReport, DecodeResult, FrameHeader

CHUNK_SYMBOLS = 2**17
CHUNK_BYTES = 2**20
MAX_FRAME_SYMBOLS = 2**26
MAX_CACHED_SETTINGS_LENGTH = 1000  # Characters of JSON. Only a trace or a large matrix takes more.


def serialize_struct(fields: Mapping[str, Any]) -> Struct:
    struct = Struct()
    struct.update(fields)
    return struct


def deserialize_struct(struct: Struct) -> dict[str, Any]:
    try:
        return MessageToDict(struct)
    except ValueError as error:
        raise InputError("a setting is NaN or infinite") from error


def serialize_header(header: FrameHeader) -> wire_pb2.Header:
    return wire_pb2.Header(**vars(header))


def deserialize_header(message: wire_pb2.Header) -> FrameHeader:
    snr_db = message.tuned_snr_db if message.HasField("tuned_snr_db") else None
    return FrameHeader(
        task=message.task,
        rate=message.rate,
        shape=tuple(message.shape),
        model=message.model,
        gallery=message.gallery,
        tuned_snr_db=snr_db,
    )


def serialize_failure(error: Exception, service: str) -> wire_pb2.Failure:
    sanitized_error = sanitize_error(error, service)
    return wire_pb2.Failure(
        status=sanitized_error.status,
        detail=str(sanitized_error)[:1000],
        code=sanitized_error.code,
        parameter=sanitized_error.parameter,
    )


def raise_failure(failure: wire_pb2.Failure) -> None:
    if failure.status:
        raise restore_error(failure.status, failure.detail, failure.code, failure.parameter)


def deserialize_samples(data: bytes) -> np.ndarray:
    if len(data) % 8:
        raise InputError(f"a chunk has {len(data)} bytes, which is not a multiple of the sample size, 8")
    return np.frombuffer(bytearray(data), "<c8")


def serialize_signal(symbols: np.ndarray, first_chunk: channel_pb2.SentChunk) -> Iterator[channel_pb2.SentChunk]:
    """Yield a signal's chunks. `first_chunk` holds the fields besides the samples."""
    for start in range(0, len(symbols), CHUNK_SYMBOLS):
        message = channel_pb2.SentChunk() if start else first_chunk
        message.samples = symbols[start : start + CHUNK_SYMBOLS].tobytes()
        yield message


def serialize_equalized(symbols: np.ndarray, snr: np.ndarray) -> Iterator[wire_pb2.Equalized]:
    for start in range(0, len(symbols), CHUNK_SYMBOLS):
        span = slice(start, start + CHUNK_SYMBOLS)
        yield wire_pb2.Equalized(samples=symbols[span].tobytes(), snr=snr[span].tobytes())


def deserialize_equalized(chunks: Iterable[wire_pb2.Equalized]) -> tuple[np.ndarray, np.ndarray]:
    """Return the symbols and their SNRs."""
    symbols = bytearray()
    snr = bytearray()
    for chunk in chunks:
        symbols += chunk.samples
        snr += chunk.snr
        check_frame_size(len(symbols) // 8)
        if len(symbols) != 2 * len(snr) or len(snr) % 4:
            raise InputError("a chunk must hold whole samples, with one SNR for each")
    return np.frombuffer(symbols, "<c8"), np.frombuffer(snr, "<f4")


def check_frame_size(symbol_count: int) -> None:
    if symbol_count > MAX_FRAME_SYMBOLS:
        raise TooLargeError(f"the frame has more than the limit of {MAX_FRAME_SYMBOLS:,} symbols")


def serialize_report(report: ChannelReport, *, as_json: bool) -> channel_pb2.Report:
    settings = report.settings.dump_effective()
    fields: dict[str, Any]
    if as_json:
        fields = {"settings_json": to_json(settings), "measured_json": to_json(report.measured)}
    else:
        fields = {"settings": serialize_struct(settings), "measured": serialize_struct(report.measured)}
    return channel_pb2.Report(seed=report.seed, channel_ms=report.channel_ms, **fields)


def deserialize_report(report: channel_pb2.Report) -> ChannelReport:
    parse_settings = (
        _parse_settings if len(report.settings_json) < MAX_CACHED_SETTINGS_LENGTH else _parse_settings.__wrapped__
    )
    return ChannelReport(
        parse_settings(report.settings_json), report.seed, from_json(report.measured_json), report.channel_ms
    )


@lru_cache(256)
def _parse_settings(text: str) -> ChannelSettings:
    return ChannelSettings.model_validate(from_json(text))


def serialize_answer(decode_result: DecodeResult, chunk_bytes: int = CHUNK_BYTES) -> Iterator[wire_pb2.AnswerChunk]:
    data = to_json(decode_result.result)
    yield wire_pb2.AnswerChunk(
        result_json=data[:chunk_bytes],
        exit_layer=decode_result.exit_layer,
        components=decode_result.components,
        decode_ms=decode_result.decode_ms,
    )
    for start in range(chunk_bytes, len(data), chunk_bytes):
        yield wire_pb2.AnswerChunk(result_json=data[start : start + chunk_bytes])


def deserialize_answer(chunks: list[wire_pb2.AnswerChunk]) -> DecodeResult:
    result = from_json(b"".join(chunk.result_json for chunk in chunks))
    return DecodeResult(result, chunks[0].exit_layer, list(chunks[0].components), chunks[0].decode_ms)
