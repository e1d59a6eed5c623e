"""Aggregates per-sample statistics into metrics with bootstrap confidence intervals."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypedDict, cast

import numpy as np

from semlink.schemas.evaluation import CodingSummary, PointMetrics
from semlink.tasks.metrics import Metric

BOOTSTRAP_RESAMPLE_COUNT = 1000


class ChunkStatistics(TypedDict):
    """One chunk's statistics at one sweep point, averaged over the draws. They are stored as JSON."""

    sample_statistics: list[list[float]]
    symbol_count: float
    lost_count: float
    extra_metric_sums: dict[str, float]
    coding_items: list[tuple[str, Any]]  # The distinct items of the messages' coding reports.


class StatisticsAccumulator:
    """Accumulates the chunks of one sweep point."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._sample_statistics: list[np.ndarray] = []
        self._symbol_count = 0.0
        self._lost_count = 0.0
        self._extra_metric_sums: defaultdict[str, float] = defaultdict(float)
        self._coding_values: defaultdict[str, set[Any]] = defaultdict(set)

    def add_chunk(self, statistics: ChunkStatistics) -> None:
        self._sample_statistics.append(np.array(statistics["sample_statistics"]))
        self._symbol_count += statistics["symbol_count"]
        self._lost_count += statistics["lost_count"]
        for name, total in statistics["extra_metric_sums"].items():
            self._extra_metric_sums[name] += total
        for name, value in statistics["coding_items"]:
            self._coding_values[name].add(value)

    def compute_main_metric(self) -> tuple[str, float]:
        """Return the main metric's name and value."""
        return next(iter(aggregate_metrics(self._metric, np.concatenate(self._sample_statistics)).items()))

    def compute_point_metrics(self, rng: np.random.Generator) -> PointMetrics:
        statistics = np.concatenate(self._sample_statistics)
        sample_count = len(statistics)
        (metric_name, value), *secondary_metrics = aggregate_metrics(self._metric, statistics).items()
        low, high = compute_confidence_interval(self._metric, statistics, rng)
        lost_count = round(self._lost_count, 6)
        extra_metrics = {name: total / sample_count for name, total in self._extra_metric_sums.items()}
        coding = {name: sorted(values) for name, values in sorted(self._coding_values.items())}
        return {
            "metric": metric_name,
            "value": value,
            "low": min(low, value),
            "high": max(high, value),
            "symbols": round(self._symbol_count / sample_count, 6),
            "n": sample_count,
            "lost": int(lost_count) if lost_count.is_integer() else lost_count,
            "also": dict(secondary_metrics) | extra_metrics,
            "coding": cast(CodingSummary, coding),
        }


def aggregate_metrics(metric: Metric, statistics: Sequence[Sequence[float]] | np.ndarray) -> dict[str, float]:
    """Return the metrics, the main one first, from the statistics of each sample, [samples, statistics]."""
    return {name: float(value) for name, value in metric.compute_metrics(np.mean(statistics, 0)).items()}


def compute_confidence_interval(
    metric: Metric, statistics: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the main metric's 95% percentile bootstrap interval over the samples."""
    sample_count = len(statistics)
    values = []
    for _ in range(BOOTSTRAP_RESAMPLE_COUNT):
        weights = np.bincount(rng.integers(sample_count, size=sample_count), minlength=sample_count)
        metrics = metric.compute_metrics(weights @ statistics / sample_count)
        values.append(next(iter(metrics.values())))
    low, high = np.quantile(values, [0.025, 0.975])
    return float(low), float(high)
