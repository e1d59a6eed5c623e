"""Small convolutional networks on the pixels, before the analysis transform and after the synthesis transform.

A Transformer on blocks must learn each edge at all 64 positions in a block. A convolution learns it once.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.layers.transformer import mixed_precision
from semlink.tasks.image.lapped_transform import BLOCK_SIDE

_STRIDE = 2


class PixelFilter(nn.Module):
    """Adds a residual, initially zero, to [batch, 3, height, width] with samples centered on 0.

    `margin_blocks` is the radius of its receptive field, together with the lapped transform's border filter.
    """

    def __init__(self, depth: int, channel_count: int) -> None:
        super().__init__()
        self.channel_count = channel_count
        self.margin_blocks = math.ceil(_STRIDE * (2 * depth + 2) / BLOCK_SIDE) + 1
        self.input_convolution = nn.Conv2d(3, channel_count, 2 * _STRIDE, _STRIDE, 1)
        position_count = BLOCK_SIDE // _STRIDE
        self.position_embedding = nn.Parameter(torch.zeros(position_count, 1, position_count, channel_count))
        self.residual_blocks = nn.ModuleList(
            nn.Sequential(MatrixConvolution(channel_count), nn.ReLU(inplace=True), MatrixConvolution(channel_count))
            for _ in range(depth)
        )
        self.output_convolution = nn.Conv2d(channel_count, 3 * _STRIDE**2, 3, padding=1)
        for parameter in self.output_convolution.parameters():
            nn.init.zeros_(parameter)

    def forward(self, planes: Tensor, block_context: Tensor) -> Tensor:
        return planes + self.compute_residual(planes, block_context)

    def compute_residual(self, planes: Tensor, block_context: Tensor) -> Tensor:
        """`block_context`, [batch, rows, columns, channel_count], is added to the features of each block's pixels."""
        with mixed_precision(self, planes):
            features = self.input_convolution((8 * planes).contiguous(memory_format=torch.channels_last))
            context = block_context.to(features.dtype)[:, :, None, :, None] + self.position_embedding.to(features.dtype)
            features = features + context.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
            for block in self.residual_blocks:
                features = features + block(features)
            residual = F.pixel_shuffle(self.output_convolution(features), _STRIDE)
        return residual.float() / 20


class MatrixConvolution(nn.Linear):
    """A 3 × 3 convolution whose kernel is stored as a matrix, as Muon requires."""

    def __init__(self, channel_count: int) -> None:
        super().__init__(9 * channel_count, channel_count)

    def forward(self, features: Tensor) -> Tensor:
        kernel = self.weight.view(self.out_features, 3, 3, -1).permute(0, 3, 1, 2)
        return F.conv2d(features, kernel, self.bias, padding=1)
