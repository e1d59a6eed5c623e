"""Image reconstruction, with the most side information that the image's size and the channel can afford."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from semlink.layers.shared import Architecture, Core, Encoded
from semlink.radio.signal import Received
from semlink.tasks.base import Example, Shape, SymbolBudget, Vocabulary
from semlink.tasks.image.adaptive.codec import AdaptiveCodec
from semlink.tasks.image.fast_task import FastImageTask, compute_symbol_budget, limit_snr
from semlink.tasks.image.layered_codec import LayeredCodec
from semlink.tasks.image.message_spec import MessageSpec
from semlink.tasks.image.photo_training import ImageTraining
from semlink.tasks.training import TaskTraining

# Below these limits, a photo codec loses more to its scales and to padded blocks than it gains.
_MIN_BLOCK_COUNT = 144
_MIN_SIDE = 64
_MIN_MESSAGE_ENERGY = 4000
# Where each photo codec beats the others on validation photos, also at 6 dB above and below the tuned SNR.
_MIN_ADAPTIVE_SNR_DB_BY_SYMBOLS_PER_BLOCK = {16: 14.5, 26: 11.5, 48: 8.5, 128: 4.8, 256: 5.5}
_LAYERED_BLOCK_ENERGY_RANGE = (22, 340)
_LAYERED_SYMBOLS_PER_BLOCK_RANGE = (22, 160)


class ImageTask(FastImageTask):
    """The header selects the codec. A small image uses the nested code, and a larger one adds a low-pass layer.

    Its blocks also select their own transforms, if the classes can arrive. Without the recipe option
    `photo_codecs`, the task has only the nested code.
    """

    name = "image"
    training_class: ClassVar[type[TaskTraining[Any]]] = ImageTraining
    warmup_cases = ((192, 0), (192, 18))

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        self.has_photo_codecs = bool(vocabulary.get("photo_codecs"))
        if self.has_photo_codecs:
            self.layered_codec = LayeredCodec(architecture, self.exit_layer)
            self.adaptive_codec = AdaptiveCodec(architecture, self.exit_layer)

    def count_symbols(self, rate: float, shape: Shape) -> SymbolBudget:
        spec = self._describe_message(rate, shape)
        codec = self._select_codec(spec)
        return codec.count_symbols(spec) if codec else super().count_symbols(rate, shape)

    def encode(self, core: Core, batch: Example, rate: float) -> tuple[Tensor, Encoded | None]:
        spec = self._describe_message(rate, self.get_shape(batch))
        codec = self._select_codec(spec)
        return codec.encode(core, batch["pixels"], spec) if codec else super().encode(core, batch, rate)

    def decode(self, core: Core, received: Received, rate: float, shape: Shape) -> Tensor:
        spec = self._describe_message(rate, shape)
        codec = self._select_codec(spec)
        return codec.decode(core, limit_snr(received), spec) if codec else super().decode(core, received, rate, shape)

    def _describe_message(self, rate: float, shape: Shape) -> MessageSpec:
        return MessageSpec(shape, compute_symbol_budget(rate, shape), self.tuned_snr_db)

    def _select_codec(self, spec: MessageSpec) -> LayeredCodec | AdaptiveCodec | None:
        """Return the codec of a message, or None for the nested code alone."""
        is_small = spec.block_count < _MIN_BLOCK_COUNT or min(spec.shape) < _MIN_SIDE
        if not self.has_photo_codecs or is_small or spec.symbol_count * spec.snr < _MIN_MESSAGE_ENERGY:
            return None
        knots, min_snrs_db = zip(*_MIN_ADAPTIVE_SNR_DB_BY_SYMBOLS_PER_BLOCK.items(), strict=True)
        if spec.tuned_snr_db >= np.interp(spec.symbols_per_block, knots, min_snrs_db):
            return self.adaptive_codec
        min_energy, max_energy = _LAYERED_BLOCK_ENERGY_RANGE
        min_count, max_count = _LAYERED_SYMBOLS_PER_BLOCK_RANGE
        if min_energy <= spec.block_energy <= max_energy and min_count <= spec.symbols_per_block <= max_count:
            return self.layered_codec
        return None
