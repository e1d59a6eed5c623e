"""Training steps for visual question answering."""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F

from semlink.radio.settings import TRAINING_SNR_RANGE_DB
from semlink.radio.signal import normalize_power, to_symbols
from semlink.tasks.base import Example
from semlink.tasks.label_training import LabelTraining
from semlink.tasks.pooled import compute_principal_axes
from semlink.tasks.vqa.ensemble import MEMBER_COUNT

if TYPE_CHECKING:
    from semlink.tasks.vqa.task import (
        BaseVqaTask,
        VqaTask,  # noqa: F401 (a base class's type argument)
    )

_ENSEMBLE_EPOCH_COUNT = 21
_ENSEMBLE_BATCH_SIZE = 256


class BaseVqaTraining[TaskType: BaseVqaTask](LabelTraining[TaskType]):
    """Pretrains the ensemble and the linear head, which bypass the Transformers."""

    max_label_count = 500

    def initialize_from_data(self, examples: list[Example], rng: np.random.Generator) -> None:
        """Train each member on its own batches. All share the linear head, so their codes can be averaged."""
        from semlink.radio.channel import Channel  # It loads Numba (80 MB), which inference does not need.

        task = self.task
        task.question_encoder.fit_standardization([example["question"] for example in examples])
        batches = ({key: example[key][None] for key in task.feature_keys} for example in examples)
        features = torch.cat([task.build_ensemble_features(batch) for batch in batches])
        labels = torch.stack([example["label"] for example in examples])
        task.linear_head.bias.copy_((labels[labels >= 0].bincount() / len(labels)).log())

        step_count = max(1, _ENSEMBLE_EPOCH_COUNT * len(labels) // _ENSEMBLE_BATCH_SIZE)
        channel = Channel()
        optimizer = torch.optim.AdamW(task.parameters(), lr=4e-3, weight_decay=0.05, fused=True)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, step_count)
        for _ in range(step_count):
            indices = torch.randint(len(labels), (MEMBER_COUNT, _ENSEMBLE_BATCH_SIZE))
            with torch.enable_grad():
                symbols = to_symbols(task.ensemble(features[indices]).flatten(0, 1))
                signal = normalize_power(symbols[:, : int(task.rates.sample_training_rate(rng))])
                received = channel(signal, torch.empty(len(signal)).uniform_(*TRAINING_SNR_RANGE_DB))
                logits = task.linear_head(task.build_decoder_input(received))
                F.cross_entropy(logits, labels[indices.flatten()]).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


class VqaTraining(BaseVqaTraining["VqaTask"]):
    """Also fits the projections of the ensemble's image features."""

    def initialize_from_data(self, examples: list[Example], rng: np.random.Generator) -> None:
        task = self.task
        summaries = task.image_encoder.fit_standardization([example["image"] for example in examples])
        task.image_axes.copy_(compute_principal_axes(summaries, task.image_axes.shape[1]))
        histograms = torch.stack([example["colors"] for example in examples])
        task.color_mean.copy_(histograms.mean(0))
        task.color_axes.copy_(0.7 * compute_principal_axes(histograms - task.color_mean, task.color_axes.shape[1]))
        super().initialize_from_data(examples, rng)
