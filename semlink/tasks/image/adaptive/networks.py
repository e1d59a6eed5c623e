"""The adaptive codec's networks. Each adds a residual, initially zero, to the closed-form path."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.layers.shared import Architecture, Core, DecoderAdapter, Encoded, EncoderAdapter
from semlink.layers.transformer import IMAGE_WINDOW, create_zero_linear, mixed_precision
from semlink.runtime.compile import compilable
from semlink.tasks.image.adaptive.class_code import CLASS_COUNT
from semlink.tasks.image.adaptive.lapped_dct import DC_COUNT
from semlink.tasks.image.adaptive.layout import LEVELS
from semlink.tasks.image.analog_code import CONDITIONING_SIZE
from semlink.tasks.image.codec import broadcast_to_grid
from semlink.tasks.image.filters import PixelFilter
from semlink.tasks.image.message_spec import PHOTO_BLOCK_SIDE

NETWORK_COEFFICIENT_COUNT = 96  # The shared layers read and change this many of a block's first coefficients.
STATISTIC_COUNT = len(LEVELS) + 6
_CLASS_EMBEDDING_SIZE = 32
_TYPICAL_ERROR = 0.03  # The root mean squared error of a sample for which the post-filter's residual is unscaled.


class AdaptiveNetworks(nn.Module):
    """Grids are [batch, rows, columns, ...], with one token for each block."""

    def __init__(self, architecture: Architecture, exit_layer: int) -> None:
        super().__init__()
        width = architecture.width
        input_size = 2 * NETWORK_COEFFICIENT_COUNT + CONDITIONING_SIZE
        self.encoder_adapter = EncoderAdapter(
            width, architecture.image_layers, input_size, 2 * NETWORK_COEFFICIENT_COUNT, 1.0
        )
        self.class_embedding = nn.Parameter(0.3 * torch.randn(CLASS_COUNT, _CLASS_EMBEDDING_SIZE))
        decoder_input_size = input_size + DC_COUNT + STATISTIC_COUNT + _CLASS_EMBEDDING_SIZE
        self.decoder_adapter = DecoderAdapter(width, exit_layer, decoder_input_size, 0.5)
        self.post_filter = PixelFilter(*architecture.pixel_filters[1])
        self.head = create_zero_linear(width, 2 * NETWORK_COEFFICIENT_COUNT + 4 * self.post_filter.channel_count)

    @compilable()
    def adjust_coefficients(self, core: Core, coefficients: Tensor, conditioning: Tensor) -> Tensor:
        """Return the first coefficients as the transmitter should send them."""
        return self.adjust_with_features(core, coefficients, conditioning)[0]

    def adjust_with_features(self, core: Core, coefficients: Tensor, conditioning: Tensor) -> tuple[Tensor, Encoded]:
        scale = coefficients[..., DC_COUNT:].square().mean(-1, keepdim=True).add(1e-8).sqrt()
        inputs = _describe_coefficients(coefficients, 0.1, conditioning)
        with mixed_precision(self, inputs):
            features = core.image(inputs, self.encoder_adapter, IMAGE_WINDOW)
        features = Encoded(features.values.float(), features.shared.float(), features.private.float())
        return _apply_correction(coefficients, features.values / 4, scale), features

    @compilable()
    def refine_coefficients(self, core: Core, coefficients: Tensor, side: Tensor, conditioning: Tensor) -> Tensor:
        """Return the corrected first coefficients, followed by the post-filter's context.

        `side` has each block's expected error, the water level, its statistics and its class embedding.
        """
        error, water_level, features = side.split([1, 1, STATISTIC_COUNT + _CLASS_EMBEDDING_SIZE], -1)
        dc = coefficients[..., :DC_COUNT].permute(0, 3, 1, 2)
        dc_detail = (dc - F.avg_pool2d(dc, 3, 1, 1, count_include_pad=False)).permute(0, 2, 3, 1)
        description = _describe_coefficients(coefficients, 5 * water_level, conditioning)
        inputs = torch.cat([description, _compand_values(dc_detail / (5 * water_level)), features], -1)
        with mixed_precision(self, inputs):
            outputs = self.head(core.decoder(inputs, self.decoder_adapter, IMAGE_WINDOW)).float()
        correction, context = outputs.split([2 * NETWORK_COEFFICIENT_COUNT, 4 * self.post_filter.channel_count], -1)
        return torch.cat([_apply_correction(coefficients, correction / 2, error), context], -1)

    def filter_planes(self, planes: Tensor, context: Tensor, error: Tensor) -> Tensor:
        """Apply the post-filter. Its residual is proportional to the expected `error`, so exact blocks stay exact."""
        sub_block_context = F.pixel_shuffle(context.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        residual = self._compute_residual(planes.permute(0, 2, 3, 1), sub_block_context)
        scale = 2 * torch.tanh(error.permute(0, 3, 1, 2) / (2 * _TYPICAL_ERROR))
        return planes + residual * F.interpolate(scale, scale_factor=PHOTO_BLOCK_SIDE, mode="bilinear")

    @compilable()
    def _compute_residual(self, pixels: Tensor, context: Tensor) -> Tensor:
        return self.post_filter.compute_residual(pixels.permute(0, 3, 1, 2), context)


def _describe_coefficients(coefficients: Tensor, unit: Tensor | float, conditioning: Tensor) -> Tensor:
    dc, ac = coefficients.split([DC_COUNT, NETWORK_COEFFICIENT_COUNT - DC_COUNT], -1)
    values = torch.cat([dc / 6, _compand_values(ac / unit)], -1)
    return torch.cat([values, values.abs(), broadcast_to_grid(conditioning, values)], -1)


def _apply_correction(coefficients: Tensor, correction: Tensor, scale: Tensor) -> Tensor:
    """Add an offset in units of `scale`, and a gain that saturates for coefficients far above `scale`."""
    gain, offset = correction.split(NETWORK_COEFFICIENT_COUNT, -1)
    return coefficients + scale * (offset + gain * 3 * torch.tanh(coefficients / (3 * scale)))


def _compand_values(values: Tensor) -> Tensor:
    return values * (1 + values.square()) ** -0.35
