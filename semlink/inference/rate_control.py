"""Selects the lowest rate that is expected to reach a quality target."""

import math
from collections.abc import Sequence

import numpy as np

from semlink.errors import InputError
from semlink.radio.effective_snr import sample_capacity_snr_db
from semlink.radio.settings import ChannelSettings
from semlink.schemas.curves import Curves
from semlink.schemas.responses import AutoRateReport

_CANDIDATE_RATE_COUNT = 64


def select_rate(
    curve_sets: Sequence[Curves], source_size: int, settings: ChannelSettings, quality: float, *, is_integer: bool
) -> tuple[float, AutoRateReport]:
    """Return the rate and its expected quality. If `quality` is unreachable, it is the lowest rate of the best quality.

    The selection ignores the content, because the rate is sent in the header, which costs no symbols.
    """
    if settings.qam or settings.clip_db is not None or settings.csi == "none":
        raise InputError('rate "auto" cannot predict the effect of qam, clip_db or csi none: set a numeric rate')
    curves = min(curve_sets, key=lambda candidate: abs(math.log(candidate["size"] / source_size)))
    snr_samples_db = sample_capacity_snr_db(settings)
    lowest, *_, highest = curves["rates"]
    rates = np.arange(lowest, highest + 1) if is_integer else np.geomspace(lowest, highest, _CANDIDATE_RATE_COUNT)
    mean_by_rate = [np.interp(snr_samples_db, curves["snr_db"], row).mean() for row in curves["values"]]
    expected = np.interp(np.log(rates), np.log(curves["rates"]), mean_by_rate).round(6)
    index = int(np.argmax(expected >= min(quality, expected.max())))
    report = AutoRateReport(
        metric=curves["metric"],
        quality=quality,
        expected=round(float(expected[index]), 4),
        reachable=bool(expected[index] >= quality),
    )
    return float(rates[index]), report
