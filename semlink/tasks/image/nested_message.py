"""A message of the nested code: the payload's scale, the rate map, and the blocks' symbols in the map's order."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from semlink.layers.shared import Core, Encoded
from semlink.radio.signal import Received, compute_energy, to_symbols, to_values
from semlink.tasks.base import Shape, SymbolBudget
from semlink.tasks.image.analog_code import BLOCK_SYMBOL_COUNT, build_conditioning
from semlink.tasks.image.codec import BlockCodec
from semlink.tasks.image.lapped_transform import BLOCK_SAMPLE_COUNT, get_block_grid, join_blocks
from semlink.tasks.image.rate_map import RateMap
from semlink.tasks.image.scale_code import count_scale_symbols, decode_scale, encode_scale


class NestedLayout(NamedTuple):
    """The sections of the message for an image of `shape`, (height, width), and the networks' conditioning."""

    shape: Shape
    scale_symbol_count: int
    rate_map: RateMap
    rate: float
    tuned_snr_db: float

    def count_symbols(self) -> SymbolBudget:
        return SymbolBudget(self.rate_map.payload_count, self.scale_symbol_count + self.rate_map.side_count)

    def build_conditioning(self, device: torch.device) -> Tensor:
        has_rate_map = self.rate_map.cell_count > 0
        return build_conditioning(self.rate * BLOCK_SAMPLE_COUNT, self.tuned_snr_db, has_rate_map=has_rate_map).to(
            device
        )


@lru_cache(256)
def build_nested_layout(
    shape: Shape, symbol_count: int, rate: float, tuned_snr_db: float, min_scale_symbol_count: int = 0
) -> NestedLayout:
    """Return a layout of at most `symbol_count` symbols. It has fewer only if every block sends its whole code."""
    scale_symbol_count = max(count_scale_symbols(symbol_count), min_scale_symbol_count)
    rate_map = RateMap(get_block_grid(shape), symbol_count - scale_symbol_count)
    return NestedLayout(shape, scale_symbol_count, rate_map, rate, tuned_snr_db)


def encode_nested(
    codec: BlockCodec, core: Core, pixels: Tensor, layout: NestedLayout, prediction: Tensor | None = None
) -> tuple[Tensor, Encoded | None]:
    """Return symbols of mean power 1 for the coefficients of `pixels`, less any `prediction` that the receiver has."""
    rate_map = layout.rate_map
    conditioning = layout.build_conditioning(pixels.device)
    coefficients = codec.compute_coefficients(pixels, conditioning, prediction)
    values, encoded = codec.encode(core, coefficients, conditioning)
    choices = rate_map.choose_levels(
        lambda: codec.compute_distortions(coefficients.detach()).flatten(1, 2), len(pixels)
    )
    payload = to_symbols(values).flatten(1).gather(1, rate_map.compute_symbol_indices(choices).to(pixels.device))
    scale = (compute_energy(payload).mean(1, keepdim=True).clamp_min(1e-20) / rate_map.payload_power).sqrt()
    scale_symbols = encode_scale(scale, layout.scale_symbol_count)
    rate_map_symbols = rate_map.encode_levels(choices).to(pixels.device)
    return torch.cat([scale_symbols, rate_map_symbols, payload / scale], 1), encoded


def decode_nested(
    codec: BlockCodec, core: Core, received: Received, layout: NestedLayout, prediction: Tensor | None = None
) -> Tensor:
    """Return the images, [batch, height, width, 3]."""
    rate_map = layout.rate_map
    scale_section, levels, payload = received.split(
        [layout.scale_symbol_count, rate_map.side_count, rate_map.payload_count]
    )
    scale = decode_scale(scale_section)
    symbol_indices, is_reliable = rate_map.decode_layout(levels)
    symbol_indices = symbol_indices.to(scale.device)
    grid = get_block_grid(layout.shape)
    values = to_values(_scatter_to_blocks(payload.symbols * scale, symbol_indices, grid))
    precision = _scatter_to_blocks(payload.snr * is_reliable.to(scale.device) / scale.square(), symbol_indices, grid)
    blocks = codec.decode(core, values, precision, layout.build_conditioning(scale.device), prediction)
    return join_blocks(blocks, layout.shape)


def _scatter_to_blocks(payload: Tensor, symbol_indices: Tensor, grid: Shape) -> Tensor:
    """Convert [batch, symbols] in transmission order to [batch, rows, columns, 64], with 0 for unsent symbols."""
    blocks = payload.new_zeros(len(payload), math.prod(grid) * BLOCK_SYMBOL_COUNT)
    return blocks.scatter_(1, symbol_indices, payload).view(-1, *grid, BLOCK_SYMBOL_COUNT)
