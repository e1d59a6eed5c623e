"""The analog code from one block's coefficients to 64 nested symbols, and its Bayesian estimator.

Most coefficients are sent linearly, two to a symbol. The strongest would take most of the power that way, so each also
sets the phase of a later symbol. The pair forms a Shannon-Kotel'nikov spiral: the linear value selects the turn, and
the phase locates the coefficient on it far more precisely than the same power could linearly.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLOCK_SYMBOL_COUNT = 64
# Low rates need all their symbols for linear values, so the first phase symbol has index 13.
_PHASE_SYMBOL_INDICES = (13, 16, 19, 22, 25, 28, 34, 38, 42, 46, 50, 54)
_LINEAR_SYMBOL_INDICES = sorted(set(range(BLOCK_SYMBOL_COUNT)) - set(_PHASE_SYMBOL_INDICES))
SPIRAL_COUNT = len(_PHASE_SYMBOL_INDICES)
CODED_COUNT = 2 * len(_LINEAR_SYMBOL_INDICES)
# Entry n is the number of coefficients that the first n symbols carry.
CODED_COUNT_BY_PREFIX = 2 * torch.searchsorted(
    torch.tensor(_LINEAR_SYMBOL_INDICES), torch.arange(BLOCK_SYMBOL_COUNT + 1)
)
_SYMBOL_INDEX_BY_VALUE = torch.tensor([*_LINEAR_SYMBOL_INDICES, *_PHASE_SYMBOL_INDICES]).repeat_interleave(2)
_RECEIVE_ORDER = 2 * _SYMBOL_INDEX_BY_VALUE + torch.arange(2 * BLOCK_SYMBOL_COUNT) % 2
_TRANSMIT_ORDER = _RECEIVE_ORDER.argsort()
_POSTERIOR_GRID = 0.9 * torch.linspace(-3, 3, 112).sinh()
# Interpolation knots: of the rate, from 4 symbols a block in doublings, and of the SNR, from −6 dB in steps of 6 dB.
_KNOT_COUNT = 5
CONDITIONING_SIZE = _KNOT_COUNT * (3 + _KNOT_COUNT)
_TUNING_GAIN = 16  # Raises the effective learning rate of the conditioning weights.


def build_conditioning(symbols_per_block: float, snr_db: float, *, has_rate_map: bool) -> Tensor:
    """Return the [CONDITIONING_SIZE] vector that adapts the codec to a message's rate and expected SNR."""
    rate_weights = _compute_knot_weights(math.log2(symbols_per_block / 4))
    snr_weights = _compute_knot_weights(snr_db / 6 + 1)
    joint_weights = np.outer(rate_weights, snr_weights).ravel()
    return torch.from_numpy(np.concatenate([rate_weights, rate_weights * has_rate_map, snr_weights, joint_weights]))


def _compute_knot_weights(position: float) -> np.ndarray:
    """Return each knot's weight in a linear interpolation at `position`, which is clamped to the knots."""
    position = min(max(position, 0), _KNOT_COUNT - 1)
    return (1 - np.abs(np.arange(_KNOT_COUNT) - position)).clip(0).astype(np.float32)


class BlockEvidence(NamedTuple):
    """Sufficient statistics of each block's received symbols.

    `values` and `snr` are [..., CODED_COUNT], and `phases` is the phase symbols' LMMSE estimates. `log_posterior` is
    ln p(y, coefficient) on a grid, as [SPIRAL_COUNT, blocks, grid points].
    """

    values: Tensor
    snr: Tensor
    phases: Tensor
    log_posterior: Tensor


