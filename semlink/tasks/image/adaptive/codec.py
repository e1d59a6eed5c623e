"""The adaptive codec, from pixels to symbols and back, in bounded memory."""

import torch
from torch import Tensor, nn

from semlink.layers.shared import Architecture, Core, Encoded
from semlink.layers.tiling import apply_tiled
from semlink.layers.transformer import IMAGE_WINDOW
from semlink.radio.signal import Received
from semlink.tasks.base import SymbolBudget
from semlink.tasks.image.adaptive.block_plans import build_block_plans
from semlink.tasks.image.adaptive.class_bases import ClassBases
from semlink.tasks.image.adaptive.class_code import ClassCode
from semlink.tasks.image.adaptive.decoder import BlockEstimates, MessageDecoder
from semlink.tasks.image.adaptive.encoder import encode_message
from semlink.tasks.image.adaptive.lapped_dct import LappedDct
from semlink.tasks.image.adaptive.layout import build_adaptive_layout
from semlink.tasks.image.adaptive.networks import NETWORK_COEFFICIENT_COUNT, AdaptiveNetworks
from semlink.tasks.image.analog_code import build_conditioning
from semlink.tasks.image.lapped_transform import (
    center_blocks,
    join_blocks,
    planes_to_blocks,
    split_into_blocks,
    to_samples,
)
from semlink.tasks.image.message_spec import PHOTO_BLOCK_SIDE, MessageSpec
from semlink.utils.math import ceil_div


class AdaptiveCodec(nn.Module):
    """Each block selects one of 256 transforms and one of 8 levels. Both choices are sent as side information."""

    def __init__(self, architecture: Architecture, exit_layer: int) -> None:
        super().__init__()
        self.transform = LappedDct()
        self.class_bases = ClassBases()
        self.class_code = ClassCode()
        self.networks = AdaptiveNetworks(architecture, exit_layer)

    def count_symbols(self, spec: MessageSpec) -> SymbolBudget:
        """The classes' codewords count as payload, because their number depends on the content."""
        scale_count, level_count, *payload_counts = build_adaptive_layout(spec).section_sizes
        return SymbolBudget(sum(payload_counts), scale_count + level_count)

    def encode(self, core: Core, pixels: Tensor, spec: MessageSpec) -> tuple[Tensor, Encoded | None]:
        """Return the symbols for 8-bit `pixels`, [batch, height, width, 3], and in training the encoder's features."""
        layout = build_adaptive_layout(spec)
        coefficients = self.compute_coefficients(pixels)
        conditioning = _build_conditioning(spec).to(pixels.device)
        leading = coefficients[..., :NETWORK_COEFFICIENT_COUNT].clone()
        encoded = None
        if self.training:
            adjusted, encoded = self.networks.adjust_with_features(core, leading, conditioning)
        else:
            adjusted = apply_tiled(
                lambda tile: self.networks.adjust_coefficients(core, tile, conditioning),
                [leading],
                IMAGE_WINDOW,
                len(self.networks.encoder_adapter.gates),
            )
        coefficients[..., :NETWORK_COEFFICIENT_COUNT] = adjusted
        plans = build_block_plans(self.class_bases, self.class_code, layout)
        messages = [encode_message(image, self.class_bases, plans, layout) for image in coefficients]
        return torch.stack(messages), encoded

    def compute_coefficients(self, pixels: Tensor) -> Tensor:
        """Return [batch, rows, columns, 768] for 8-bit `pixels`."""
        return apply_tiled(
            lambda blocks: self.transform.analyze_planes(center_blocks(blocks, PHOTO_BLOCK_SIDE)),
            [split_into_blocks(pixels, PHOTO_BLOCK_SIDE)],
            IMAGE_WINDOW,
            1,
        )

    def decode(self, core: Core, received: Received, spec: MessageSpec) -> Tensor:
        """Return [batch, height, width, 3] from 0 to 255: as floats in training, and otherwise as 8-bit integers."""
        layout = build_adaptive_layout(spec)
        plans = build_block_plans(self.class_bases, self.class_code, layout)
        decoders = [MessageDecoder(message, self.class_bases, plans, layout) for message in received.unbind()]
        conditioning = _build_conditioning(spec).to(received.snr.device)
        blocks = apply_tiled(
            lambda indices: self._decode_tile(core, decoders, indices[0], conditioning),
            [torch.arange(spec.block_count).view(spec.grid).expand(len(decoders), -1, -1)],
            IMAGE_WINDOW,
            len(self.networks.decoder_adapter.gates) + 1 + self._get_filter_margin(),
        )
        return join_blocks(blocks, spec.shape, PHOTO_BLOCK_SIDE)

    def _decode_tile(self, core: Core, decoders: list[MessageDecoder], blocks: Tensor, conditioning: Tensor) -> Tensor:
        """Return the samples of `blocks`, [rows, columns] indices, in each message."""
        by_message = [decoder.estimate_blocks(blocks.flatten()) for decoder in decoders]
        estimates = BlockEstimates(
            *(torch.stack(rows).unflatten(1, blocks.shape) for rows in zip(*by_message, strict=True))
        )
        error = estimates.error[..., None]
        embeddings = self.networks.class_embedding[estimates.classes]
        side = torch.cat([error, estimates.water_level[..., None], estimates.statistics, embeddings], -1)
        leading, trailing = estimates.coefficients.tensor_split([NETWORK_COEFFICIENT_COUNT], -1)
        refined = self.networks.refine_coefficients(core, leading, side, conditioning)
        leading, context = refined.tensor_split([NETWORK_COEFFICIENT_COUNT], -1)
        planes = self.transform.synthesize_planes(torch.cat([leading, trailing], -1))
        planes = self.networks.filter_planes(planes, context, error)
        return planes_to_blocks(to_samples(planes, as_integers=not self.training), PHOTO_BLOCK_SIDE)

    def _get_filter_margin(self) -> int:
        """Return the radius in blocks of the post-filter's receptive field, with the transform's border filter."""
        return ceil_div(self.networks.post_filter.margin_blocks, 2)


def _build_conditioning(spec: MessageSpec) -> Tensor:
    return build_conditioning(spec.symbols_per_block / 4, spec.tuned_snr_db, has_rate_map=False)
