"""Tasks that predict one label from a list."""

from typing import ClassVar

import torch
from torch import Tensor

from semlink.layers.backbones import LANGUAGE, VISION, Backbones
from semlink.layers.calibration import CALIBRATION_TERM_COUNT, compute_inverse_temperature
from semlink.layers.shared import Architecture, Core, Encoded
from semlink.layers.transformer import create_zero_linear
from semlink.radio.signal import Received, to_symbols
from semlink.runtime.compile import compilable
from semlink.tasks.base import Example, Rates, Sample, Shape, Vocabulary, get_images
from semlink.tasks.heads import ExtensibleTask
from semlink.tasks.label_head import UNKNOWN_LABEL_INDEX, LabelHead
from semlink.tasks.label_training import ClassificationTraining, SentimentTraining
from semlink.tasks.pooled import SUMMARY_SIZE, LinearPooledEncoder, PooledTask


class LabelTask(PooledTask):
    """A linear head on the query token, with calibrated scores."""

    target_field = "label"
    calibration: Tensor

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        self.head = create_zero_linear(architecture.width, len(self.labels))
        self.register_buffer("calibration", torch.zeros(CALIBRATION_TERM_COUNT))

    def build_examples(self, samples: list[Sample], features: list[Tensor], feature_key: str) -> list[Example]:
        """Return each sample's label index, and its features under `feature_key`."""
        index_by_label = {label: index for index, label in enumerate(self.labels)}
        return [
            {"label": torch.tensor(index_by_label.get(sample.label, UNKNOWN_LABEL_INDEX)), feature_key: sample_features}
            for sample, sample_features in zip(samples, features, strict=True)
        ]

    @compilable(single_thread=True)
    def compute_logits(self, core: Core, decoder_input: Tensor) -> Tensor:
        return self.head(self.compute_head_input(core, decoder_input))

    def decode(self, core: Core, received: Received, rate: float, shape: Shape) -> Tensor:
        logits = self.compute_logits(core, self.build_decoder_input(received))
        return logits * compute_inverse_temperature(received, self.calibration)


class ExtensibleLabelTask(LabelTask, ExtensibleTask):
    """A label task with one input, to which components can add classes or tasks."""

    head_spec = LabelHead()
    metric = head_spec.metric
    min_general_rate: ClassVar[int] = 16
    class_means: Tensor
    class_covariance_root: Tensor

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        value_count = 2 * self.max_symbol_count
        self.reconstruction_head = create_zero_linear(architecture.width, SUMMARY_SIZE)
        self.register_buffer("class_means", torch.zeros(len(self.labels), value_count))
        self.register_buffer("class_covariance_root", torch.zeros(value_count, value_count))
        self.pooled_encoder = LinearPooledEncoder(
            architecture, value_count, is_image="image" in self.inputs, dropout=0.2
        )

    def sample_class_symbols(self, means: Tensor) -> Tensor:
        """Sample symbols of the highest rate from Gaussians with these `means`, to replay classes without data."""
        return to_symbols(means + torch.randn_like(means) @ self.class_covariance_root)


class SentimentTask(ExtensibleLabelTask):
    """Sentence classification."""

    name = "sentiment"
    inputs = ("text",)
    backbones = (LANGUAGE,)
    rates = Rates("message", default=2, lowest=1, highest=64)
    training_class = SentimentTraining
    exit_layer = 2

    def preprocess(self, samples: list[Sample], backbones: Backbones) -> list[Example]:
        features = backbones.extract_text_features([sample.text for sample in samples])
        return self.build_examples(samples, features, "features")

    def compute_code(self, core: Core, batch: Example) -> Encoded:
        return self.pooled_encoder(core.text, batch["features"])


class ClassificationTask(ExtensibleLabelTask):
    """Image classification."""

    name = "classification"
    inputs = ("image",)
    backbones = (VISION,)
    rates = Rates("message", default=64, lowest=16, highest=128)
    training_class = ClassificationTraining
    exit_layer = 3
    closed_labels = True
    photo_side = 168

    def preprocess(self, samples: list[Sample], backbones: Backbones) -> list[Example]:
        features = backbones.extract_image_features(get_images(samples), self.photo_side, grid_side=2)
        return self.build_examples(samples, features, "features")

    def compute_code(self, core: Core, batch: Example) -> Encoded:
        return self.pooled_encoder(core.image, batch["features"])
