"""Visual question answering, and its question-only ablation."""

from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from semlink.layers.backbones import LANGUAGE, VISION, Backbones
from semlink.layers.shared import Architecture, Core, Encoded
from semlink.runtime.compile import compilable
from semlink.tasks.base import Example, Rates, Result, Sample, Vocabulary, get_images
from semlink.tasks.gallery import Gallery
from semlink.tasks.label_head import LabelMetric, rank_labels
from semlink.tasks.labels import LabelTask
from semlink.tasks.pooled import SUMMARY_SIZE, PooledEncoder
from semlink.tasks.vqa.ensemble import MEMBER_COUNT, MlpEnsemble
from semlink.tasks.vqa.training import BaseVqaTraining, VqaTraining

_IMAGE_AXIS_COUNT = 128
_COLOR_AXIS_COUNT = 24
_PALETTE = torch.cartesian_prod(*[torch.tensor([0.1, 0.37, 0.63, 0.9])] * 3)
_GAUSSIAN_WINDOW = torch.exp(-torch.linspace(-1.6, 1.6, 24).square())


class BaseVqaTask(LabelTask):
    """Selects an answer to a question. An ensemble and a linear head bypass the Transformers, which add a residual."""

    rates = Rates("message", default=30, lowest=16, highest=128)
    metric = LabelMetric("answer")
    exit_layer = 8
    image_feature_size: ClassVar[int]  # The size of the image's part of `build_ensemble_features`.

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        value_count = 2 * self.max_symbol_count
        self.question_encoder = PooledEncoder(architecture, value_count, is_image=False, dropout=0.3)
        self.ensemble = MlpEnsemble(SUMMARY_SIZE, self.image_feature_size, value_count)
        self.linear_head = nn.Linear(3 * self.max_symbol_count, len(self.labels))

    def preprocess(self, samples: list[Sample], backbones: Backbones) -> list[Example]:
        features = backbones.extract_text_features([sample.text for sample in samples])
        return self.build_examples(samples, features, "question")

    def build_ensemble_features(self, batch: Example) -> Tensor:
        """Return the ensemble's input, [batch, SUMMARY_SIZE + image_feature_size]."""
        return self.question_encoder.compute_summary(batch["question"])

    @compilable(single_thread=True)
    def compute_logits(self, core: Core, decoder_input: Tensor) -> Tensor:
        return self.linear_head(decoder_input) + self.head(self.compute_head_input(core, decoder_input))

    def postprocess(self, output: Tensor, gallery: Gallery | None) -> Result:
        ranking = rank_labels(output, self.labels)
        return {"answer": ranking["label"], "score": ranking["score"]}

    def _average_members(self, batch: Example) -> Tensor:
        """Return the ensemble's mean code. It is detached, because joint training would correlate the members."""
        return self.ensemble(torch.stack([self.build_ensemble_features(batch)] * MEMBER_COUNT)).mean(0).detach()


class QuestionOnlyTask(BaseVqaTask):
    """The ablation of `vqa` without the image."""

    name = "vqa-question-only"
    inputs = ("text",)
    backbones = (LANGUAGE,)
    training_class = BaseVqaTraining
    feature_keys = ("question",)
    image_feature_size = 0

    def compute_code(self, core: Core, batch: Example) -> Encoded:
        question: Encoded = self.question_encoder(core.text, batch["question"])
        return question._replace(values=question.values + self._average_members(batch))


class VqaTask(BaseVqaTask):
    """The question selects which image information is sent: it conditions the image encoder and the ensemble."""

    name = "vqa"
    inputs = ("image", "text")
    backbones = (VISION, LANGUAGE)
    training_class = VqaTraining
    photo_side = 168
    feature_keys = ("question", "image", "colors")
    image_feature_size = _IMAGE_AXIS_COUNT + _COLOR_AXIS_COUNT

    image_axes: Tensor
    color_mean: Tensor
    color_axes: Tensor

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        self.image_encoder = PooledEncoder(architecture, 2 * self.max_symbol_count, is_image=True, dropout=0.5)
        self.question_conditioning = nn.Linear(architecture.width, architecture.width)
        self.register_buffer("image_axes", torch.zeros(SUMMARY_SIZE, _IMAGE_AXIS_COUNT))
        self.register_buffer("color_mean", torch.zeros(len(_PALETTE)))
        self.register_buffer("color_axes", torch.zeros(len(_PALETTE), _COLOR_AXIS_COUNT))

    def preprocess(self, samples: list[Sample], backbones: Backbones) -> list[Example]:
        images = get_images(samples)
        features = backbones.extract_image_features(images, self.photo_side, grid_side=3)
        examples = super().preprocess(samples, backbones)
        return [
            example | {"image": image_features, "colors": _compute_color_histogram(image)}
            for example, image_features, image in zip(examples, features, images, strict=True)
        ]

    def compute_code(self, core: Core, batch: Example) -> Encoded:
        question = self.question_encoder(core.text, batch["question"])
        conditioning = self.question_conditioning(torch.cat([question.shared, question.private], -1))
        image = self.image_encoder(core.image, batch["image"], conditioning)
        shared = torch.cat([question.shared, image.shared])
        private = torch.cat([question.private, image.private])
        return Encoded(self._average_members(batch) + question.values + image.values, shared, private)

    def build_ensemble_features(self, batch: Example) -> Tensor:
        question_features = super().build_ensemble_features(batch)
        image_features = self.image_encoder.compute_summary(batch["image"]) @ self.image_axes
        color_features = (batch["colors"] - self.color_mean) @ self.color_axes
        return torch.cat([question_features, image_features, color_features], 1)


def _compute_color_histogram(image: Image.Image) -> Tensor:
    """Return the logarithm of a soft, center-weighted histogram. DINOv2 is trained to be invariant to color."""
    side = len(_GAUSSIAN_WINDOW)
    pixels = torch.from_numpy(np.array(image.resize((side, side), reducing_gap=2))).flatten(0, 1) / 255
    assignments = (30 * (2 * pixels @ _PALETTE.T - _PALETTE.square().sum(1))).softmax(1)
    pixel_weights = _GAUSSIAN_WINDOW.outer(_GAUSSIAN_WINDOW).flatten()
    return (pixel_weights @ assignments / _GAUSSIAN_WINDOW.sum() ** 2 + 1e-3).log()
