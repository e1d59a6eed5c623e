"""Lossless text codecs. A bitstream is a non-negative integer."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from typing import Protocol, cast

from semlink.models.checkpoint import load_model
from semlink.models.unified import UnifiedModel
from semlink.tasks.text.task import TextTask
from semlink.utils.math import ceil_div

_FREQUENCY_SCALE = 2**17


class TextCodec(Protocol):
    name: str

    def encode(self, text: str) -> int: ...

    def decode(self, bitstream: int) -> str: ...


class Utf8TextCodec:
    name = "UTF-8"

    def encode(self, text: str) -> int:
        return int.from_bytes(b"\1" + text.encode())  # The leading 1 preserves leading zero bytes.

    def decode(self, bitstream: int) -> str:
        return bitstream.to_bytes(ceil_div(bitstream.bit_length(), 8))[1:].decode()


class RansTextCodec:
    """Exact rANS entropy coding of the `text` task's tokens, with their unigram frequencies in its training data.

    Every token increases the state, so no length or terminator is needed: decoding stops when the state is 0.
    """

    name = "token dictionary"

    def __init__(self, task: TextTask) -> None:
        self._tokenizer = task.tokenizer
        self._frequencies: list[int] = (task.log_prior.exp() * _FREQUENCY_SCALE).round().clamp_min(1).int().tolist()
        self._cumulative_frequencies = [0, *accumulate(self._frequencies)]
        self._total_frequency = self._cumulative_frequencies[-1]

    def encode(self, text: str) -> int:
        state = 0
        for token_id in reversed(self._tokenizer.encode(text).ids):
            quotient, remainder = divmod(state, self._frequencies[token_id])
            state = quotient * self._total_frequency + self._cumulative_frequencies[token_id] + remainder + 1
        return state

    def decode(self, bitstream: int) -> str:
        state = bitstream
        token_ids = []
        while state:
            quotient, slot = divmod(state - 1, self._total_frequency)
            token_id = bisect_right(self._cumulative_frequencies, slot) - 1
            token_ids.append(token_id)
            state = quotient * self._frequencies[token_id] + slot - self._cumulative_frequencies[token_id]
        return str(self._tokenizer.decode(token_ids))


@lru_cache(1)
def get_text_codec(model: UnifiedModel) -> RansTextCodec:
    """Return the codec for the model's `text` task, or for the shipped model's if it has none."""
    text_model = model if "text" in model.tasks else load_model()
    return RansTextCodec(cast(TextTask, text_model.get_task("text")))
