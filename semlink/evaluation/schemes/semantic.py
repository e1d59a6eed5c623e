"""The schemes that run the semantic link in this process."""

from functools import lru_cache

import torch
from torch import Tensor

from semlink.evaluation.context import Chunk, EvaluationContext, IndexedBatch, restore_order
from semlink.evaluation.schemes.base import Scheme, TransmissionOutcome, TransmitFunction
from semlink.radio.channel import Channel
from semlink.radio.effective_snr import estimate_nominal_snr_db
from semlink.radio.settings import ChannelSettings
from semlink.radio.signal import Received
from semlink.schemas.evaluation import SchemeMetadata


class SemanticScheme(Scheme):
    """The scheme `semantic`. Each message has its own channel realization and seed, as it has over HTTP."""

    def __init__(self, context: EvaluationContext) -> None:
        self._context = context

    def encode(self, chunk: Chunk, rate: float) -> TransmitFunction:
        context = self._context
        batches = context.get_batches(chunk)

        @lru_cache(1)
        def encode_batches(tuned_snr_db: int | None) -> list[Tensor]:
            return [context.encode(batch.inputs, rate, tuned_snr_db) for batch in batches]

        def transmit(settings: ChannelSettings, seeds: list[int]) -> list[TransmissionOutcome]:
            channel = Channel(settings)
            tuned_snr_db = context.task.with_tuned_snr(estimate_nominal_snr_db(settings)).tuned_snr_db

            def transmit_batch(batch: IndexedBatch, symbols: Tensor) -> list[TransmissionOutcome]:
                received = apply_channel_per_message(channel, symbols, [seeds[index] for index in batch.indices])
                results = context.decode(received, rate, context.task.get_shape(batch.inputs), tuned_snr_db)
                return [TransmissionOutcome(result=result, symbol_count=symbols.shape[1]) for result in results]

            return restore_order(batches, map(transmit_batch, batches, encode_batches(tuned_snr_db), strict=True))

        return transmit


class NoiselessScheme(SemanticScheme):
    """The scheme `noiseless`, the paper's upper bound: the same symbols over an ideal channel at every sweep point."""

    def encode(self, chunk: Chunk, rate: float) -> TransmitFunction:
        transmit = super().encode(chunk, rate)
        outcomes = transmit(ChannelSettings(channel="ideal"), [0] * len(chunk.samples))
        return lambda settings, seeds: outcomes


class SingleTaskScheme(SemanticScheme):
    """The scheme `single-task`, the paper's T-DeepSC. Its context holds a model that was trained on one task."""

    def get_metadata(self) -> SchemeMetadata:
        return {"model": self._context.model.digest}


def apply_channel_per_message(channel: Channel, symbols: Tensor, seeds: list[int]) -> Received:
    """Send each row of `symbols`, [messages, symbols], with its own seed."""
    messages = [channel(row, seed=seed) for row, seed in zip(symbols, seeds, strict=True)]
    return Received(
        symbols=torch.stack([message.symbols for message in messages]),
        snr=torch.stack([message.snr for message in messages]),
    )
