"""Measures signal power, noise power and PAPR from a channel's samples."""

import math

import numpy as np

from semlink.radio.measurements import PowerMeasurements
from semlink.utils.jit import compile_cached


class PowerMeter:
    """Accumulates over all chunks of one signal."""

    def __init__(self) -> None:
        self.symbol_count = 0
        self._received_sample_count = 0
        self._input_energy = 0.0
        self._transmitted_energy = 0.0
        self._peak_power = 0.0
        self._faded_energy = 0.0
        self._noise_energy = 0.0

    def record_transmission(self, signal: np.ndarray, transmitted: np.ndarray) -> None:
        """Record the symbols before and after the transmitter's impairments."""
        self.symbol_count += signal.size
        self._input_energy += compute_total_energy(signal)
        self._transmitted_energy += compute_total_energy(transmitted)
        self._peak_power = max(self._peak_power, float(np.abs(transmitted).max()) ** 2)

    def record_reception(self, faded: np.ndarray, received: np.ndarray) -> None:
        """Record the antenna samples Hx and Hx + n."""
        self._received_sample_count += faded.size
        self._faded_energy += compute_total_energy(faded)
        self._noise_energy += compute_total_energy(received - faded)

    def get_measurements(self) -> PowerMeasurements:
        return {
            "input_power": self._input_energy / self.symbol_count,
            "transmit_power": self._transmitted_energy / self.symbol_count,
            "papr_db": _compute_ratio_db(self._peak_power * self.symbol_count, self._transmitted_energy),
            "noise_power": self._noise_energy / self._received_sample_count,
            "snr_db": _compute_ratio_db(self._faded_energy, self._noise_energy),
        }


@compile_cached(nogil=True, fastmath={"reassoc", "contract"})
def compute_total_energy(samples: np.ndarray) -> float:
    """Return Σ|x|² over contiguous complex64 samples, in double precision."""
    parts = samples.reshape(-1).view(np.float32)
    total = 0.0
    for index in range(len(parts)):
        total += np.float64(parts[index]) ** 2
    return total


def _compute_ratio_db(numerator: float, denominator: float) -> float | None:
    return 10 * math.log10(numerator / denominator) if numerator and denominator else None
