"""Estimates of the SNR after the equalizer, from the channel's statistics and without knowledge of a realization.

- The nominal SNR is a closed-form approximation, fast enough for each request. It conditions the encoders.
- The capacity SNR is that of the AWGN channel with equal capacity. Rate control uses its distribution over messages,
  and threshold link adaptation its ergodic value.
- Symbol SNRs are the equalizer's own, for link adaptation by expected utility.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from semlink.errors import InputError
from semlink.radio.settings import MAX_SEED, ChannelSettings

if TYPE_CHECKING:
    from semlink.radio.simulator import ChannelSimulator

PROBE_DRAW_COUNT = 200
MAX_PROBE_SYMBOL_COUNT = 16384
_CAPACITY_DRAW_COUNT = 64
_CAPACITY_SYMBOL_COUNT = 256
_MAX_SYMBOL_SNR = 1e4
_MAX_NOMINAL_SNR_DB = 100.0
_FADING_LOSS_DB = 3  # The approximate loss of capacity to fading.


def estimate_nominal_snr_db(settings: ChannelSettings) -> float:
    """Approximate a symbol's SNR. The shipped weights were trained with these values, so they must not change."""
    max_snr_db = 10 * math.log10(settings.qam) if settings.qam else _MAX_NOMINAL_SNR_DB
    if settings.channel == "ideal":
        return max_snr_db
    power_gain = settings.mean_gain_power * settings.rx_antennas / settings.tx_antennas
    snr_db = settings.mean_snr_db + 10 * math.log10(power_gain + 1e-12)
    if settings.channel not in ("awgn", "fixed", "trace"):
        snr_db -= _FADING_LOSS_DB
    return min(snr_db, max_snr_db)


def sample_capacity_snr_db(settings: ChannelSettings) -> np.ndarray:
    """Return, for each of 64 simulated messages, the SNR of the AWGN channel with the same mean capacity."""
    from semlink.radio.simulator import ChannelSimulator  # Imports Numba, which adds 80 MB to a service.

    snr = _simulate_snr(ChannelSimulator(settings), _CAPACITY_DRAW_COUNT, _CAPACITY_SYMBOL_COUNT, seed=0)
    return 10 * np.log10(np.expm1(np.log1p(snr.clip(1e-12, _MAX_SYMBOL_SNR), dtype=float).mean(1)))


def estimate_ergodic_snr_db(settings: ChannelSettings) -> float:
    """Return the SNR of the AWGN channel with the same ergodic capacity, rounded to 0.01 dB."""
    capacity = np.log1p(10 ** (sample_capacity_snr_db(settings) / 10)).mean()
    return round(10 * math.log10(math.expm1(capacity)), 2)


def sample_symbol_snr(simulator: ChannelSimulator, draw_count: int, symbol_count: int, seed: int) -> np.ndarray:
    """Return the equalizer's linear SNRs as float64, [draws, symbols]."""
    return _simulate_snr(simulator, draw_count, symbol_count, seed).clip(1e-9, _MAX_SYMBOL_SNR).astype(float)


def probe_symbol_snr(simulator: ChannelSimulator, symbol_count: int) -> np.ndarray:
    """Return representative linear SNRs, [draws, symbols], for a message of `symbol_count`.

    The seed is outside a sweep's range, so link adaptation never sees the realization of a transmitted message.
    """
    settings = simulator.settings
    is_constant = settings.channel in ("awgn", "ideal") and settings.csi != "pilots"
    draw_count = 1 if is_constant else PROBE_DRAW_COUNT
    return sample_symbol_snr(simulator, draw_count, min(symbol_count, MAX_PROBE_SYMBOL_COUNT), MAX_SEED)


def _simulate_snr(simulator: ChannelSimulator, draw_count: int, symbol_count: int, seed: int) -> np.ndarray:
    if not symbol_count:
        raise InputError("the signal is empty")
    probe = np.ones((draw_count, symbol_count), np.complex64)
    _, snr = simulator.create_realization(seed, 0).propagate_and_equalize(probe)
    return snr
