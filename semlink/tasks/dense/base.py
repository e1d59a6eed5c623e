"""Tasks that predict an output for every patch of an image. Each cell of a grid has its own nested code."""

from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.layers.backbones import CLASS_TOKEN_COUNT, FEATURE_WIDTH, VISION, Backbones
from semlink.layers.shared import Architecture, Core, DecoderAdapter, Encoded, EncoderAdapter
from semlink.layers.transformer import IMAGE_WINDOW, create_zero_linear
from semlink.radio.signal import Received, normalize_power, to_symbols, to_values
from semlink.runtime.compile import compilable
from semlink.tasks.base import SOURCE_SHAPE_KEY, Example, Sample, Shape, SymbolBudget, Vocabulary, get_images
from semlink.tasks.dense.head import DenseHead
from semlink.tasks.dense.layers import (
    CELL_COUNT,
    CELL_GRID_SIDE,
    DETAIL_CHANNEL_COUNT,
    DETAIL_SIDE,
    HEAD_WIDTH,
    PATCH_FEATURE_SIZE,
    PATCH_GRID_SIDE,
    UPSAMPLING_FACTOR,
    CellSplitter,
    DetailNetwork,
    ResidualConvolution,
)
from semlink.tasks.dense.training import DenseTraining
from semlink.tasks.heads import ExtensibleTask, compute_lmmse_input
from semlink.tasks.pooled import INITIAL_GATE
from semlink.tasks.training import TaskTraining
from semlink.utils.math import ceil_div

_PATCH_SIDE = 14  # The backbone's, in pixels.
_RECONSTRUCTED_FEATURE_COUNT = 16
_DILATIONS = (1, 2, 4, 1)  # Together, their receptive field covers the height of a person.


