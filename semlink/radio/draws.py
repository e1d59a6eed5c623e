"""A counter-based generator: samples are addressed by (seed, stream, index), so they are independent of chunking."""

import math

import numpy as np

from semlink.utils.jit import compile_cached

# Independent streams under one seed.
NOISE, FADING, PILOT_NOISE, ARRIVAL_ANGLES = range(4)

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_SQRT_HALF_BITS = np.float32(0.5**0.5).view(np.int32)
# Taylor series in x², highest power first. On their ranges they are exact to single precision. Calls to the C
# library's log, sin and cos would prevent vectorization.
_ATANH_COEFFICIENTS = tuple(np.float32(1 / (2 * k + 1)) for k in range(4, -1, -1))
_SIN_COEFFICIENTS = tuple(np.float32((-1) ** k / math.factorial(2 * k + 1)) for k in range(6, -1, -1))
_COS_COEFFICIENTS = tuple(np.float32((-1) ** k / math.factorial(2 * k)) for k in range(6, -1, -1))


def complex_normal(seed: int, stream: int, start: int, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return CN(0, 1) samples as [*shape, count]: the entries from index `start` of infinite sequences.

    SplitMix64 has random access, and Box-Muller consumes exactly 64 bits per sample. NumPy's and torch's samplers
    consume a varying number, and seeding them takes longer than transmitting a short message.
    """
    return _generate_samples(seed, stream, start, count, math.prod(shape)).reshape(*shape, count)


@compile_cached(inline="always")
def _mix_bits(state: np.uint64) -> np.uint64:
    """SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@compile_cached(inline="always")
def _evaluate_series(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    total = np.float32(0)
    for coefficient in coefficients:
        total = total * x * x + coefficient
    return total


@compile_cached(inline="always")
def _compute_log(value: np.float32) -> np.float32:
    """Return ln(2ᵉ m) = e ln 2 + 2 atanh((m − 1) / (m + 1)), with m between √½ and √2."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(bits - _SQRT_HALF_BITS) >> 23
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    ratio = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    series = _evaluate_series(_ATANH_COEFFICIENTS, ratio)
    return np.float32(exponent) * np.float32(math.log(2)) + (ratio + ratio) * series


@compile_cached(nogil=True, error_model="numpy", fastmath={"contract"})
def _generate_samples(seed: int, stream: int, start: int, count: int, row_count: int) -> np.ndarray:
    samples = np.empty((row_count, count), np.complex64)
    key = _mix_bits(_mix_bits(np.uint64(seed) + _GOLDEN_GAMMA) + np.uint64(stream))
    for row in range(row_count):
        row_key = _mix_bits(key + np.uint64(row + 1) * _GOLDEN_GAMMA)
        for index in range(count):
            bits = _mix_bits(row_key + np.uint64(start + index) * _GOLDEN_GAMMA)
            uniform = (np.float32(bits >> np.uint64(32)) + np.float32(0.5)) * np.float32(2.0**-32)
            radius = np.sqrt(-_compute_log(uniform))
            half_phase = np.float32(np.int32(bits)) * np.float32(math.pi * 2.0**-32)
            cos = _evaluate_series(_COS_COEFFICIENTS, half_phase)
            sin = half_phase * _evaluate_series(_SIN_COEFFICIENTS, half_phase)
            samples[row, index] = complex(radius * (cos * cos - sin * sin), (radius + radius) * sin * cos)
    return samples
