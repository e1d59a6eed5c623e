"""An analog code for independent coefficients of known standard deviation, and its Bayesian estimator.

Coefficients are sent linearly, two to a symbol. A strong one also sets the phase of one or two more symbols, which
makes a Shannon-Kotel'nikov spiral. The code is designed for noise of variance 1 in each real value, and minimizes
distortion + energy + price · symbol count. Standard deviations are in units of the water level, below which a
coefficient is not worth any energy.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.radio.signal import Received, to_symbols, to_values

_FREQUENCIES = (1.45 * 1.15 ** torch.arange(20, dtype=torch.float64)).float()
_COMPANDING = 0.3
_ESTIMATE_CHUNK_SIZE = 2**18  # Grid points of all the posteriors that are computed at once.

# Power laws in the standard deviation, as (factor, exponent), with one phase symbol and with two. The exponents are
# those of numerically optimized spirals. The factors are more cautious, for a channel 6 dB below the design SNR.
_LINEAR_AMPLITUDE_LAWS = ((1.0, 0.4), (1.06, 0.345))
_RADIUS_LAWS = (((0.83, 0.39), (0.0, 0.0)), ((0.9, 0.345), (0.6, 0.37)))
_FREQUENCY_LAWS = (((1.19, 0.24), (1.0, 0.0)), ((1.45, 0.115), (1.41, 0.37)))
_DISTORTION_LAWS = ((1.4, 0.66), (2.6, 0.42))


class CodePlan(NamedTuple):
    """The code of one or more sequences of coefficients, each sorted by decreasing `std`.

    `std` and `amplitudes` are [..., coefficients]. `radii` and `frequency_indices` are [..., spirals, 2], for the first
    coefficients' phase symbols. Unsent values have an amplitude or a radius of 0. `symbol_order` is [..., symbols]:
    indices into the linear symbols followed by the phase symbols, most useful first.
    """

    std: Tensor
    amplitudes: Tensor
    radii: Tensor
    frequency_indices: Tensor
    symbol_order: Tensor

    def select(self, *indices: Tensor) -> Self:
        return type(self)(*(field[indices] for field in self))

    def move_to(self, device: torch.device) -> Self:
        return type(self)(*(field.to(device) for field in self))


class CostModel(NamedTuple):
    """Expected cost and energy of a sequence x, in units of the water level: each is weights · x² + offset."""

    cost_weights: Tensor
    cost_offset: Tensor
    energy_weights: Tensor
    energy_offset: Tensor


def compute_symbol_price(threshold: float) -> float:
    """Return the price of a symbol at which coefficients are worth sending from a standard deviation of `threshold`."""
    return 2 * max(threshold - 1, 0) ** 2


def rank_symbols(std: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Sort the linear and the phase symbols of a float64 spectrum, [..., coefficients], by decreasing usefulness.

    Return the factor on `std` at which each becomes worth its price, and the symbols' indices.
    """
    price = compute_symbol_price(threshold)
    phase_thresholds = std.new_tensor([6 + 1.5 * price**0.9, 14 + 5.3 * price])
    gains = torch.cat([threshold / std[..., ::2], (phase_thresholds / std[..., None]).flatten(-2)], -1)
    # Rounding to float32 makes the order independent of the platform's last bits. Both ends must agree on it.
    return gains.float().sort(stable=True)


