"""Training steps for the tasks that predict a label."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.layers.calibration import fit_calibration_weights
from semlink.layers.shared import Architecture, Core, Encoded
from semlink.layers.statistics import compute_eigenbasis
from semlink.radio.settings import TRAINING_SNR_RANGE_DB
from semlink.radio.signal import Received, normalize_power, to_values
from semlink.tasks.base import Example, Rates, Vocabulary, collate, group_by_shape
from semlink.tasks.label_head import UNKNOWN_LABEL_INDEX, compute_cross_entropy
from semlink.tasks.pooled import compute_principal_axes
from semlink.tasks.training import TaskTraining

if TYPE_CHECKING:
    from semlink.tasks.labels import (
        ExtensibleLabelTask,  # noqa: F401 (a base class's type argument)
        LabelTask,
    )

_CALIBRATION_DRAW_COUNT = 24
_MAX_STATISTICS_ROW_COUNT = 20_000
_STATISTICS_BATCH_SIZE = 256


class LabelTraining[TaskType: LabelTask](TaskTraining[TaskType]):
    """Cross-entropy, followed by temperature scaling."""

    max_label_count: ClassVar[int | None] = None  # If set, only the most frequent labels are kept.

    @classmethod
    def build_vocabulary(cls, architecture: Architecture, texts: Sequence[str], labels: Sequence[str]) -> Vocabulary:
        return {"labels": sorted(label for label, _ in Counter(labels).most_common(cls.max_label_count))}

    def compute_loss(self, core: Core, batch: Example, encoded: Encoded, received: Received, rate: float) -> Tensor:
        return compute_cross_entropy(self._compute_logits(core, received), batch["label"])

    def fit_calibration(self, core: Core, batches: list[Example], rng: np.random.Generator) -> None:
        with torch.no_grad():
            symbols, labels = self._encode_batches(core, batches)
        labeled_signals = ((received, labels) for received in sample_channel_outputs(symbols, self.task.rates, rng))
        weights = fit_calibration_weights(lambda received: self._compute_logits(core, received), labeled_signals)
        self.task.calibration.copy_(weights)

    def _compute_logits(self, core: Core, received: Received) -> Tensor:
        return self.task.compute_logits(core, self.task.build_decoder_input(received))

    def _encode_batches(self, core: Core, batches: list[Example]) -> tuple[Tensor, Tensor]:
        """Return every row's symbols at the highest rate, and its label."""
        symbols = torch.cat([self.task.encode(core, batch, self.task.max_symbol_count)[0] for batch in batches])
        return symbols, torch.cat([batch["label"] for batch in batches])


class ExtensibleLabelTraining(LabelTraining["ExtensibleLabelTask"]):
    """From `min_general_rate` up, the decoder also learns to reconstruct the backbone features, for components."""

    reconstruction_weight: ClassVar[float]

    def compute_loss(self, core: Core, batch: Example, encoded: Encoded, received: Received, rate: float) -> Tensor:
        task = self.task
        head_input = task.compute_head_input(core, task.build_decoder_input(received))
        loss = compute_cross_entropy(task.head(head_input), batch["label"])
        if rate < task.min_general_rate:
            return loss
        reconstruction = task.reconstruction_head(head_input)
        summary = task.pooled_encoder.compute_summary(batch["features"])
        return loss + self.reconstruction_weight * F.mse_loss(reconstruction, summary)

    def fit_class_statistics(self, core: Core, examples: list[Example]) -> None:
        """Fit a Gaussian to each class's symbols, with one covariance for all classes."""
        task = self.task
        stride = 1 + len(examples) // _MAX_STATISTICS_ROW_COUNT
        subset = [example for example in examples[::stride] if example["label"] != UNKNOWN_LABEL_INDEX]
        batches = [
            collate([subset[index] for index in indices])
            for group in group_by_shape(subset)
            for indices in batched(group, _STATISTICS_BATCH_SIZE, strict=False)
        ]
        symbols, labels = self._encode_batches(core, batches)
        values = to_values(symbols)
        membership = F.one_hot(labels, len(task.labels)).T.float()
        task.class_means.copy_(membership @ values / membership.sum(1, keepdim=True).clamp_min(1))
        variances, vectors = compute_eigenbasis(values - task.class_means[labels])
        task.class_covariance_root.copy_((vectors * variances.clamp_min(0).sqrt()).T)


class SentimentTraining(ExtensibleLabelTraining):
    reconstruction_weight = 0.5

    def initialize_from_data(self, examples: list[Example], rng: np.random.Generator) -> None:
        self.task.pooled_encoder.fit_standardization([example["features"] for example in examples])


class ClassificationTraining(ExtensibleLabelTraining):
    reconstruction_weight = 8.0

    def initialize_from_data(self, examples: list[Example], rng: np.random.Generator) -> None:
        """Initialize the code as the features' principal components."""
        encoder = self.task.pooled_encoder
        summaries = encoder.fit_standardization([example["features"] for example in examples])
        encoder.set_projection(compute_principal_axes(summaries, 2 * self.task.max_symbol_count))


def sample_channel_outputs(symbols: Tensor, rates: Rates, rng: np.random.Generator) -> Iterator[Received]:
    """Yield the AWGN channel's output for `symbols` of the highest rate: each at a random rate, with an SNR per row."""
    from semlink.radio.channel import Channel  # It loads Numba (80 MB), which inference does not need.

    for _ in range(_CALIBRATION_DRAW_COUNT):
        signal = normalize_power(symbols[:, : int(rates.sample_training_rate(rng))])
        snr_db = rng.uniform(*TRAINING_SNR_RANGE_DB, len(symbols))
        yield Channel()(signal, torch.from_numpy(snr_db), seed=int(rng.integers(2**32)))
