"""Estimates a capture's amplitude, which is possible because every frame is sent with mean power 1."""

import math

_MAX_IGNORED_ERROR = 0.12
_IGNORED_SHARE_OF_NOISE = 0.05  # A gain error of this power costs 0.2 dB.
_STANDARD_ERROR_COUNT = 4
MIN_GAIN_ERROR = 1e-3


def estimate_gain(power: float, snr: float, symbol_count: int) -> float:
    """Return g for samples g (x + w) of mean power `power`, where `snr` = 1 / E|w|² is linear.

    The estimate is itself noisy, so the result is exactly 1 unless the samples contradict that.
    """
    noise_power = 1 / snr
    gain = math.sqrt(power / (1 + noise_power))
    standard_error = math.sqrt((2 * noise_power + noise_power**2) / symbol_count) / (2 * (1 + noise_power))
    negligible_error = min(_MAX_IGNORED_ERROR, math.sqrt(_IGNORED_SHARE_OF_NOISE * noise_power))
    tolerance = max(_STANDARD_ERROR_COUNT * standard_error, negligible_error, MIN_GAIN_ERROR)
    return 1.0 if abs(math.log(gain)) <= tolerance else gain