class DenseTask(ExtensibleTask):
    """Sends every cell's first symbol, then every cell's second symbol, and so on."""

    inputs = ("image",)
    backbones = (VISION,)
    training_class: ClassVar[type[TaskTraining[Any]]] = DenseTraining
    exit_layer = 2
    shape_axes = 2
    photo_side = PATCH_GRID_SIDE * _PATCH_SIDE
    head_spec: ClassVar[DenseHead]

    feature_mean: Tensor
    reconstruction_axes: Tensor

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        width = architecture.width
        self.symbols_per_cell = ceil_div(int(self.rates.highest), CELL_COUNT)
        cell_feature_size = 4 * PATCH_FEATURE_SIZE
        value_count = 2 * self.symbols_per_cell
        self.register_buffer("feature_mean", torch.zeros(FEATURE_WIDTH))
        self.register_buffer("reconstruction_axes", torch.zeros(FEATURE_WIDTH, _RECONSTRUCTED_FEATURE_COUNT))
        self.patch_projection = nn.Linear(FEATURE_WIDTH, PATCH_FEATURE_SIZE, bias=False)
        self.detail_network = DetailNetwork()
        self.detail_projection = nn.Conv2d(
            DETAIL_CHANNEL_COUNT, PATCH_FEATURE_SIZE, kernel_size=UPSAMPLING_FACTOR, stride=UPSAMPLING_FACTOR
        )
        self.linear = nn.Linear(cell_feature_size, value_count)
        self.encoder_adapter = EncoderAdapter(
            width, architecture.image_layers, cell_feature_size, value_count, INITIAL_GATE
        )
        self.decoder_adapter = DecoderAdapter(width, self.exit_layer, 3 * self.symbols_per_cell, INITIAL_GATE)
        self.refinement_stages = nn.ModuleList([CellSplitter(width), *map(ResidualConvolution, _DILATIONS)])
        self.head = create_zero_linear(HEAD_WIDTH, self.head_spec.get_output_size(self.labels))
        self.reconstruction_head = create_zero_linear(HEAD_WIDTH, _RECONSTRUCTED_FEATURE_COUNT)

    @property
    def labels(self) -> list[str]:
        return list(self.head_spec.classes)

    def preprocess(self, samples: list[Sample], backbones: Backbones) -> list[Example]:
        features = backbones.extract_image_features(get_images(samples), self.photo_side, grid_side=PATCH_GRID_SIDE)
        return [
            self._build_example(sample, sample_features)
            for sample, sample_features in zip(samples, features, strict=True)
        ]

    def get_shape(self, batch: Example) -> Shape:
        return tuple(batch[SOURCE_SHAPE_KEY][0].tolist())

    def count_symbols(self, rate: float, shape: Shape) -> SymbolBudget:
        return SymbolBudget(int(rate))

    def encode(self, core: Core, batch: Example, rate: float) -> tuple[Tensor, Encoded | None]:
        encoded = self._compute_code(core, batch["features"], batch["pixels"]) if self.training else None
        if encoded is None:
            values = self.compute_values(core, batch["features"].float(), batch["pixels"])
        else:
            values = encoded.values
        symbols = to_symbols(values).flatten(1, 2).mT.flatten(1)
        return normalize_power(symbols[:, : int(rate)]), encoded

    @compilable(2, 3)
    def compute_values(self, core: Core, features: Tensor, pixels: Tensor) -> Tensor:
        return self._compute_code(core, features, pixels).values

    def extract_patches(self, features: Tensor) -> Tensor:
        """Return the centered patch tokens of the backbone's `features`, as [batch, 24, 24, FEATURE_WIDTH]."""
        patches = features[:, CLASS_TOKEN_COUNT:].float() - self.feature_mean
        return patches.unflatten(1, (PATCH_GRID_SIDE, PATCH_GRID_SIDE))

    def build_decoder_input(self, received: Received) -> Tensor:
        """Return each cell's LMMSE estimates followed by their reliabilities, zero-padded to the highest rate."""
        estimates, reliability = compute_lmmse_input(received)
        return torch.cat([to_values(self._arrange_by_cell(estimates)), self._arrange_by_cell(reliability)], -1)

    def build_stages(self, core: Core) -> list[nn.Module]:
        return [*core.decoder.build_stages(self.decoder_adapter, IMAGE_WINDOW), *self.refinement_stages]

    def decode(self, core: Core, received: Received, rate: float, shape: Shape) -> Tensor:
        return self.head_spec.render_outputs(self.compute_outputs(core, self.build_decoder_input(received)), shape)

    @compilable(3)
    def compute_outputs(self, core: Core, decoder_input: Tensor) -> Tensor:
        return self.head(self.compute_head_input(core, decoder_input))

    def _build_example(self, sample: Sample, features: Tensor) -> Example:
        width, height = sample.get_original_size()
        pixels = np.array(sample.get_image().resize((DETAIL_SIDE, DETAIL_SIDE), reducing_gap=3))
        example = {
            "features": features,
            "pixels": torch.from_numpy(pixels),
            SOURCE_SHAPE_KEY: torch.tensor([height, width]),
        }
        if getattr(sample, self.target_field) is not None:
            example["target"] = self.head_spec.build_target(sample)
        return example

    def _compute_code(self, core: Core, features: Tensor, pixels: Tensor) -> Encoded:
        patches = self.extract_patches(features)
        if self.training:
            patches = patches * F.dropout(torch.ones_like(patches[:, :1, :1]), 0.1)
        patches = self.patch_projection(patches)
        detail = self.detail_network(patches, pixels)
        patches = patches + self.detail_projection(detail).permute(0, 2, 3, 1)
        cells = patches.reshape(-1, CELL_GRID_SIDE, 2, CELL_GRID_SIDE, 2, PATCH_FEATURE_SIZE).transpose(2, 3).flatten(3)
        encoded = core.image(cells, self.encoder_adapter, IMAGE_WINDOW)
        return encoded._replace(values=encoded.values + self.linear(cells), detail=detail)

    def _arrange_by_cell(self, sequence: Tensor) -> Tensor:
        """Convert [batch, symbols] in transmission order to [batch, 12, 12, symbols_per_cell]."""
        padded = F.pad(sequence, (0, self.symbols_per_cell * CELL_COUNT - sequence.shape[1]))
        return padded.unflatten(1, (-1, CELL_GRID_SIDE, CELL_GRID_SIDE)).permute(0, 2, 3, 1)
