"""The declaration of a task, which training, evaluation, the services and the command line all read."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from semlink.errors import InputError
from semlink.layers.backbones import BackbonePin, Backbones
from semlink.layers.shared import Architecture, Core, DecoderAdapter, Encoded, EncoderAdapter
from semlink.radio.signal import Received
from semlink.tasks.gallery import Gallery
from semlink.utils.batching import group_indices

if TYPE_CHECKING:
    from semlink.tasks.metrics import Metric
    from semlink.tasks.training import TaskTraining

type Example = dict[str, Tensor]  # One preprocessed sample, or a batch of them.
type Shape = tuple[int, ...]
type Result = dict[str, Any]  # Each task, including a plugin's, defines its own keys.
type Vocabulary = dict[str, Any]

# The decoder is trained on SNRs up to about 30 dB, so its linear SNR input is clamped to that.
MAX_DECODER_SNR = 1000.0
VOID = 255  # In a ground-truth mask, the value of a pixel that is ignored.
# The entry of an example that holds the sample's shape, if preprocessing resizes every sample to the same size.
SOURCE_SHAPE_KEY = "source_shape"
_MIN_TUNED_SNR_DB = -6
_MAX_TUNED_SNR_DB = 18


class Sample(NamedTuple):
    """One input. In a data set it also has an id and ground truth: a label, a mask, or boxes, [boxes, 4] in pixels.

    `original_size` is the file's (width, height), if `image` was decoded at a reduced size.
    """

    text: str = ""
    image: Image.Image | None = None
    label: str = ""
    id: str = ""
    mask: Image.Image | None = None
    boxes: np.ndarray | None = None
    original_size: tuple[int, int] | None = None

    def get_image(self) -> Image.Image:
        """Return `image`, for a task that requires one."""
        assert self.image is not None
        return self.image

    def get_original_size(self) -> tuple[int, int]:
        return self.original_size or self.get_image().size


class SymbolBudget(NamedTuple):
    """The symbol counts of one message: payload and side information."""

    payload: int
    side: int = 0


@dataclass(frozen=True)
class Rates:
    """The rates that a task supports, in symbols per `unit`. A lower rate's code is a prefix of a higher rate's."""

    unit: str
    default: float
    lowest: float
    highest: float

    @property
    def is_integer(self) -> bool:
        """Whether only integer rates are supported."""
        return self.lowest >= 1

    def resolve_rate(self, rate: float | None) -> float:
        """Return `rate` after validating it, or the default if it is None."""
        if rate is None:
            return self.default
        if not self.lowest * 0.999 <= rate <= self.highest * 1.001 or (self.is_integer and rate != int(rate)):
            lowest, highest = (Fraction(limit).limit_denominator(1000) for limit in (self.lowest, self.highest))
            number_type = "an integer" if self.is_integer else "a number"
            raise InputError(
                f"rate {rate:g} is not supported: use {number_type} from {lowest} to {highest} symbols per {self.unit}",
                code="unsupported_rate",
                parameter="rate",
            )
        return int(rate) if self.is_integer else rate

    def sample_training_rate(
        self, rng: np.random.Generator, usual_rate: float | None = None, usual_rate_share: float = 0.5
    ) -> float:
        """Return `usual_rate` (or the default) with probability `usual_rate_share`, and otherwise a log-uniform rate.

        The log-uniform range exceeds the limits and is clamped, so that the limits have extra probability.
        """
        if rng.random() < usual_rate_share:
            return self.resolve_rate(usual_rate)
        rate = math.exp(rng.uniform(math.log(self.lowest) - 0.1, math.log(self.highest) + 0.3))
        rate = min(max(rate, self.lowest), self.highest)
        return round(rate) if self.is_integer else rate


class Task(nn.Module, ABC):
    """A task's declaration, its task-specific parameters, and inference.

    Scoring is in `metric`. Initialization, augmentation and the loss are in `training_class`.
    """

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]  # "image", "text" or both. It runs the shared encoders of these modalities.
    rates: ClassVar[Rates]
    metric: ClassVar[Metric]
    training_class: ClassVar[type[TaskTraining[Any]]]
    exit_layer: int
    backbones: ClassVar[tuple[BackbonePin, ...]] = ()
    shape_axes: ClassVar[int] = 0  # The length of the shape in the header.
    photo_side: ClassVar[int] = 0  # If it resizes images to this side, a much larger JPEG is decoded at reduced size.
    target_field: ClassVar[str] = ""  # The field of `Sample` that a data set must provide besides the inputs.
    closed_labels: ClassVar[bool] = False  # Whether evaluation excludes rows whose label is not in `labels`.
    searches_gallery: ClassVar[bool] = False
    # The image side and tuned SNR of messages that reach the graphs which a small message at the default SNR does not.
    warmup_cases: ClassVar[tuple[tuple[int, int], ...]] = ()
    tuned_snr_db: int | None = None  # The design SNR, if the code depends on one. See `with_tuned_snr`.

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.architecture = architecture
        self.vocabulary = vocabulary
        if architecture.exit_layer is not None:
            self.exit_layer = architecture.exit_layer

    @property
    def labels(self) -> list[str]:
        return list(self.vocabulary.get("labels", []))

    @property
    def base_task(self) -> Task:
        """See `TaskDecoder`."""
        return self

    @property
    def result_class(self) -> type[Task]:
        """See `TaskDecoder`."""
        return type(self)

    @abstractmethod
    def preprocess(self, samples: list[Sample], backbones: Backbones) -> list[Example]:
        """Apply the frozen preprocessing."""

    def get_shape(self, batch: Example) -> Shape:
        """Return the source shape for the header."""
        return ()

    @abstractmethod
    def count_symbols(self, rate: float, shape: Shape) -> SymbolBudget:
        """Return the symbol counts for a source of this `shape`."""

    @abstractmethod
    def encode(self, core: Core, batch: Example, rate: float) -> tuple[Tensor, Encoded | None]:
        """Return the symbols, [batch, symbols] with unit mean power per row, and in training the encoder's output."""

    @abstractmethod
    def decode(self, core: Core, received: Received, rate: float, shape: Shape) -> Tensor:
        """Return the head's output, computed from the received signal and the header only."""

    @abstractmethod
    def postprocess(self, output: Tensor, gallery: Gallery | None) -> Result:
        """Convert one message's output to the response's `result`."""

    def with_tuned_snr(self, snr_db: float | None) -> Self:
        """Return a shallow copy whose code is designed for about `snr_db`. The header carries its `tuned_snr_db`."""
        if self.tuned_snr_db is None or snr_db is None:
            return self
        tuned_task = copy.copy(self)
        tuned_task.tuned_snr_db = round(min(max(snr_db, _MIN_TUNED_SNR_DB), _MAX_TUNED_SNR_DB))
        return tuned_task

    def create_training(self) -> TaskTraining[Self]:
        return self.training_class(self)

    def get_shared_modules(self, core: Core) -> dict[str, nn.Module]:
        """Return the modules of `core` that this task runs, by qualified name. Running one requires an adapter."""
        names: list[str] = []
        if any(isinstance(module, EncoderAdapter) for module in self.modules()):
            names += sorted(self.inputs)
        layer_counts = [len(module.gates) for module in self.modules() if isinstance(module, DecoderAdapter)]
        if layer_counts:
            names.append("decoder.channel_decoder")
            names += [f"decoder.layers.{index}" for index in range(max(layer_counts))]
        return {name: core.get_submodule(name) for name in names}


def collate(examples: Sequence[Example]) -> Example:
    """Stack examples that have the same batch key."""
    if len(examples) == 1:
        return {key: value[None] for key, value in examples[0].items()}
    return {key: torch.stack([example[key] for example in examples]) for key in examples[0]}


def count_values(example: Example) -> int:
    """Return the number of input and target values in `example`."""
    return sum(value.numel() for key, value in example.items() if key != SOURCE_SHAPE_KEY)


def get_batch_key(example: Example) -> Hashable:
    """Return a key that is equal for examples that can share a batch, without padding and with one header."""
    return tuple(tuple(value.tolist()) if key == SOURCE_SHAPE_KEY else value.shape for key, value in example.items())


def group_by_shape(examples: Sequence[Example]) -> list[list[int]]:
    """Return the indices of the examples, grouped by batch key."""
    return list(group_indices(map(get_batch_key, examples)).values())


def get_images(samples: Sequence[Sample]) -> list[Image.Image]:
    return [sample.get_image() for sample in samples]
