"""Measurements on a validation set: metrics for the log, and after training the calibration and quality curves."""

import math

import numpy as np
from scipy.optimize import isotonic_regression

from semlink.evaluation.context import EvaluationContext
from semlink.evaluation.sweep import compute_metric_grid
from semlink.schemas.curves import Curves
from semlink.tasks.base import Example, Rates

_CURVE_RATE_COUNT = 6


class Validator:
    """One task on one validation set, over AWGN. Row i has the seed `seed` + i."""

    def __init__(self, context: EvaluationContext, seed: int) -> None:
        self._context = context
        self._task = context.task
        self._seed = seed
        self._chunks = list(context.iterate_chunks())

    def measure_default_rate(self, snrs_db: list[float]) -> dict[str, float]:
        """Return the main metric at each SNR, under keys such as "accuracy at 12 dB"."""
        rates = [self._task.rates.default]
        metric_name, (values,) = compute_metric_grid(self._context, self._chunks, rates, snrs_db, self._seed)
        return {
            f"{metric_name} at {snr_db:g} dB": round(value, 4)
            for snr_db, value in zip(snrs_db, values.tolist(), strict=True)
        }

    def calibrate_scores(self) -> None:
        rng = np.random.default_rng(self._seed)
        self._task.create_training().fit_calibration(self._context.model.core, self._list_batches(), rng)

    def measure_curves(self, snrs_db: list[float]) -> Curves:
        """Measure the main metric over rates and SNRs. Isotonic regression on each axis removes sampling noise."""
        rates = _select_curve_rates(self._task.rates)
        metric_name, values = compute_metric_grid(self._context, self._chunks, rates, snrs_db, self._seed)
        for axis in (1, 0):
            values = np.apply_along_axis(lambda line: isotonic_regression(line).x, axis, values)
        median_size = int(np.median([math.prod(self._task.get_shape(batch)) for batch in self._list_batches()]))
        return Curves(
            metric=metric_name, size=median_size, rates=rates, snr_db=snrs_db, values=values.round(4).tolist()
        )

    def _list_batches(self) -> list[Example]:
        return [batch.inputs for chunk in self._chunks for batch in self._context.get_batches(chunk)]


def _select_curve_rates(rates: Rates) -> list[float]:
    """Return geometrically spaced rates that include the lowest, the default and the highest."""
    grid = np.geomspace(rates.lowest, rates.highest, _CURVE_RATE_COUNT)
    grid[np.abs(np.log(grid / rates.default)).argmin()] = rates.default
    interior_rates = grid.round(0 if rates.is_integer else 9)[1:-1].tolist()
    return sorted({rates.lowest, *interior_rates, rates.highest})
