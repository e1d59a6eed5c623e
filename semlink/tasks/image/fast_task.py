"""Image reconstruction with the nested code alone: one transform for all content, on lapped 8 × 8 blocks."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from semlink.layers.backbones import Backbones
from semlink.layers.shared import Architecture, Core, Encoded
from semlink.radio.signal import Received
from semlink.tasks.base import (
    MAX_DECODER_SNR,
    Example,
    Rates,
    Result,
    Sample,
    Shape,
    SymbolBudget,
    Task,
    Vocabulary,
    get_images,
)
from semlink.tasks.gallery import Gallery
from semlink.tasks.image.codec import BlockCodec
from semlink.tasks.image.metric import ImageMetric
from semlink.tasks.image.nested_message import NestedLayout, build_nested_layout, decode_nested, encode_nested
from semlink.tasks.image.training import FastImageTraining
from semlink.tasks.training import TaskTraining

MIN_SYMBOL_COUNT = 16


class FastImageTask(Task):
    """The codec of release 0.1.0."""

    name = "image-fast"
    inputs = ("image",)
    rates = Rates("sample", default=1 / 6, lowest=1 / 48, highest=1 / 3)
    metric = ImageMetric()
    training_class: ClassVar[type[TaskTraining[Any]]] = FastImageTraining
    exit_layer = 4
    shape_axes = 2
    tuned_snr_db: int = 12

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        self.codec = BlockCodec(architecture, self.exit_layer)

    def preprocess(self, samples: list[Sample], backbones: Backbones) -> list[Example]:
        return [{"pixels": torch.from_numpy(np.array(image))} for image in get_images(samples)]

    def get_shape(self, batch: Example) -> Shape:
        return tuple(batch["pixels"].shape[1:3])

    def count_symbols(self, rate: float, shape: Shape) -> SymbolBudget:
        return self._build_nested_layout(rate, shape).count_symbols()

    def encode(self, core: Core, batch: Example, rate: float) -> tuple[Tensor, Encoded | None]:
        return encode_nested(self.codec, core, batch["pixels"], self._build_nested_layout(rate, self.get_shape(batch)))

    def decode(self, core: Core, received: Received, rate: float, shape: Shape) -> Tensor:
        return decode_nested(self.codec, core, limit_snr(received), self._build_nested_layout(rate, shape))

    def postprocess(self, output: Tensor, gallery: Gallery | None) -> Result:
        return {"image": Image.fromarray(output.cpu().numpy())}

    def _build_nested_layout(self, rate: float, shape: Shape) -> NestedLayout:
        return build_nested_layout(shape, compute_symbol_budget(rate, shape), rate, self.tuned_snr_db)


def compute_symbol_budget(rate: float, shape: Shape) -> int:
    """Return the symbol count of an image of `shape`, (height, width), at `rate` symbols per color sample."""
    return max(MIN_SYMBOL_COUNT, math.floor(3 * math.prod(shape) * rate + 1e-6))


def limit_snr(received: Received) -> Received:
    return received._replace(snr=received.snr.clamp_max(MAX_DECODER_SNR))
