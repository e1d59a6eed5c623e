"""Fading models, which generate the channel matrix H. Every random model has E|h|² = 1.

A model returns [rx antennas, tx antennas, batch, slots]. The last two axes have length 1 where H is constant.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from semlink.errors import SemlinkError
from semlink.radio.draws import ARRIVAL_ANGLES, FADING, complex_normal

if TYPE_CHECKING:
    from semlink.radio.settings import ChannelSettings

SINUSOID_COUNT = 64
_COARSE_STRIDE = 128
_SAMPLE_COUNT = 4096
_SAMPLED_SLOT_COUNT = 256


class Prior(NamedTuple):
    """A channel estimator's prior for H: its entries' `mean`, and their `variance` around it, [rx or 1, tx or 1].

    `is_exact` is whether the entries are independent and Gaussian, so that these moments determine their distribution.
    """

    mean: float
    variance: np.ndarray
    is_exact: bool


class Fading(ABC):
    """A model of H over time. A plugin's subclass sets `name`, and the `defaults` of its `parameters`."""

    name: ClassVar[str]
    defaults: ClassVar[dict[str, float]] = {}

    def __init__(self, settings: ChannelSettings) -> None:
        self.settings = settings
        self.parameters = self.defaults | (settings.parameters or {})

    @abstractmethod
    def gains(self, seed: int, batch: int, start: int, count: int) -> np.ndarray:
        """Return H for `count` time slots from `start`."""

    def get_noise_power(self, start: int, count: int) -> np.ndarray | None:
        """Return σ² as [1, slots], if this model sets it."""
        return None

    def compute_correlation(self, lags: np.ndarray) -> np.ndarray | None:
        """Return E[h(t + lag) h(t)*] within one block, or None if H is constant there."""
        return None

    def get_prior(self) -> Prior:
        """Return only each entry's mean power, which does not reveal a deterministic H."""
        return Prior(0.0, np.mean(np.abs(self.sample_gains()) ** 2, (2, 3)), is_exact=False)

    def sample_gains(self) -> np.ndarray:
        """Return enough draws of H, over the first time slots, to estimate its statistics."""
        shape = (self.settings.rx_antennas, self.settings.tx_antennas)
        return self.get_checked_gains(0, _SAMPLE_COUNT // max(shape), 0, _SAMPLED_SLOT_COUNT // min(shape))

    def get_checked_gains(self, seed: int, batch: int, start: int, count: int) -> np.ndarray:
        """Return `gains` as complex64. A plugin may return any shape, and the compiled loops check no bounds."""
        h = np.asarray(self.gains(seed, batch, start, count), np.complex64)
        expected = (self.settings.rx_antennas, self.settings.tx_antennas, batch, count)
        if h.ndim != 4 or h.shape[:2] != expected[:2] or h.shape[2] not in (1, batch) or h.shape[3] not in (1, count):
            raise SemlinkError(
                f"the channel {self.settings.channel} returned H with the shape {h.shape}, "
                f"not [rx, tx, batch, slots] = {expected}"
            )
        return h


def held(draw: Callable[[int, int], np.ndarray], block: int | None, start: int, count: int) -> np.ndarray:
    """Block fading: hold each value for `block` slots. `draw(first_block, block_count)` returns the values."""
    if block is None:
        return draw(0, 1)
    first_block = start // block
    last_block = (start + count - 1) // block
    values = draw(first_block, last_block - first_block + 1)
    if block == 1 or first_block == last_block:
        return values
    return values.take(np.arange(start, start + count) // block - first_block, -1)


class FixedGains(Fading):
    """The matrix `settings.h` without normalization, or h = 1."""

    def gains(self, seed: int, batch: int, start: int, count: int) -> np.ndarray:
        return np.array(self.settings.h or [[1]], np.complex64)[..., None, None]


class TraceReplay(Fading):
    """A recording, replayed in a loop: of h, or of the SNR. An SNR of s dB means h = 1 and σ² = 10^(−s / 10)."""

    def __init__(self, settings: ChannelSettings) -> None:
        super().__init__(settings)
        self._gains = np.array(settings.trace_gain or [1], np.complex64)
        self._noise_powers = 10 ** (np.array(settings.trace_snr_db or [], np.float32) / -10)

    def gains(self, seed: int, batch: int, start: int, count: int) -> np.ndarray:
        return self._replay_values(self._gains, start, count).reshape(1, 1, 1, -1)

    def get_noise_power(self, start: int, count: int) -> np.ndarray | None:
        return self._replay_values(self._noise_powers, start, count)[None] if len(self._noise_powers) else None

    def sample_gains(self) -> np.ndarray:
        return self._gains[None, None, None]

    def _replay_values(self, values: np.ndarray, start: int, count: int) -> np.ndarray:
        def get_entries(first_index: int, entry_count: int) -> np.ndarray:
            return values[np.arange(first_index, first_index + entry_count) % len(values)]

        return held(get_entries, self.settings.block, start, count)


class FlatFading(Fading):
    """h = √(K / (K + 1)) + √(1 / (K + 1)) · g with g ~ CN(0, 1), independent between antenna pairs.

    Rayleigh is K = 0. g is independent between blocks or, with a Doppler shift, follows Clarke's model.
    """

    def __init__(self, settings: ChannelSettings) -> None:
        super().__init__(settings)
        self._scattered_power = 1 / (1 + settings.k_factor) if settings.channel == "rician" else 1.0
        self._radians_per_slot = 2 * math.pi * settings.doppler_hz / settings.symbol_rate_hz

    def gains(self, seed: int, batch: int, start: int, count: int) -> np.ndarray:
        shape = (self.settings.rx_antennas, self.settings.tx_antennas, batch)
        if self.settings.doppler_hz:
            scatter = self._sum_clarke_sinusoids(seed, shape, start, count)
        else:
            scatter = held(partial(complex_normal, seed, FADING, shape=shape), self.settings.block, start, count)
        if self._scattered_power == 1:
            return scatter
        return scatter * self._scattered_power**0.5 + (1 - self._scattered_power) ** 0.5

    def compute_correlation(self, lags: np.ndarray) -> np.ndarray | None:
        if not self.settings.doppler_hz:
            return None
        from scipy.special import j0  # Only pilots with Doppler need SciPy.

        return 1 + self._scattered_power * (j0(self._radians_per_slot * lags) - 1)

    def get_prior(self) -> Prior:
        variance = np.full((1, 1), self._scattered_power, np.float32)
        return Prior((1 - self._scattered_power) ** 0.5, variance, is_exact=True)

    def _sum_clarke_sinusoids(self, seed: int, shape: tuple[int, ...], start: int, count: int) -> np.ndarray:
        """Return g(t) = Σ a_m exp(j ω t cos θ_m), with Gaussian a_m and one θ_m in each equal part of [0, π)."""
        jitter = np.random.default_rng([seed, ARRIVAL_ANGLES]).random((*shape, 1, SINUSOID_COUNT))
        frequencies = self._radians_per_slot * np.cos(np.pi * (np.arange(SINUSOID_COUNT) + jitter) / SINUSOID_COUNT)
        amplitudes = complex_normal(seed, FADING, 0, SINUSOID_COUNT, (*shape, 1)) / SINUSOID_COUNT**0.5

        def compute_phasors(slots: np.ndarray) -> np.ndarray:
            return np.exp(1j * frequencies * slots[:, None]).astype(np.complex64)

        # With t = coarse + fine, the sum is one matrix product and needs few exponentials.
        offset = start % _COARSE_STRIDE
        coarse_phasors = compute_phasors(np.arange(start - offset, start + count, _COARSE_STRIDE))
        fine_phasors = compute_phasors(np.arange(_COARSE_STRIDE))
        return ((amplitudes * coarse_phasors) @ fine_phasors.mT).reshape(*shape, -1)[..., offset : offset + count]
