"""The adaptive codec's fixed transform: opponent colors, a filter across block borders, and a DCT in each block."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.tasks.image.lapped_transform import blocks_to_planes, build_dct_matrix, filter_borders, planes_to_blocks
from semlink.tasks.image.message_spec import PHOTO_BLOCK_SIDE

COEFFICIENT_COUNT = 3 * PHOTO_BLOCK_SIDE**2
DC_COUNT = 3
AC_COUNT = COEFFICIENT_COUNT - DC_COUNT
_HALF_SIDE = PHOTO_BLOCK_SIDE // 2

_CHANNELS, _ROWS, _COLUMNS = torch.unravel_index(
    torch.arange(COEFFICIENT_COUNT), (3, PHOTO_BLOCK_SIDE, PHOTO_BLOCK_SIDE)
)
# A chroma coefficient is about as strong as a luma coefficient of several times its frequency.
_WEIGHTED_FREQUENCIES = (_ROWS**2 + _COLUMNS**2) * torch.tensor([1, 8, 20])[_CHANNELS]
_ORDER = _WEIGHTED_FREQUENCIES.argsort(stable=True)
_INVERSE_ORDER = _ORDER.argsort()
# Transposing a block maps this many of the first AC coefficients onto each other.
ROTATED_COUNT = int((_WEIGHTED_FREQUENCIES <= 160).sum()) - DC_COUNT


def build_symmetries() -> tuple[Tensor, Tensor]:
    """Return the square's eight symmetries as signed permutations, each [8, AC_COUNT]: x ↦ x[indices] · signs."""
    transposed = _CHANNELS * PHOTO_BLOCK_SIDE**2 + _COLUMNS * PHOTO_BLOCK_SIDE + _ROWS
    indices = torch.stack([torch.arange(COEFFICIENT_COUNT), _INVERSE_ORDER[transposed[_ORDER]]])
    signs = 1 - 2 * (torch.stack([0 * _ROWS, _ROWS, _COLUMNS, _ROWS + _COLUMNS])[:, _ORDER] % 2)
    return indices[:, DC_COUNT:].repeat_interleave(4, 0) - DC_COUNT, signs[:, DC_COUNT:].repeat(2, 1).float()


class LappedDct(nn.Module):
    """Maps planes, [batch, 3, height, width], to [batch, rows, columns, 768] coefficients, and back exactly.

    The three DC coefficients come first, and then the others by increasing frequency. Every synthesis vector has norm
    1. The border filter changes only the differences of mirrored samples, so it commutes with the square's symmetries.
    """

    difference_filter: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("difference_filter", torch.eye(_HALF_SIDE))

    def analyze_planes(self, planes: Tensor) -> Tensor:
        border_filter, dct, norms = self._build_matrices()
        colors = torch.einsum("oc,bchw->bohw", build_dct_matrix(3).to(planes), planes)
        blocks = planes_to_blocks(filter_borders(colors, border_filter), PHOTO_BLOCK_SIDE)
        return _transform_blocks(blocks, dct * norms).index_select(-1, _ORDER.to(planes.device))

    def synthesize_planes(self, coefficients: Tensor) -> Tensor:
        border_filter, dct, norms = self._build_matrices()
        unordered = coefficients.index_select(-1, _INVERSE_ORDER.to(coefficients.device))
        colors = blocks_to_planes(_transform_blocks(unordered, (dct / norms).T), PHOTO_BLOCK_SIDE)
        colors = filter_borders(colors, border_filter.inverse())
        return torch.einsum("oc,bohw->bchw", build_dct_matrix(3).to(colors), colors)

    def _build_matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the border filter, the DCT, and the [16, 1] norms of the unscaled synthesis vectors."""
        identity = torch.eye(_HALF_SIDE).to(self.difference_filter)
        exchange = identity.flip(0)
        butterfly = torch.cat([torch.cat([identity, exchange], 1), torch.cat([exchange, -identity], 1)]) / math.sqrt(2)
        border_filter = butterfly @ torch.block_diag(identity, self.difference_filter) @ butterfly
        dct = build_dct_matrix(PHOTO_BLOCK_SIDE).to(identity)
        vectors = (
            F.pad(dct, (_HALF_SIDE, _HALF_SIDE)).view(PHOTO_BLOCK_SIDE, 2, PHOTO_BLOCK_SIDE) @ border_filter.inverse()
        )
        return border_filter, dct, vectors.flatten(1).norm(dim=1, keepdim=True)


def _transform_blocks(blocks: Tensor, matrix: Tensor) -> Tensor:
    """Multiply each color channel of [..., 768] `blocks` by `matrix`, along both axes."""
    return (blocks.reshape(-1, PHOTO_BLOCK_SIDE**2) @ torch.kron(*[matrix.T.contiguous()] * 2)).view(blocks.shape)
