"""A finite-blocklength estimate of the block error rate (BLER), for link adaptation. No result is reported from it."""

import math
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F

from semlink.radio.modem import MIN_LDPC_RATE, Qam
from semlink.radio.signal import Received

_SNR_GRID_DB = np.arange(-45.0, 41.0)
_QUADRATURE_ORDER = 40


def estimate_block_success_probability(
    symbol_snr: np.ndarray, bits_per_symbol: int, symbol_counts: np.ndarray, bit_counts: np.ndarray
) -> np.ndarray:
    """Return 1 − BLER as [draws, layouts], for blocks of k = `bit_counts` in n = `symbol_counts`, both [layouts].

    It is the normal approximation Φ((n·I − k) / √(n·V)), where I and V are the mean and the variance of the
    constellation's bitwise information density. They are evaluated at the constant SNR with the same mean I as the
    draw of `symbol_snr`, [draws, symbols], less 5G LDPC's measured gap to this approximation on AWGN.
    """
    from scipy.special import ndtr  # A receiver imports this module and never needs SciPy.

    mean_table, variance_table = _tabulate_information_density(bits_per_symbol)
    increasing_mean = mean_table + 1e-9 * np.arange(len(mean_table))  # Strictly increasing, so it is invertible.
    draw_information = np.interp(10 * np.log10(symbol_snr), _SNR_GRID_DB, increasing_mean).mean(1)
    effective_snr_db = np.interp(draw_information, increasing_mean, _SNR_GRID_DB)
    repetitions = np.maximum(1, MIN_LDPC_RATE * symbol_counts * bits_per_symbol / bit_counts)
    gap_db = 0.45 + 2 / np.sqrt(bit_counts)
    combined_snr_db = effective_snr_db[:, None] + 10 * np.log10(repetitions) - gap_db
    information = symbol_counts / repetitions * np.interp(combined_snr_db, _SNR_GRID_DB, mean_table)
    dispersion = symbol_counts / repetitions * np.interp(combined_snr_db, _SNR_GRID_DB, variance_table)
    return ndtr((information - bit_counts) / np.sqrt(dispersion + 1e-9))


@cache
def _tabulate_information_density(bits_per_symbol: int) -> tuple[np.ndarray, np.ndarray]:
    """Return I and V at each SNR of the grid, by Gauss-Hermite quadrature along one axis."""
    qam = Qam(bits_per_symbol)
    nodes, weights = np.polynomial.hermite.hermgauss(_QUADRATURE_ORDER)
    weights = weights / weights.sum()
    labels = torch.arange(2**qam.bits_per_axis)[:, None] >> torch.arange(qam.bits_per_axis) & 1
    bits = labels.repeat_interleave(qam.axis_count, 1).float()
    snr = torch.from_numpy(10 ** (_SNR_GRID_DB / 10)).float()[:, None, None]
    symbols = qam.map_bits(bits) + torch.from_numpy(nodes).float() * snr.rsqrt()
    received = Received(symbols.flatten(1), snr.expand(symbols.shape).flatten(1))
    llrs = qam.compute_llrs(received).view(*symbols.shape, -1)
    cross_entropy = F.softplus((1 - 2 * bits[:, None]) * llrs.double()) / math.log(2)
    density = (1 - cross_entropy[..., :: qam.axis_count]).sum(-1).numpy()
    mean = (density @ weights).mean(1)
    variance = ((density**2 @ weights).mean(1) - mean**2).clip(0)
    return qam.axis_count * mean, qam.axis_count * variance