def design_code(std: Tensor, symbol_order: Tensor, symbol_counts: Tensor) -> CodePlan:
    """Return the code that sends the first `symbol_counts`, [...], of the symbols that `rank_symbols` has sorted."""
    linear_count = (std.shape[-1] + 1) // 2
    symbol_order = symbol_order[..., : int(symbol_counts.max())].expand(*symbol_counts.shape, -1)
    is_sent = torch.zeros(*symbol_counts.shape, linear_count + 2 * std.shape[-1], dtype=torch.bool)
    is_sent.scatter_(-1, symbol_order, torch.arange(symbol_order.shape[-1]) < symbol_counts[..., None])
    std = F.pad(std, (0, std.shape[-1] % 2), value=1e-6)
    has_linear = is_sent[..., :linear_count].repeat_interleave(2, -1)

    is_phase = symbol_order >= linear_count
    spiral_count = int(((symbol_order - linear_count) * is_phase).max()) // 2 + 1
    phase_counts = is_sent[..., linear_count:].unflatten(-1, (-1, 2))[..., :spiral_count, :].sum(-1)
    spiral_std = std[..., :spiral_count]
    radii = _evaluate_laws(_RADIUS_LAWS, spiral_std[..., None], phase_counts) * (phase_counts > 0)[..., None]
    frequencies = _evaluate_laws(_FREQUENCY_LAWS, spiral_std[..., None], phase_counts)
    frequency_indices = torch.bucketize(frequencies.float(), _FREQUENCIES[:-1] * 1.07)

    amplitudes = (std - 1).clamp_min(0).sqrt() * has_linear
    spiral_amplitudes = _evaluate_laws(_LINEAR_AMPLITUDE_LAWS, spiral_std, phase_counts)
    amplitudes[..., :spiral_count] = spiral_amplitudes.where(phase_counts > 0, amplitudes[..., :spiral_count])

    # Coefficients that no symbol carries are dropped, so that coding time follows the rate.
    kept_count = min(linear_count, max(int((symbol_order * ~is_phase).max()), spiral_count // 2) + 1)
    symbol_order = symbol_order - (linear_count - kept_count) * is_phase
    kept = slice(2 * kept_count)
    return CodePlan(
        std[..., kept].float(), amplitudes[..., kept].float(), radii.float(), frequency_indices, symbol_order
    )


def build_cost_model(plan: CodePlan) -> CostModel:
    """Return the model of distortion + energy for the plan's coefficients. Any later coefficient has a weight of 1."""
    power = plan.amplitudes.square()
    variance = plan.std.square()
    distortion_weights = (1 + power) ** -2
    distortion_offsets = variance * power * distortion_weights

    phase_counts = (plan.radii > 0).sum(-1)
    spirals = (..., slice(phase_counts.shape[-1]))
    half_distortion = _evaluate_laws(_DISTORTION_LAWS, plan.std[spirals], phase_counts) / 2
    distortion_weights[spirals] = distortion_weights[spirals].where(
        phase_counts == 0, half_distortion / variance[spirals]
    )
    distortion_offsets[spirals] = distortion_offsets[spirals].where(phase_counts == 0, half_distortion)

    energy_weights = power / variance
    energy_offset = plan.radii.square().sum((-2, -1))
    cost_offset = distortion_offsets.sum(-1) + energy_offset
    return CostModel(distortion_weights + energy_weights, cost_offset, energy_weights, energy_offset)


def encode_coefficients(coefficients: Tensor, plan: CodePlan) -> Tensor:
    """Return [..., symbols] for [..., coefficients] in units of the water level."""
    normalized = coefficients / plan.std
    companded = torch.asinh(_COMPANDING * normalized[..., : plan.radii.shape[-2], None]) / _COMPANDING
    phases = _FREQUENCIES.to(companded)[plan.frequency_indices] * companded
    phase_symbols = torch.complex(plan.radii * phases.cos(), plan.radii * phases.sin()).flatten(-2)
    return torch.cat([to_symbols(plan.amplitudes * normalized), phase_symbols], -1).gather(-1, plan.symbol_order)


def estimate_coefficients(received: Received, plan: CodePlan, grid_size: int) -> tuple[Tensor, Tensor]:
    """Return each coefficient's posterior mean and variance, in units of the water level.

    A spiral's posterior is evaluated at `grid_size` points, so its error is at least 6 / `grid_size` of its `std`.
    """
    symbols = received.symbols
    precision = 2 * received.snr  # Of each real value.
    section_sizes = [plan.std.shape[-1] // 2, 2 * plan.radii.shape[-2]]
    shape = (*symbols.shape[:-1], sum(section_sizes))
    weighted = symbols.new_zeros(shape).scatter(-1, plan.symbol_order, symbols * precision)
    weighted_linear, weighted_phases = weighted.split(section_sizes, -1)
    linear_precision = precision.new_zeros(shape).scatter(-1, plan.symbol_order, precision)[..., : section_sizes[0]]
    correlation = to_values(weighted_linear) * plan.amplitudes
    snr = linear_precision.repeat_interleave(2, -1) * plan.amplitudes.square()
    variance = 1 / (1 + snr)
    mean = correlation * variance

    spirals = (plan.radii[..., 0] > 0).nonzero(as_tuple=True)
    phase_correlation = (weighted_phases.unflatten(-1, (-1, 2)) * plan.radii)[spirals]
    by_frequency = phase_correlation.new_zeros(len(phase_correlation), len(_FREQUENCIES))
    by_frequency = by_frequency.scatter_add(1, plan.frequency_indices[spirals], phase_correlation)
    linear_statistics = torch.stack([correlation[spirals], snr[spirals]], 1)
    spiral_mean, spiral_variance = _compute_posterior_moments(linear_statistics, to_values(by_frequency), grid_size)
    mean = mean.index_put(spirals, spiral_mean)
    variance = variance.detach().index_put(spirals, spiral_variance.detach())
    return mean * plan.std, variance * plan.std.square()


def _compute_posterior_moments(linear_statistics: Tensor, phase_statistics: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Evaluate each log-likelihood, which is linear in its statistics, on a grid. The prior is Student's t."""
    companded = torch.linspace(-10, 10, size).to(linear_statistics)
    grid = torch.sinh(_COMPANDING * companded) / _COMPANDING
    log_prior = torch.cosh(_COMPANDING * companded).log() - 4.5 * torch.log1p(grid.square() / 7)
    phases = companded[:, None] * _FREQUENCIES.to(grid)
    powers = torch.stack([grid, grid.square(), torch.ones_like(grid)], 1)
    table = torch.cat(
        [powers[:, :2] * grid.new_tensor([1, -0.5]), to_values(torch.complex(phases.cos(), phases.sin()))], 1
    )
    moments = []
    for statistics in torch.cat([linear_statistics, phase_statistics], 1).split(_ESTIMATE_CHUNK_SIZE // size):
        logits = torch.addmm(log_prior, statistics, table.T)
        # The clamp avoids subnormal probabilities, which are slow on a CPU.
        moments.append(logits.sub_(logits.detach().amax(1, keepdim=True)).clamp_min_(-50).exp_() @ powers)
    weighted_sums, totals = torch.cat(moments).split([2, 1], 1)
    mean, mean_square = (weighted_sums / totals).unbind(1)
    return mean, (mean_square - mean.square()).clamp_min(0)


def _evaluate_laws(laws: tuple[object, ...], std: Tensor, phase_counts: Tensor) -> Tensor:
    factor, exponent = std.new_tensor(laws)[(phase_counts - 1).clamp_min(0)].unbind(-1)
    return factor * std**exponent
