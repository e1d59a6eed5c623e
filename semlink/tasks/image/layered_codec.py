"""The layered codec, for channels too weak to carry classes: a low-pass image, and the nested code for the rest.

The nested code has a DC coefficient in every 8 × 8 block. Alone, it spends over a third of its power on them.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.layers.shared import Architecture, Core, Encoded
from semlink.layers.tiling import apply_tiled
from semlink.layers.transformer import IMAGE_WINDOW
from semlink.radio.signal import Received, compute_energy
from semlink.tasks.base import SymbolBudget
from semlink.tasks.image.codec import BlockCodec
from semlink.tasks.image.lapped_transform import (
    BLOCK_SIDE,
    blocks_to_planes,
    build_dct_matrix,
    get_block_grid,
    planes_to_blocks,
    split_into_blocks,
)
from semlink.tasks.image.low_pass import LowPassCode, build_low_pass_code, count_low_pass_symbols
from semlink.tasks.image.message_spec import PHOTO_BLOCK_SIDE, MessageSpec
from semlink.tasks.image.nested_message import NestedLayout, build_nested_layout, decode_nested, encode_nested
from semlink.tasks.image.scale_code import decode_scales, encode_scales

_SCALE_COUNT = 3  # The low-pass symbols' gain, and the luma and chroma scales.
_LOW_PASS_MARGIN = 1.35  # A factor on the low-pass image's energy, for a channel below the tuned SNR.
_SIDE_RATIO = PHOTO_BLOCK_SIDE // BLOCK_SIDE
_PREDICTED_COUNT = 24  # The low-pass image predicts this many of the nested code's strongest coefficients.


class _LayeredLayout(NamedTuple):
    section_sizes: list[int]  # The scales, the low-pass image and the nested message.
    low_pass_code: LowPassCode
    low_pass_energy: float
    nested_amplitude: float
    nested: NestedLayout


class LayeredCodec(nn.Module):
    """The low-pass image has a fixed share of the power, because the best share depends little on the content."""

    def __init__(self, architecture: Architecture, exit_layer: int) -> None:
        super().__init__()
        self.detail_codec = BlockCodec(architecture, exit_layer)

    def count_symbols(self, spec: MessageSpec) -> SymbolBudget:
        payload_count, side_count = _build_detail_layout(spec).count_symbols()
        scale_count = _SCALE_COUNT * spec.scale_symbol_count
        return SymbolBudget(payload_count + count_low_pass_symbols(spec), side_count + scale_count)

    def encode(self, core: Core, pixels: Tensor, spec: MessageSpec) -> tuple[Tensor, Encoded | None]:
        """Return the symbols for 8-bit `pixels`, [batch, height, width, 3], and in training the encoder's features."""
        layout = _build_layout(spec)
        means = apply_tiled(_average_blocks, [split_into_blocks(pixels, PHOTO_BLOCK_SIDE)], IMAGE_WINDOW, 0)
        dc = PHOTO_BLOCK_SIDE * (means / 255 - 0.5) @ build_dct_matrix(3).to(means).T
        low_pass = torch.stack([_encode_low_pass(image, layout, spec) for image in dc])
        detail, encoded = encode_nested(
            self.detail_codec, core, pixels, layout.nested, self._predict_coefficients(dc, spec)
        )
        return torch.cat([low_pass, detail * layout.nested_amplitude], 1), encoded

    def decode(self, core: Core, received: Received, spec: MessageSpec) -> Tensor:
        """Return [batch, height, width, 3] from 0 to 255: as floats in training, and otherwise as 8-bit integers."""
        layout = _build_layout(spec)
        scales, low_pass, detail = received.split(layout.section_sizes)
        messages = zip(scales.unbind(), low_pass.unbind(), strict=True)
        dc = torch.stack([_decode_low_pass(*sections, layout, spec) for sections in messages])
        detail = detail.remove_gain(layout.nested_amplitude)
        return decode_nested(self.detail_codec, core, detail, layout.nested, self._predict_coefficients(dc, spec))

    def _predict_coefficients(self, dc: Tensor, spec: MessageSpec) -> Tensor:
        """Return the nested code's strongest coefficients for a bicubic interpolation of `dc`."""

        def analyze_tile(means: Tensor) -> Tensor:
            planes = F.interpolate(means.permute(0, 3, 1, 2), scale_factor=PHOTO_BLOCK_SIDE, mode="bicubic")
            coefficients = self.detail_codec.transform.analyze_planes(planes)[..., :_PREDICTED_COUNT]
            return planes_to_blocks(coefficients.permute(0, 3, 1, 2), _SIDE_RATIO)

        grouped = apply_tiled(analyze_tile, [dc @ build_dct_matrix(3).to(dc) / PHOTO_BLOCK_SIDE], IMAGE_WINDOW, 3)
        prediction = blocks_to_planes(grouped, _SIDE_RATIO).permute(0, 2, 3, 1)
        row_count, column_count = get_block_grid(spec.shape)
        return prediction[:, :row_count, :column_count]


def _build_detail_layout(spec: MessageSpec) -> NestedLayout:
    symbol_count = spec.symbol_count - _SCALE_COUNT * spec.scale_symbol_count - count_low_pass_symbols(spec)
    rate = spec.symbol_count / (3 * math.prod(spec.shape))
    # Without its low-pass image, a flat image has a scale far from the scale code's prior, which needs more symbols.
    return build_nested_layout(spec.shape, symbol_count, rate, spec.tuned_snr_db, spec.scale_symbol_count)


def _build_layout(spec: MessageSpec) -> _LayeredLayout:
    low_pass_count = count_low_pass_symbols(spec)
    low_pass_code = build_low_pass_code(spec, low_pass_count)
    low_pass_energy = _LOW_PASS_MARGIN * low_pass_code.typical_energy / (2 * spec.snr)
    nested = _build_detail_layout(spec)
    nested_count = sum(nested.count_symbols())
    nested_amplitude = math.sqrt(1 + (low_pass_count - low_pass_energy) / nested_count)
    section_sizes = [_SCALE_COUNT * spec.scale_symbol_count, low_pass_count, nested_count]
    return _LayeredLayout(section_sizes, low_pass_code, low_pass_energy, nested_amplitude, nested)


def _encode_low_pass(dc: Tensor, layout: _LayeredLayout, spec: MessageSpec) -> Tensor:
    """Return one image's scales and low-pass symbols."""
    code = layout.low_pass_code
    scales = code.measure_scales(dc)
    symbols = code.encode(dc, scales, code.estimate_water_level(scales))
    gain = (layout.low_pass_energy / compute_energy(symbols).sum()).sqrt()
    scale_symbols = encode_scales(torch.cat([gain[None] * math.sqrt(2 * spec.snr), scales]), spec.scale_symbol_count)
    return torch.cat([scale_symbols, symbols * gain])


def _decode_low_pass(scale_section: Received, low_pass: Received, layout: _LayeredLayout, spec: MessageSpec) -> Tensor:
    gain, scales = decode_scales(scale_section, _SCALE_COUNT).split([1, 2])
    code = layout.low_pass_code
    received = low_pass.remove_gain(gain / math.sqrt(2 * spec.snr))
    return code.decode(received, scales, code.estimate_water_level(scales))[0]


def _average_blocks(blocks: Tensor) -> Tensor:
    return blocks.unflatten(-1, (3, -1)).float().mean(-1)
