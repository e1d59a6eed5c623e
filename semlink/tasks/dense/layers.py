"""The grid sizes and the task-specific layers of the dense tasks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.layers.backbones import normalize_pixels
from semlink.layers.transformer import rms_norm

PATCH_GRID_SIDE = 24  # Every image is resized to a square with this many backbone patches per side.
CELL_GRID_SIDE = PATCH_GRID_SIDE // 2  # A cell is 2 × 2 patches.
CELL_COUNT = CELL_GRID_SIDE**2
UPSAMPLING_FACTOR = 4  # From the patch grid to the resolution of detail features and masks.
DETAIL_SIDE = UPSAMPLING_FACTOR * PATCH_GRID_SIDE
DETAIL_CHANNEL_COUNT = 12
PATCH_FEATURE_SIZE = 48  # The size of a patch's backbone features after projection.
HEAD_WIDTH = 64
_DETAIL_WIDTH = 16


class DetailNetwork(nn.Module):
    """Upsamples patch features, guided by the image's edges, to [batch, DETAIL_CHANNEL_COUNT, 96, 96]."""

    def __init__(self) -> None:
        super().__init__()
        self.feature_projection = nn.Linear(PATCH_FEATURE_SIZE, _DETAIL_WIDTH)
        self.convolutions = nn.Sequential(
            nn.Conv2d(_DETAIL_WIDTH + 3, _DETAIL_WIDTH, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(_DETAIL_WIDTH, _DETAIL_WIDTH, 3, padding=2, dilation=2),
            nn.GELU(),
            nn.Conv2d(_DETAIL_WIDTH, DETAIL_CHANNEL_COUNT, 3, padding=1),
        )

    def forward(self, patches: Tensor, pixels: Tensor) -> Tensor:
        projected = self.feature_projection(patches).permute(0, 3, 1, 2)
        upsampled = F.interpolate(projected, scale_factor=UPSAMPLING_FACTOR, mode="bilinear")
        return upsampled[:, :DETAIL_CHANNEL_COUNT] + self.convolutions(
            torch.cat([upsampled, normalize_pixels(pixels)], 1)
        )


class CellSplitter(nn.Module):
    """Maps each cell's token to the features of its four patches. Component files store its attribute names."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 4 * HEAD_WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.linear(tokens).unflatten(-1, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


class ResidualConvolution(nn.Module):
    """A dilated residual block on [batch, rows, columns, HEAD_WIDTH]. Component files store its attribute names."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(HEAD_WIDTH, HEAD_WIDTH, 3, padding=dilation, dilation=dilation)
        self.merge = nn.Linear(HEAD_WIDTH, HEAD_WIDTH)

    def forward(self, patches: Tensor) -> Tensor:
        hidden = self.convolution(rms_norm(patches).permute(0, 3, 1, 2))
        return patches + self.merge(F.gelu(hidden.permute(0, 2, 3, 1)))
