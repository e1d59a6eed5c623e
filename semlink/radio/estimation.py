"""LMMSE channel estimation from pilots. The receiver knows the channel's long-term statistics, and not H."""

import json
from functools import cached_property, lru_cache

import numpy as np

from semlink.radio.draws import PILOT_NOISE, complex_normal
from semlink.radio.equalizers import EQUALIZERS
from semlink.radio.fading import Fading, FlatFading, Prior, TraceReplay
from semlink.radio.settings import ChannelSettings

_CALIBRATION_SEED = 1
_CALIBRATION_DRAWS = 4096
_CALIBRATION_STEP_DB = 1.0


class PilotEqualizer:
    """Estimates H from pilot observations H + E, and equalizes with that estimate. It is thread-safe."""

    def __init__(self, fading: Fading) -> None:
        self._fading = fading
        self._settings = fading.settings
        self._corrections: dict[int, np.ndarray] = {}

    def equalize(
        self, observed_h: np.ndarray, correlation: np.ndarray | None, y: np.ndarray, noise_power: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return unbiased symbols and their SNRs. Shapes are as in `equalizers`.

        `observed_h` has a column for each active stream. `correlation` is the normalized E[h(t + lag) h(t)*] between
        each slot and its pilots, or None if H is constant within a block.
        """
        symbols, snr = self._equalize_with_prior(observed_h, correlation, y, noise_power)
        if self._prior.is_exact or self._settings.rx_antennas * self._settings.tx_antennas == 1:
            return symbols, snr
        corrections = np.stack([self._interpolate_correction(power) for power in noise_power[:, 0]], 1)
        gain, snr_factor = np.tile(corrections[..., : observed_h.shape[1]], y.shape[2])
        return (symbols / gain).astype(np.complex64), (snr * snr_factor.real).astype(np.float32)

    @cached_property
    def _prior(self) -> Prior:
        return self._fading.get_prior()

    def _equalize_with_prior(
        self, observed_h: np.ndarray, correlation: np.ndarray | None, y: np.ndarray, noise_power: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """With h = μ + g, E|g|² = v and c = E[g(t + lag) g(t)*], the estimate is μ + c (h + e − μ) / (v + σ² / pilots).

        Its error has the power v − |c|² / (v + σ² / pilots), which acts as further noise.
        """
        tx_antennas = self._settings.tx_antennas
        stream_count = observed_h.shape[1]
        mean = self._prior.mean
        variance = self._prior.variance[:, :stream_count, None, None]
        pilot_noise_power = noise_power / self._settings.pilots
        weight = variance / (variance + pilot_noise_power)
        error_power = weight * pilot_noise_power
        if correlation is not None:
            aging = (correlation * (variance + mean**2) - mean**2) / variance.clip(1e-30)
            error_power = error_power + weight * variance * (1 - np.abs(aging) ** 2).clip(0)
            weight = weight * aging
        h = (mean + weight * (observed_h - mean)) * tx_antennas**-0.5
        antenna_noise_power = noise_power + error_power.mean(1) * stream_count / tx_antennas
        if len(antenna_noise_power) > 1:  # The equalizers assume white noise.
            whitening = np.sqrt(antenna_noise_power[0] / antenna_noise_power)
            h = h * whitening[:, None]
            y = y * whitening
        return EQUALIZERS[self._settings.equalizer](
            np.ascontiguousarray(h, np.complex64),
            np.ascontiguousarray(y, np.complex64),
            np.ascontiguousarray(antenna_noise_power[0], np.float32),
        )

    def _interpolate_correction(self, noise_power: float) -> np.ndarray:
        index, fraction = divmod(10 * np.log10(float(noise_power)) / _CALIBRATION_STEP_DB, 1)
        for neighbor in (int(index), int(index) + 1):
            if neighbor not in self._corrections:
                self._corrections[neighbor] = self._calibrate(10 ** (neighbor * _CALIBRATION_STEP_DB / 10))
        return (1 - fraction) * self._corrections[int(index)] + fraction * self._corrections[int(index) + 1]

    def _calibrate(self, noise_power: float) -> np.ndarray:
        """Return each stream's long-term gain, and the factor that corrects its SNR, as [2, streams].

        The prior treats H's entries as independent. Where they are not, the estimation error correlates with the
        estimate, and the resulting bias has no closed form, so it is averaged over simulated pilot noise.
        """
        h, pilot_h, correlation = self._calibration_draws
        rx_antennas, tx_antennas, draw_count = h.shape
        pilot_noise = complex_normal(_CALIBRATION_SEED, PILOT_NOISE, 0, draw_count, (rx_antennas, tx_antennas))
        pilot_noise *= (noise_power / self._settings.pilots) ** 0.5
        # Antithetic pairs cancel the first-order sampling error, which would dominate at low SNR.
        observed_h = np.concatenate([pilot_h + pilot_noise, pilot_h - pilot_noise], -1)
        if correlation is not None:
            correlation = np.tile(correlation, 2)[:, None]
        h = np.tile(h, 2) * tx_antennas**-0.5
        # Slot r of y is the r-th unit vector, so the outputs are the equalizer's matrix W.
        unit_vectors = np.broadcast_to(np.eye(rx_antennas)[:, None], (rx_antennas, 2 * draw_count, rx_antennas))
        outputs, snr = self._equalize_with_prior(
            observed_h[..., None], correlation, unit_vectors, np.full((1, 1), noise_power, np.float32)
        )
        w = outputs.reshape(-1, rx_antennas, tx_antennas).mT.astype(complex)
        snr = snr[:, :tx_antennas].astype(float)
        response = w @ h.transpose(2, 0, 1)
        with np.errstate(divide="ignore", invalid="ignore"):  # A stream with no signal has no correction.
            gain = (snr * response.diagonal(0, 1, 2)).sum(0) / snr.sum(0)
            distortion = (np.abs(response - np.diag(gain)) ** 2).sum(-1)
            error_power = (distortion + noise_power * (np.abs(w) ** 2).sum(-1)) / np.abs(gain) ** 2
            correction = np.stack([gain, 1 / (snr * error_power).mean(0)])
        return np.where(np.isfinite(correction).all(0) & (correction != 0).all(0), correction, 1)

    @cached_property
    def _calibration_draws(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return H at data slots and at their pilots, as [rx, tx, draws], and the correlation between them."""
        h = self._fading.sample_gains()
        draws = np.arange(_CALIBRATION_DRAWS // max(h.shape[:2]))
        rows = draws % h.shape[2]
        slots = draws % h.shape[3]
        lags = slots % (self._settings.block or h.shape[3])
        return h[:, :, rows, slots], h[:, :, rows, slots - lags], self._fading.compute_correlation(lags)


def get_pilot_equalizer(fading: Fading) -> PilotEqualizer:
    """Return an equalizer for `fading`. Those that simulate their statistics are reused between messages."""
    if isinstance(fading, FlatFading | TraceReplay):
        return PilotEqualizer(fading)
    return _create_shared_equalizer(type(fading), json.dumps(fading.settings.dump_effective()))


@lru_cache(maxsize=16)
def _create_shared_equalizer(fading_class: type[Fading], settings_json: str) -> PilotEqualizer:
    return PilotEqualizer(fading_class(ChannelSettings(**json.loads(settings_json))))
