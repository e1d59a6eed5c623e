"""The LMMSE and zero-forcing equalizers for y = Hx + n, with E|x|² = 1 on each stream and white noise.

H is [rx, streams, batch, slots], y is [rx, batch, slots], σ² is [batch, slots], and x is [batch, slots · streams].
The batch and slot axes of H and σ² have length 1 where they are constant. The innermost loops run over slots, so
that Numba vectorizes them: several times as fast as a batch of small LAPACK calls.
"""

import numpy as np

from semlink.utils.jit import compile_cached

_LANE_COUNT = 64
_MIN_DIVISOR = 1e-30
compile_kernel = compile_cached(nogil=True, error_model="numpy", fastmath={"contract", "nsz"})


def equalize_lmmse(h: np.ndarray, y: np.ndarray, noise_power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The LMMSE equalizer: return the unbiased estimates of x, and their SNRs.

    With A = HᴴH + σ²I, x̂ᵢ = (A⁻¹Hᴴy)ᵢ / (1 − σ²A⁻¹ᵢᵢ), at the SNR 1 / (σ²A⁻¹ᵢᵢ) − 1.
    """
    return _equalize_linear(h, y, noise_power, False)


def equalize_zero_forcing(h: np.ndarray, y: np.ndarray, noise_power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The zero-forcing equalizer: with A = HᴴH, return x̂ = A⁻¹Hᴴy, and the SNRs 1 / (σ²A⁻¹ᵢᵢ)."""
    return _equalize_linear(h, y, noise_power, True)


EQUALIZERS = {"lmmse": equalize_lmmse, "zf": equalize_zero_forcing}


@compile_kernel
def _equalize_linear(
    h: np.ndarray, y: np.ndarray, noise_power: np.ndarray, is_zero_forcing: bool
) -> tuple[np.ndarray, np.ndarray]:
    antenna_count, batch_size, slot_count = y.shape
    stream_count = h.shape[1]
    if stream_count == 1:
        return _combine_maximum_ratio(h, y, noise_power)
    symbols = np.empty((batch_size, slot_count * stream_count), np.complex64)
    snr = np.empty((batch_size, slot_count * stream_count), np.float32)
    # Separate real and imaginary parts, in double precision: forming HᴴH squares the condition number.
    augmented = np.zeros((antenna_count, stream_count + 1, 2, _LANE_COUNT))
    system = np.zeros((stream_count, stream_count + 1, 2, _LANE_COUNT))
    lane_noise_power = np.ones(_LANE_COUNT)
    scratch = np.empty((2, _LANE_COUNT))
    noise_stride = noise_power.shape[1] > 1
    for row in range(batch_size):
        for start in range(0, slot_count, _LANE_COUNT):
            lane_count = min(_LANE_COUNT, slot_count - start)
            for t in range(lane_count):
                lane_noise_power[t] = noise_power[row % len(noise_power), np.uint64((start + t) * noise_stride)]
            for r in range(antenna_count):
                for s in range(stream_count):
                    _load_lanes(augmented[r, s], h[r, s, row % h.shape[2]], start, lane_count)
                _load_lanes(augmented[r, stream_count], y[r, row], start, lane_count)
            _build_normal_equations(system, augmented)
            if not is_zero_forcing:
                for s in range(stream_count):
                    for t in range(_LANE_COUNT):
                        system[s, s, 0, t] += lane_noise_power[t]
            _solve_gauss_jordan(system, scratch)
            for s in range(stream_count):
                for t in range(_LANE_COUNT):
                    error_power = system[s, s, 0, t] * lane_noise_power[t]
                    bias = 1.0 if is_zero_forcing else max(1 - error_power, 1e-12)
                    system[s, stream_count, 0, t] *= 1 / bias
                    system[s, stream_count, 1, t] *= 1 / bias
                    scratch[0, t] = bias / error_power
                for t in range(lane_count):
                    index = np.uint64((start + t) * stream_count + s)  # Unsigned skips the negative-index check.
                    symbols[row, index] = complex(system[s, stream_count, 0, t], system[s, stream_count, 1, t])
                    snr[row, index] = scratch[0, t]
    return symbols, snr


@compile_kernel
def _combine_maximum_ratio(h: np.ndarray, y: np.ndarray, noise_power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For one stream, both equalizers reduce to maximum-ratio combining: x̂ = hᴴy / ‖h‖², at the SNR ‖h‖² / σ²."""
    antenna_count, batch_size, slot_count = y.shape
    symbols = np.zeros((batch_size, slot_count), np.complex64)
    snr = np.zeros((batch_size, slot_count), np.float32)
    gain_stride = h.shape[3] > 1
    noise_stride = noise_power.shape[1] > 1
    for row in range(batch_size):
        for r in range(antenna_count):
            gains = h[r, 0, row % h.shape[2]]
            for t in range(slot_count):
                gain = gains[t * gain_stride]
                symbols[row, t] += gain.conjugate() * y[r, row, t]
                snr[row, t] += gain.real**2 + gain.imag**2
        row_noise_power = noise_power[row % len(noise_power)]
        for t in range(slot_count):
            symbols[row, t] *= np.float32(1) / max(snr[row, t], np.float32(_MIN_DIVISOR))
            snr[row, t] /= row_noise_power[t * noise_stride]
    return symbols, snr


@compile_kernel
def _load_lanes(parts: np.ndarray, values: np.ndarray, start: int, lane_count: int) -> None:
    for t in range(lane_count):
        value = values[np.uint64((start + t) * (len(values) > 1))]
        parts[0, t] = value.real
        parts[1, t] = value.imag


@compile_kernel
def _build_normal_equations(system: np.ndarray, augmented: np.ndarray) -> None:
    """Set `system` to [HᴴH | Hᴴy], from `augmented` = [H | y]."""
    system.fill(0)
    for i in range(len(system)):
        for j in range(len(system) + 1):
            for r in range(len(augmented)):
                for t in range(_LANE_COUNT):
                    left_real = augmented[r, i, 0, t]
                    left_imag = augmented[r, i, 1, t]
                    right_real = augmented[r, j, 0, t]
                    right_imag = augmented[r, j, 1, t]
                    system[i, j, 0, t] += left_real * right_real + left_imag * right_imag
                    system[i, j, 1, t] += left_real * right_imag - left_imag * right_real


@compile_kernel
def _solve_gauss_jordan(system: np.ndarray, factor: np.ndarray) -> None:
    """Transform [A | b] into [A⁻¹ | A⁻¹b] in place. A is positive definite, so no pivoting is needed."""
    size = len(system)
    for k in range(size):
        for t in range(_LANE_COUNT):
            factor[0, t] = 1 / max(system[k, k, 0, t], _MIN_DIVISOR)
            system[k, k, 0, t] = 1
            system[k, k, 1, t] = 0
        for j in range(size + 1):
            for t in range(_LANE_COUNT):
                system[k, j, 0, t] *= factor[0, t]
                system[k, j, 1, t] *= factor[0, t]
        for i in range(size):
            if i == k:
                continue
            for t in range(_LANE_COUNT):
                factor[0, t] = system[i, k, 0, t]
                factor[1, t] = system[i, k, 1, t]
                system[i, k, 0, t] = 0
                system[i, k, 1, t] = 0
            for j in range(size + 1):
                for t in range(_LANE_COUNT):
                    factor_real = factor[0, t]
                    factor_imag = factor[1, t]
                    pivot_real = system[k, j, 0, t]
                    pivot_imag = system[k, j, 1, t]
                    system[i, j, 0, t] -= factor_real * pivot_real - factor_imag * pivot_imag
                    system[i, j, 1, t] -= factor_real * pivot_imag + factor_imag * pivot_real
