"""A user's encoder and decoder as a scheme, with the power constraint and the symbol budget enforced."""

import pkgutil
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from semlink.errors import InputError
from semlink.evaluation.context import Chunk, EvaluationContext
from semlink.evaluation.schemes.base import Scheme, TransmissionOutcome, TransmitFunction
from semlink.radio.channel import Channel
from semlink.radio.settings import ChannelSettings
from semlink.radio.signal import normalize_power
from semlink.tasks.base import Result, Sample


class SchemeHeader(NamedTuple):
    """The side information that the encoder and the decoder share at no cost."""

    task: str
    symbols: int  # The symbol budget.
    size: tuple[int, int] | None  # The image's width and height.
    words: int  # The text's word count.
    snr_db: float | None = None  # The mean SNR, if the class sets `adaptive`.


class Transceiver(Protocol):
    """A class whose constructor takes no arguments. One instance encodes and another decodes."""

    def encode(self, header: SchemeHeader, text: str, image: Image.Image | None) -> np.ndarray | Tensor:
        """Return a complex vector of at most `header.symbols` symbols, at any power."""

    def decode(self, header: SchemeHeader, symbols: Tensor, snr: Tensor) -> Result:
        """Return the task's result, from the equalized symbols and their linear SNRs."""


class CustomScheme(Scheme):
    """`import_path` names a `Transceiver` as module:Class. A message that exceeds its symbol budget is lost."""

    is_resumable = False

    def __init__(self, import_path: str, context: EvaluationContext) -> None:
        try:
            transceiver_class = pkgutil.resolve_name(import_path)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot import the scheme {import_path}: {error}") from error
        if not all(hasattr(transceiver_class, method) for method in ("encode", "decode")):
            raise InputError(f"the scheme {import_path} must be a class with the methods encode and decode")
        self._import_path = import_path
        self._context = context
        self._encoder: Transceiver = transceiver_class()
        self._decoder: Transceiver = transceiver_class()
        self._symbol_count_by_header: dict[SchemeHeader, int] = {}

    def encode(self, chunk: Chunk, rate: float) -> TransmitFunction:
        @lru_cache(1)
        def encode_samples(snr_db: float | None) -> list[tuple[SchemeHeader, Tensor]]:
            messages = []
            for sample, symbol_budget in zip(chunk.samples, self._context.count_symbols(chunk, rate), strict=True):
                header = SchemeHeader(
                    task=self._context.task_name,
                    symbols=symbol_budget,
                    size=None if sample.image is None else sample.image.size,
                    words=len(sample.text.split()),
                    snr_db=snr_db,
                )
                messages.append((header, self._encode_sample(header, sample)))
            return messages

        def transmit(settings: ChannelSettings, seeds: list[int]) -> Iterator[TransmissionOutcome]:
            messages = encode_samples(settings.snr_db if getattr(self._encoder, "adaptive", False) else None)
            channel = Channel(settings)
            for (header, signal), sample, seed in zip(messages, chunk.samples, seeds, strict=True):
                if len(signal) > header.symbols:
                    yield TransmissionOutcome(result=None, symbol_count=header.symbols)
                    continue
                received = channel(signal, seed=seed)
                result = self._decoder.decode(header, received.symbols, received.snr)
                yield TransmissionOutcome(result=self._validate_result(result, sample), symbol_count=len(signal))

        return transmit

    def _encode_sample(self, header: SchemeHeader, sample: Sample) -> Tensor:
        """Return the encoder's signal at unit mean power."""
        image = None if sample.image is None else sample.image.copy()
        signal = torch.as_tensor(self._encoder.encode(header, sample.text, image))
        if not signal.is_complex() or signal.ndim != 1:
            raise InputError(
                f"{self._import_path}.encode must return a complex vector, got {signal.dtype} of shape "
                f"{list(signal.shape)}: one symbol holds two real values"
            )
        expected_count = self._symbol_count_by_header.setdefault(header, len(signal))
        if len(signal) != expected_count:
            raise InputError(
                f"{self._import_path}.encode returned {expected_count} symbols and then {len(signal)} for the same "
                "header: a variable length is uncounted side information, so zero-pad the signal to a fixed length"
            )
        signal = signal.detach().cpu().to(torch.complex128)
        if not signal.isfinite().all() or not signal.any():
            raise InputError(f"{self._import_path}.encode returned a signal that is empty, all zero, NaN or infinite")
        return normalize_power(signal / signal.abs().max()).to(torch.complex64)

    def _validate_result(self, result: Result, sample: Sample) -> Result:
        """Return the result with its arrays as images. Raise `InputError` if the task's metric cannot score it."""
        try:
            for key in {"image", "mask"} & result.keys():
                pixels = np.asarray(result[key])
                expected_shape = np.asarray(sample.get_image()).shape[: 3 if key == "image" else 2]
                if pixels.dtype != np.uint8 or pixels.shape != expected_shape:
                    raise ValueError(
                        f"{key} must be uint8 of shape {expected_shape}, got {pixels.dtype} {pixels.shape}"
                    )
                result = result | {key: Image.fromarray(pixels)}
            self._context.metric.compute_sample_statistics(result, sample)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{self._import_path}.decode did not return a result of {self._context.task_name}: {error!r}"
            ) from error
        return result
