"""Scalar arithmetic."""

import math


def ceil_div(dividend: int, divisor: int) -> int:
    """Return the ceiling of dividend / divisor, exactly for integers of any size."""
    return -(-dividend // divisor)


def compute_psnr_db(mse: float, peak: float = 1.0) -> float:
    """Return 10 log10(peak² / mse), which is infinite if `mse` is 0."""
    return -10 * math.log10(mse / peak**2) if mse else math.inf
