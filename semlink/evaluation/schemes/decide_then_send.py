"""The scheme `decide-then-send`: the transmitter runs the whole task, and sends only the index of its answer."""

from collections.abc import Callable
from functools import cache, cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from semlink.errors import InputError
from semlink.evaluation.context import Chunk, EvaluationContext, IndexedBatch, preprocess_samples
from semlink.evaluation.schemes.base import Scheme, TransmissionOutcome, TransmitFunction
from semlink.evaluation.schemes.semantic import apply_channel_per_message
from semlink.layers.backbones import Backbones
from semlink.radio.channel import Channel
from semlink.radio.modem import MAX_DEMAPPER_SNR
from semlink.radio.settings import ChannelSettings
from semlink.radio.signal import Received, compute_energy, normalize_power, to_symbols
from semlink.runtime.compile import eager_mode
from semlink.schemas.evaluation import SchemeMetadata
from semlink.tasks.metrics import ChoiceMetric


class DecideThenSendScheme(Scheme):
    """One codeword per answer, no CRC, and maximum-likelihood decoding. In retrieval, both ends hold the gallery."""

    def __init__(self, context: EvaluationContext) -> None:
        if not isinstance(context.metric, ChoiceMetric):
            raise InputError(f"decide-then-send needs a task with a finite set of answers, got {context.task_name}")
        self._context = context
        self._metric = context.metric
        self._answer_indices_by_chunk = WeakKeyDictionary[Chunk, list[int]]()

    def encode(self, chunk: Chunk, rate: float) -> TransmitFunction:
        symbol_count = int(rate)
        codebook = build_codebook(len(self._candidate_answers), symbol_count)
        codewords = codebook[self._predict_answer_indices(chunk)]

        def transmit(settings: ChannelSettings, seeds: list[int]) -> list[TransmissionOutcome]:
            received = apply_channel_per_message(Channel(settings), codewords, seeds)
            return [
                TransmissionOutcome(
                    result=self._metric.build_result(self._candidate_answers[answer_index]),
                    symbol_count=symbol_count,
                    coding={"code": "maximum likelihood"},
                )
                for answer_index in decode_maximum_likelihood(received, codebook).tolist()
            ]

        return transmit

    def get_metadata(self) -> SchemeMetadata:
        return {"transmitter_flops": self._transmitter_flops}

    @cached_property
    def _candidate_answers(self) -> list[str]:
        gallery = self._context.gallery
        return gallery.ids if gallery else self._context.decoder.labels

    def _predict_answer_indices(self, chunk: Chunk) -> list[int]:
        """The predictions do not depend on the rate, so they are cached for the chunk's lifetime."""
        if chunk not in self._answer_indices_by_chunk:
            index_by_answer = {answer: index for index, answer in enumerate(self._candidate_answers)}
            results = self._context.predict_noiseless(self._context.get_batches(chunk))
            self._answer_indices_by_chunk[chunk] = [
                index_by_answer[self._metric.get_choice(result, sample)]
                for result, sample in zip(results, chunk.samples, strict=True)
            ]
        return self._answer_indices_by_chunk[chunk]

    @cached_property
    @torch.no_grad()
    def _transmitter_flops(self) -> dict[str, int]:
        """The matrix-product FLOPs for the first row, in this scheme and in `semantic`, with no feature cache."""
        context = self._context
        first_sample = next(iter(context.dataset))
        uncached_backbones = Backbones(context.backbones.directory)
        _ = context.gallery  # Built on first access, which must not be counted.

        def count_flops(run_transmitter: Callable[[list[IndexedBatch]], object]) -> int:
            with eager_mode(), FlopCounterMode(display=False) as counter:
                run_transmitter(preprocess_samples(context.task, [first_sample], uncached_backbones))
            return int(counter.get_total_flops())

        return {
            "semantic": count_flops(lambda batches: context.encode(batches[0].inputs, context.decoder.rates.default)),
            "decide-then-send": count_flops(context.predict_noiseless),
        }


@cache
def build_codebook(codeword_count: int, symbol_count: int) -> Tensor:
    """Return unit-power codewords, [codeword_count, symbol_count].

    They form a simplex, which is optimal, if the dimension allows one, and otherwise a random tight frame.
    """
    generator = torch.Generator().manual_seed(0)
    values = torch.nn.init.orthogonal_(torch.empty(codeword_count, 2 * symbol_count), generator=generator)
    if codeword_count > 1:
        values = values - values.mean(0)
    return normalize_power(to_symbols(values))


def decode_maximum_likelihood(received: Received, codebook: Tensor) -> Tensor:
    """Return for each message the index of the codeword c that maximizes −Σ snr · |y − c|²."""
    snr = received.snr.clamp_max(MAX_DEMAPPER_SNR)
    correlations = ((received.symbols * snr) @ codebook.mH).real
    return (2 * correlations - snr @ compute_energy(codebook).T).argmax(1)
