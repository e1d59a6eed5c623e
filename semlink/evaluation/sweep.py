"""The sweep over schemes, rates and channels, shared by `semlink eval` and by validation during training."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from semlink.evaluation.aggregation import ChunkStatistics, StatisticsAccumulator
from semlink.evaluation.checkpoint import SweepCheckpoint, hash_samples
from semlink.evaluation.context import Chunk, EvaluationContext
from semlink.evaluation.fallback import FallbackPredictor
from semlink.evaluation.schemes.base import Scheme, TransmitFunction
from semlink.evaluation.schemes.semantic import SemanticScheme
from semlink.radio.settings import ChannelSettings
from semlink.radio.symbol_counts import count_symbols
from semlink.tasks.base import Result
from semlink.tasks.metrics import Metric

PREVIEW_ROW_COUNT = 4


class SweepPoint(NamedTuple):
    scheme_name: str
    rate: float
    channel_index: int


@dataclass(kw_only=True)
class Sweep:
    """Sends each of `row_count` rows `draw_count` times at every point.

    Draw d of row i uses the channel seed `seed` + d · `row_count` + i, for every scheme. After `run`, `previews` holds
    each point's results for the first `PREVIEW_ROW_COUNT` rows, with None for a lost message.
    """

    metric: Metric
    fallback_predictor: FallbackPredictor
    schemes: Mapping[str, Scheme]
    rates: Sequence[float]
    channels: Sequence[ChannelSettings]
    row_count: int
    seed: int
    draw_count: int = 1
    checkpoint: SweepCheckpoint | None = None
    previews: dict[SweepPoint, list[Result | None]] = field(default_factory=dict, init=False)

    @torch.no_grad()
    def run(
        self, chunks: Iterable[Chunk], progress_label: str | None = None
    ) -> dict[SweepPoint, StatisticsAccumulator]:
        """Return each point's statistics. The chunks are read once, so memory does not grow with the data set."""
        accumulators = defaultdict[SweepPoint, StatisticsAccumulator](lambda: StatisticsAccumulator(self.metric))
        point_count = len(self.schemes) * len(self.rates) * len(self.channels)
        self._progress_bar = tqdm(
            total=point_count * self.row_count * self.draw_count,
            desc=progress_label,
            unit="message",
            leave=False,
            disable=None if progress_label else True,
        )
        with self._progress_bar:
            row_offset = 0
            for chunk in chunks:
                content_hash = hash_samples(chunk.samples) if self.checkpoint else ""
                for scheme_name, rate in product(self.schemes, self.rates):
                    chunk_statistics = self._load_or_measure_chunk(scheme_name, rate, chunk, row_offset, content_hash)
                    for channel_index, statistics in enumerate(chunk_statistics):
                        accumulators[SweepPoint(scheme_name, rate, channel_index)].add_chunk(statistics)
                row_offset += len(chunk.samples)
        return dict(accumulators)

    def _load_or_measure_chunk(
        self, scheme_name: str, rate: float, chunk: Chunk, row_offset: int, content_hash: str
    ) -> list[ChunkStatistics]:
        """Return the chunk's statistics on each channel."""
        scheme = self.schemes[scheme_name]
        key = (scheme_name, rate, row_offset, content_hash)
        # A checkpoint has no results, so the rows of the previews are always sent.
        if self.checkpoint and scheme.is_resumable and row_offset >= PREVIEW_ROW_COUNT:
            saved_statistics = self.checkpoint.load_statistics(key)
            if saved_statistics:
                self._progress_bar.update(len(chunk.samples) * self.draw_count * len(self.channels))
                return saved_statistics
        transmit = scheme.encode(chunk, rate)
        chunk_statistics = [
            self._measure_point(SweepPoint(scheme_name, rate, channel_index), transmit, chunk, row_offset)
            for channel_index in range(len(self.channels))
        ]
        if self.checkpoint:
            self.checkpoint.save_statistics(key, chunk_statistics)
        return chunk_statistics

    def _measure_point(
        self, point: SweepPoint, transmit: TransmitFunction, chunk: Chunk, row_offset: int
    ) -> ChunkStatistics:
        settings = self.channels[point.channel_index]
        sample_statistics = []
        symbol_count = 0
        lost_count = 0
        extra_metric_sums = Counter[str]()
        coding_items: set[tuple[str, object]] = set()
        for draw_index in range(self.draw_count):
            first_seed = self.seed + draw_index * self.row_count + row_offset
            outcomes = transmit(settings, list(range(first_seed, first_seed + len(chunk.samples))))
            for row_index, (outcome, sample) in enumerate(zip(outcomes, chunk.samples, strict=True), row_offset):
                result = outcome.result
                if result is None:
                    lost_count += 1
                    result = self.fallback_predictor.predict_result(sample)
                sample_statistics.append(self.metric.compute_sample_statistics(result, sample))
                symbol_count += count_symbols(outcome.symbol_count, 0, settings)["total"]
                extra_metric_sums.update(outcome.extra_metrics)
                coding_items.update(outcome.coding.items())
                if draw_index == 0 and row_index < PREVIEW_ROW_COUNT:
                    self.previews.setdefault(point, []).append(outcome.result)
                self._progress_bar.update()
        statistics_by_draw = np.reshape(sample_statistics, (self.draw_count, len(chunk.samples), -1))
        return {
            "sample_statistics": statistics_by_draw.mean(0).tolist(),
            "symbol_count": symbol_count / self.draw_count,
            "lost_count": lost_count / self.draw_count,
            "extra_metric_sums": {name: total / self.draw_count for name, total in extra_metric_sums.items()},
            "coding_items": list(coding_items),
        }


def compute_metric_grid(
    context: EvaluationContext, chunks: Sequence[Chunk], rates: Sequence[float], snrs_db: Sequence[float], seed: int
) -> tuple[str, np.ndarray]:
    """Sweep the semantic link over AWGN. Return the main metric's name, and its values as [rates, SNRs]."""
    sweep = Sweep(
        metric=context.metric,
        fallback_predictor=FallbackPredictor(context.result_class, context.dataset),
        schemes={"semantic": SemanticScheme(context)},
        rates=rates,
        channels=[ChannelSettings(snr_db=snr_db) for snr_db in snrs_db],
        row_count=sum(len(chunk.samples) for chunk in chunks),
        seed=seed,
    )
    accumulators = sweep.run(chunks).values()
    metric_names, values = zip(*(accumulator.compute_main_metric() for accumulator in accumulators), strict=True)
    return metric_names[0], np.reshape(values, (len(rates), len(snrs_db)))