class AnalogCode(nn.Module):
    """Maps coefficients of unit variance to real values, two for each symbol."""

    def __init__(self) -> None:
        super().__init__()
        self.log_amplitude = nn.Parameter(torch.zeros(2 * BLOCK_SYMBOL_COUNT))
        self.conditioning_weights = nn.Parameter(
            torch.zeros(CONDITIONING_SIZE, 2 * BLOCK_SYMBOL_COUNT + 4 * SPIRAL_COUNT)
        )
        self.log_frequency = nn.Parameter(torch.full((SPIRAL_COUNT,), 2.5).log())
        self.log_companding = nn.Parameter(torch.full((SPIRAL_COUNT,), -0.7))
        self.radius_exponent = nn.Parameter(torch.zeros(SPIRAL_COUNT))
        self.center = nn.Parameter(torch.zeros(SPIRAL_COUNT))
        laplace_log_prior = torch.gradient(_POSTERIOR_GRID)[0].log() - 1.4 * _POSTERIOR_GRID.abs()
        self.log_prior = nn.Parameter(laplace_log_prior.repeat(SPIRAL_COUNT, 1))

    def initialize_power_allocation(self, std: Tensor) -> None:
        """Set the optimal linear allocation: power proportional to each coefficient's standard deviation `std`."""
        phase_power = std[:SPIRAL_COUNT].repeat_interleave(2) / 4
        power = torch.cat([std[:CODED_COUNT], phase_power]) / (2 * std[:BLOCK_SYMBOL_COUNT].mean())
        self.log_amplitude.copy_(power.log() / 2)

    def encode(self, coefficients: Tensor, conditioning: Tensor) -> Tensor:
        """Return [..., 128] values for [..., CODED_COUNT] coefficients."""
        spiral = self._map_to_spiral(coefficients[..., :SPIRAL_COUNT], conditioning)
        values = torch.cat([coefficients, spiral.flatten(-2)], -1) * self._compute_amplitude(conditioning)
        return values.index_select(-1, _TRANSMIT_ORDER.to(values.device))

    def compute_evidence(self, values: Tensor, precision: Tensor, conditioning: Tensor) -> BlockEvidence:
        """Return the statistics of received `values`. `precision` is each symbol's inverse noise power, 0 if unsent."""
        amplitude = self._compute_amplitude(conditioning)
        values = values.index_select(-1, _RECEIVE_ORDER.to(values.device)) / amplitude
        snr = 2 * amplitude.square() * precision.index_select(-1, _SYMBOL_INDEX_BY_VALUE.to(values.device))

        # The Gaussian log-likelihood is linear in the spiral's points and their squares, so it is one matrix product.
        grid = _POSTERIOR_GRID.to(values)[:, None].expand(-1, SPIRAL_COUNT)
        points = torch.cat([grid[..., None], self._map_to_spiral(grid, conditioning)], -1)
        weighted = _select_spiral_values(values * snr)
        statistics = torch.cat([weighted, _select_spiral_values(snr) / -2, torch.ones_like(weighted[..., :1])], -1)
        table = torch.cat([points, points.square(), self.log_prior.T[..., None]], -1)
        log_posterior = statistics.transpose(0, 1) @ table.permute(1, 2, 0)

        phase_snr = snr[..., CODED_COUNT:]
        phases = values[..., CODED_COUNT:] * phase_snr / (1 + phase_snr)
        return BlockEvidence(values[..., :CODED_COUNT], snr[..., :CODED_COUNT], phases, log_posterior)

    def estimate_coefficients(
        self, evidence: BlockEvidence, log_variance: Tensor | None = None, prior_mean: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the posterior means, [..., CODED_COUNT], and the spiral coefficients' variances, [..., SPIRAL_COUNT].

        `log_variance` scales each coefficient's prior, and `prior_mean` shifts each spiral coefficient's.
        """
        grid = _POSTERIOR_GRID.to(evidence.values)
        powers = torch.stack([grid, grid.square()])
        snr = evidence.snr
        logits = evidence.log_posterior
        if log_variance is not None and prior_mean is not None:
            snr = snr * log_variance.exp()
            prior_precision = F.softplus(-2 * log_variance[..., :SPIRAL_COUNT] - 2) ** 2
            natural_parameters = torch.stack([prior_mean * (1 + prior_precision), -prior_precision / 2], -1)
            logits = logits + natural_parameters.reshape(-1, SPIRAL_COUNT, 2).transpose(0, 1) @ powers
        moments = logits.softmax(-1) @ powers.T.expand(SPIRAL_COUNT, -1, -1)
        mean, mean_square = (moment.T.reshape_as(snr[..., :SPIRAL_COUNT]) for moment in moments.unbind(-1))
        linear_estimate = (evidence.values * snr / (1 + snr))[..., SPIRAL_COUNT:]
        return torch.cat([mean, linear_estimate], -1), (mean_square - mean * mean).clamp_min(0)

    def _map_to_spiral(self, values: Tensor, conditioning: Tensor) -> Tensor:
        """Return [..., SPIRAL_COUNT, 2]. The phase is companded, and the radius may grow, for rare large values.

        A higher frequency is more precise, but noise then selects the wrong turn more often, so it is conditioned.
        """
        offsets = _TUNING_GAIN * conditioning @ self.conditioning_weights[:, 2 * BLOCK_SYMBOL_COUNT :]
        frequency_offset, companding_offset, exponent_offset, center_offset = offsets.split(SPIRAL_COUNT)
        companding = (self.log_companding + companding_offset).exp()
        phase = (self.log_frequency + frequency_offset).exp() * torch.asinh(values * companding) / companding
        radius = (1 + values.square()) ** ((self.radius_exponent + exponent_offset) / 2)
        return radius[..., None] * torch.stack([phase.sin(), phase.cos() - self.center - center_offset], -1)

    def _compute_amplitude(self, conditioning: Tensor) -> Tensor:
        """Return each value's amplitude: the power allocation for this rate and SNR."""
        offsets = _TUNING_GAIN * conditioning @ self.conditioning_weights[:, : 2 * BLOCK_SYMBOL_COUNT]
        return (self.log_amplitude + offsets).exp()


def _select_spiral_values(values: Tensor) -> Tensor:
    """Return [blocks, SPIRAL_COUNT, 3]: each spiral's linear value, then its phase symbol's two values."""
    linear_values = values[..., :SPIRAL_COUNT].reshape(-1, SPIRAL_COUNT, 1)
    return torch.cat([linear_values, values[..., CODED_COUNT:].reshape(-1, SPIRAL_COUNT, 2)], -1)
