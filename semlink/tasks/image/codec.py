"""The image codec's networks: from an image's blocks to each block's 64 nested symbols, and back."""

import torch
from torch import Tensor, nn

from semlink.layers.shared import Architecture, Core, DecoderAdapter, Encoded, EncoderAdapter
from semlink.layers.tiling import apply_tiled
from semlink.layers.transformer import IMAGE_WINDOW, create_zero_linear, mixed_precision
from semlink.runtime.compile import compilable
from semlink.tasks.image.analog_code import (
    BLOCK_SYMBOL_COUNT,
    CODED_COUNT,
    CODED_COUNT_BY_PREFIX,
    CONDITIONING_SIZE,
    SPIRAL_COUNT,
    AnalogCode,
)
from semlink.tasks.image.filters import PixelFilter
from semlink.tasks.image.lapped_transform import (
    BLOCK_SAMPLE_COUNT,
    LappedTransform,
    center_blocks,
    planes_to_blocks,
    split_into_blocks,
    to_samples,
)

_DIRECT_VALUE_COUNT = 64  # The encoder also adds an offset to this many of a block's first values.


class BlockCodec(nn.Module):
    """Grids are [batch, rows, columns, ...]. A symbol is two real values. See `build_conditioning`."""

    def __init__(self, architecture: Architecture, exit_layer: int) -> None:
        super().__init__()
        width = architecture.width
        pre_filter_size, post_filter_size = architecture.pixel_filters
        self.pre_filter = PixelFilter(*pre_filter_size)
        self.post_filter = PixelFilter(*post_filter_size)
        self.transform = LappedTransform()
        self.analog_code = AnalogCode()
        self.filter_conditioning = create_zero_linear(CONDITIONING_SIZE, self.pre_filter.channel_count)
        encoder_input_size = BLOCK_SAMPLE_COUNT + CODED_COUNT + CONDITIONING_SIZE
        encoder_output_size = 2 * CODED_COUNT + _DIRECT_VALUE_COUNT
        self.encoder_adapter = EncoderAdapter(
            width, architecture.image_layers, encoder_input_size, encoder_output_size, 1.0
        )
        decoder_input_size = 2 * CODED_COUNT + CODED_COUNT // 2 + 3 * SPIRAL_COUNT + CONDITIONING_SIZE
        self.decoder_adapter = DecoderAdapter(width, exit_layer, decoder_input_size, 1.0)
        self._head_sizes = [CODED_COUNT, SPIRAL_COUNT, CODED_COUNT, BLOCK_SAMPLE_COUNT, self.post_filter.channel_count]
        self.head = create_zero_linear(width, sum(self._head_sizes))

    def compute_coefficients(self, pixels: Tensor, conditioning: Tensor, prediction: Tensor | None = None) -> Tensor:
        """Return [batch, rows, columns, 192] for 8-bit `pixels`, less any `prediction` of the first coefficients."""
        coefficients = apply_tiled(
            lambda blocks: self._analyze_blocks(blocks, conditioning),
            [split_into_blocks(pixels)],
            IMAGE_WINDOW,
            self.pre_filter.margin_blocks,
        )
        if prediction is not None:
            coefficients[..., : prediction.shape[-1]] -= prediction
        return self.transform.couple_blocks(coefficients)

    def compute_distortions(self, coefficients: Tensor) -> Tensor:
        """Return [..., 65]: the squared error of a block's unsent coefficients, after 0 to 64 symbols."""
        is_unsent = torch.arange(CODED_COUNT)[:, None] >= CODED_COUNT_BY_PREFIX
        weights = self.transform.std[:CODED_COUNT, None].square() * is_unsent.to(coefficients)
        return coefficients[..., :CODED_COUNT].square() @ weights

    def encode(self, core: Core, coefficients: Tensor, conditioning: Tensor) -> tuple[Tensor, Encoded | None]:
        """Return each block's 128 values and, in training, the shared encoder's features."""
        if self.training:
            return self._encode_with_features(core, coefficients, conditioning)
        values = apply_tiled(
            lambda tile: self._encode_blocks(core, tile, conditioning),
            [coefficients],
            IMAGE_WINDOW,
            len(self.encoder_adapter.gates),
        )
        return values, None

    def decode(
        self, core: Core, values: Tensor, precision: Tensor, conditioning: Tensor, prediction: Tensor | None = None
    ) -> Tensor:
        """Return the blocks' samples from 0 to 255: as floats in training, and otherwise as 8-bit integers."""
        estimate = apply_tiled(
            lambda tile_values, tile_precision: self._estimate_coefficients(
                core, tile_values, tile_precision, conditioning
            ),
            [values, precision],
            IMAGE_WINDOW,
            len(self.decoder_adapter.gates),
        )
        estimate = self.transform.uncouple_blocks(estimate)
        if prediction is not None:
            estimate[..., : prediction.shape[-1]] += prediction
        return apply_tiled(self._synthesize_pixels, [estimate], IMAGE_WINDOW, self.post_filter.margin_blocks)

    @compilable()
    def _analyze_blocks(self, blocks: Tensor, conditioning: Tensor) -> Tensor:
        context = self.filter_conditioning(conditioning) + torch.zeros_like(blocks[..., :1], dtype=torch.float32)
        return self.transform.analyze_planes(self.pre_filter(center_blocks(blocks), context))

    @compilable()
    def _encode_blocks(self, core: Core, coefficients: Tensor, conditioning: Tensor) -> Tensor:
        return self._encode_with_features(core, coefficients, conditioning)[0]

    @compilable()
    def _estimate_coefficients(self, core: Core, values: Tensor, precision: Tensor, conditioning: Tensor) -> Tensor:
        """Estimate each block alone, let the decoder supply a prior from its neighborhood, and estimate again.

        Return the coefficients, followed by the post-filter's context.
        """
        evidence = self.analog_code.compute_evidence(values, precision, conditioning)
        first_estimate, first_variance = self.analog_code.estimate_coefficients(evidence)
        inputs = [
            first_estimate,
            _compute_log_energy(first_estimate),
            (1 + evidence.snr[..., ::2]).log() / 3,
            (first_variance + 1e-3).log() / 3 + 1,
            evidence.phases,
            broadcast_to_grid(conditioning, first_estimate),
        ]
        with mixed_precision(self, first_estimate):
            outputs = self.head(core.decoder(torch.cat(inputs, -1), self.decoder_adapter, IMAGE_WINDOW))
        log_std, prior_mean, log_gain, residual, context = outputs.float().split(self._head_sizes, -1)
        estimate, _ = self.analog_code.estimate_coefficients(evidence, 2 * _soft_clip(log_std), prior_mean)
        residual_scale = self._compute_residual_scale()
        residual = residual * residual_scale
        coded_residual, uncoded = residual.split([CODED_COUNT, BLOCK_SAMPLE_COUNT - CODED_COUNT], -1)
        coded = estimate * _soft_clip(log_gain * residual_scale[:CODED_COUNT]).exp() + coded_residual
        return torch.cat([coded, uncoded, context], -1)

    @compilable()
    def _synthesize_pixels(self, estimate: Tensor) -> Tensor:
        coefficients, context = estimate.split([BLOCK_SAMPLE_COUNT, self.post_filter.channel_count], -1)
        planes = self.post_filter(self.transform.synthesize_planes(coefficients), context)
        return planes_to_blocks(to_samples(planes, as_integers=not self.training))

    def _encode_with_features(self, core: Core, coefficients: Tensor, conditioning: Tensor) -> tuple[Tensor, Encoded]:
        coded = coefficients[..., :CODED_COUNT]
        residual_scale = self._compute_residual_scale()[:CODED_COUNT]
        inputs = torch.cat([coefficients, _compute_log_energy(coded), broadcast_to_grid(conditioning, coded)], -1)
        with mixed_precision(self, inputs):
            features = core.image(inputs, self.encoder_adapter, IMAGE_WINDOW)
        features = Encoded(features.values.float(), features.shared.float(), features.private.float())
        log_gain, residual, offset = features.values.split([CODED_COUNT, CODED_COUNT, _DIRECT_VALUE_COUNT], -1)
        coded = coded * _soft_clip(log_gain * residual_scale).exp() + residual * residual_scale
        values = self.analog_code.encode(coded, conditioning)
        leading, trailing = values.split([_DIRECT_VALUE_COUNT, 2 * BLOCK_SYMBOL_COUNT - _DIRECT_VALUE_COUNT], -1)
        return torch.cat([leading + offset / 5, trailing], -1), features

    def _compute_residual_scale(self) -> Tensor:
        """Return the scale of the networks' change to each coefficient. The strongest need the most precision."""
        std = self.transform.std
        return (std[BLOCK_SYMBOL_COUNT] / std).sqrt()


def broadcast_to_grid(vector: Tensor, grid: Tensor) -> Tensor:
    return vector + torch.zeros_like(grid[..., :1])


def _compute_log_energy(values: Tensor) -> Tensor:
    return torch.log(values * values + 0.05) / 2 + 0.6


def _soft_clip(values: Tensor) -> Tensor:
    return 3 * torch.tanh(values / 3)
