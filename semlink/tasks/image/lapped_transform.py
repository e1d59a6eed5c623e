"""The linear analysis and synthesis transforms of the image codec.

Analysis is a filter across block borders, a Karhunen-Loève transform (KLT) in each block, and a coupling filter across
blocks on the strongest coefficients. The filters decorrelate adjacent blocks, and suppress blocking artifacts.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.layers.statistics import compute_eigenbasis
from semlink.runtime.compile import compilable
from semlink.utils.math import ceil_div

BLOCK_SIDE = 8
BLOCK_SAMPLE_COUNT = 3 * BLOCK_SIDE**2
QUANTIZATION_MSE = 1 / 12 / 255**2  # Of rounding to 8 bits, with samples in a range of 1.
_COUPLED_COUNT = 8
_TAYLOR_TERM_COUNT = 7


def build_dct_matrix(size: int) -> Tensor:
    """Return the orthonormal DCT-II matrix, with one basis vector in each row."""
    indices = torch.arange(size, dtype=torch.float64)
    return F.normalize(torch.cos(math.pi * indices[:, None] * (indices + 0.5) / size), dim=1).float()


def get_block_grid(shape: tuple[int, ...], block_side: int = BLOCK_SIDE) -> tuple[int, ...]:
    """Return the rows and columns of blocks that cover `shape`, (height, width)."""
    return tuple(ceil_div(side, block_side) for side in shape)


class LappedTransform(nn.Module):
    """Maps planes, [batch, 3, height, width], to [batch, rows, columns, 192] coefficients of unit variance, and back.

    Coefficients are sorted by decreasing standard deviation, `std`. `synthesis_filter` is initialized to the inverse of
    `analysis_filter`, and then trained separately.
    """

    basis: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.analysis_filter = nn.Parameter(torch.eye(BLOCK_SIDE))
        self.synthesis_filter = nn.Parameter(torch.eye(BLOCK_SIDE))
        self.coupling = nn.Parameter(torch.zeros(_COUPLED_COUNT, _COUPLED_COUNT, 3, 3))
        self.register_buffer("basis", torch.eye(BLOCK_SAMPLE_COUNT))
        self.register_buffer("std", torch.ones(BLOCK_SAMPLE_COUNT))

    def analyze_planes(self, planes: Tensor) -> Tensor:
        return self._extract_lapped_blocks(planes).contiguous() @ (self.basis / self.std)

    def synthesize_planes(self, coefficients: Tensor, synthesis_filter: Tensor | None = None) -> Tensor:
        samples = coefficients @ (self.basis * self.std).T
        border_filter = self.synthesis_filter if synthesis_filter is None else synthesis_filter
        return filter_borders(blocks_to_planes(samples), border_filter)

    def couple_blocks(self, coefficients: Tensor) -> Tensor:
        """Apply the coupling filter to the strongest `coefficients`, in place, and return them all."""
        coefficients[..., :_COUPLED_COUNT] = self._apply_coupling(coefficients[..., :_COUPLED_COUNT].clone())
        return coefficients

    def uncouple_blocks(self, coefficients: Tensor) -> Tensor:
        """Invert `couple_blocks`, in place."""
        coefficients[..., :_COUPLED_COUNT] = self._invert_coupling(coefficients[..., :_COUPLED_COUNT].clone())
        return coefficients

    @torch.no_grad()
    def fit_basis(self, planes: Tensor) -> None:
        """Set the KLT from sample images."""
        blocks = self._extract_lapped_blocks(planes).flatten(0, 2)
        variances, vectors = compute_eigenbasis(blocks, dtype=torch.float64)
        self.basis.copy_(vectors.flip(1))
        self.std.copy_(variances.flip(0).clamp_min(QUANTIZATION_MSE).sqrt())

    @compilable(single_thread=True)
    def _apply_coupling(self, strongest: Tensor) -> Tensor:
        return _apply_convolution_exponential(strongest, self.coupling)

    @compilable(single_thread=True)
    def _invert_coupling(self, strongest: Tensor) -> Tensor:
        return _apply_convolution_exponential(strongest, -self.coupling)

    def _extract_lapped_blocks(self, planes: Tensor) -> Tensor:
        return planes_to_blocks(filter_borders(planes, self.analysis_filter))


def split_into_blocks(pixels: Tensor, block_side: int = BLOCK_SIDE) -> Tensor:
    """Return [batch, height, width, 3] as [batch, rows, columns, samples], replicating the edges into the last ones."""
    for axis, block_count in enumerate(get_block_grid(pixels.shape[1:3], block_side), 1):
        if pixels.shape[axis] % block_side:
            indices = torch.arange(block_count * block_side, device=pixels.device).clamp_max(pixels.shape[axis] - 1)
            pixels = pixels.index_select(axis, indices)
    return planes_to_blocks(pixels.permute(0, 3, 1, 2), block_side)


def join_blocks(blocks: Tensor, shape: tuple[int, ...], block_side: int = BLOCK_SIDE) -> Tensor:
    """Invert `split_into_blocks` for images of `shape`, (height, width)."""
    return blocks_to_planes(blocks, block_side).permute(0, 2, 3, 1)[:, : shape[0], : shape[1]]


def center_blocks(blocks: Tensor, block_side: int = BLOCK_SIDE) -> Tensor:
    """Return 8-bit `blocks` as planes with samples from −0.5 to 0.5."""
    return blocks_to_planes(blocks.float() / 255 - 0.5, block_side)


def to_samples(planes: Tensor, *, as_integers: bool) -> Tensor:
    """Map samples from −0.5 to 0.5 onto 0 to 255."""
    samples = 255 * (planes + 0.5)
    return samples.round().clamp(0, 255).byte() if as_integers else samples


def planes_to_blocks(planes: Tensor, block_side: int = BLOCK_SIDE) -> Tensor:
    return F.pixel_unshuffle(planes, block_side).permute(0, 2, 3, 1)


def blocks_to_planes(blocks: Tensor, block_side: int = BLOCK_SIDE) -> Tensor:
    return F.pixel_shuffle(blocks.permute(0, 3, 1, 2), block_side)


def _apply_convolution_exponential(values: Tensor, kernel: Tensor) -> Tensor:
    """Apply exp(C) by its Taylor series, where C convolves [batch, rows, columns, channels] with `kernel`."""
    term = values.permute(0, 3, 1, 2)
    total = term
    for order in range(1, _TAYLOR_TERM_COUNT):
        term = F.conv2d(term, kernel / order, padding=1)
        total = total + term
    return total.permute(0, 2, 3, 1)


def filter_borders(planes: Tensor, matrix: Tensor) -> Tensor:
    """Multiply by `matrix` the samples around each inner block border, along the last two axes."""
    block_side = len(matrix)
    half = block_side // 2
    batch_size, _, height, width = planes.shape
    horizontal = planes[..., half:-half].reshape(-1, block_side) @ matrix
    horizontal = horizontal.view(batch_size, 3, height, width - block_side)
    planes = torch.cat([planes[..., :half], horizontal, planes[..., -half:]], 3)
    vertical = matrix.T @ planes[:, :, half:-half].reshape(-1, block_side, width)
    vertical = vertical.view(batch_size, 3, height - block_side, width)
    return torch.cat([planes[:, :, :half], vertical, planes[:, :, -half:]], 2)
