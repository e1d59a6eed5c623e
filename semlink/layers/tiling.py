"""Applies a network with a finite receptive field to a large grid in bounded memory."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from semlink.layers.transformer import Window

MAX_TILE_CELL_COUNT = 4096


def apply_tiled(network: Callable[..., Tensor], grids: list[Tensor], window: Window, layer_count: int) -> Tensor:
    """Apply `network` to `grids`, each [batch, rows, columns, ...], one tile at a time.

    Each tile's margin covers the receptive field of `layer_count` layers, so the result equals the untiled one.
    """
    batch_size, row_count, column_count = grids[0].shape[:3]
    if row_count * column_count <= MAX_TILE_CELL_COUNT:
        return network(*grids)
    tile_height = min(row_count, max(int(MAX_TILE_CELL_COUNT**0.5), MAX_TILE_CELL_COUNT // column_count))
    tile_width = MAX_TILE_CELL_COUNT // tile_height
    row_margin, column_margin = (layer_count * (side // 2) for side in window)
    output = torch.empty(0)
    for top, left in product(range(0, row_count, tile_height), range(0, column_count, tile_width)):
        rows = slice(max(0, top - row_margin), top + tile_height + row_margin)
        columns = slice(max(0, left - column_margin), left + tile_width + column_margin)
        tile = network(*(grid[:, rows, columns] for grid in grids))
        if not output.numel():
            output = tile.new_empty(batch_size, row_count, column_count, *tile.shape[3:])
        interior = tile[:, top - rows.start :, left - columns.start :][:, :tile_height, :tile_width]
        output[:, top : top + tile_height, left : left + tile_width] = interior
    return output
