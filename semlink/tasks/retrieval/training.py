"""Training steps for image retrieval."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.layers.shared import Architecture, Core, Encoded
from semlink.layers.statistics import compute_eigenbasis
from semlink.radio.signal import Received, normalize_power, to_symbols
from semlink.tasks.base import Example, Vocabulary
from semlink.tasks.pooled import compute_principal_axes
from semlink.tasks.training import TaskTraining

if TYPE_CHECKING:
    from semlink.tasks.retrieval.task import RetrievalTask  # noqa: F401 (a base class's type argument)

_TRIPLET_MARGIN = 0.1
_TEMPERATURE = 0.05
_WHITENING_RIDGE = 0.15


class RetrievalTraining(TaskTraining["RetrievalTask"]):
    """Metric learning from class labels."""

    @classmethod
    def build_vocabulary(cls, architecture: Architecture, texts: Sequence[str], labels: Sequence[str]) -> Vocabulary:
        return {"training_classes": sorted(set(labels))}

    def initialize_from_data(self, examples: list[Example], rng: np.random.Generator) -> None:
        """Whiten the within-class variation, such as pose and color, and use the principal components of the result."""
        encoder = self.task.pooled_encoder
        summaries = encoder.fit_standardization([example["features"] for example in examples])
        labels = torch.stack([example["label"] for example in examples])
        summaries_by_class = (summaries[labels == label] for label in labels.unique())
        variances, vectors = compute_eigenbasis(torch.cat([rows - rows.mean(0) for rows in summaries_by_class]))
        whitening = vectors * (variances + _WHITENING_RIDGE).rsqrt()
        axes = compute_principal_axes(summaries @ whitening, 2 * self.task.max_symbol_count)
        encoder.set_projection(whitening @ axes)

    def compute_loss(self, core: Core, batch: Example, encoded: Encoded, received: Received, rate: float) -> Tensor:
        """Return the smoothed triplet loss max(d(a, p) − d(a, n) + m, 0). Only the anchors a are noisy."""
        task = self.task
        noiseless = Received.from_noiseless(normalize_power(to_symbols(encoded.values)))
        gallery_embeddings = task.decode(core, noiseless, task.max_symbol_count, ())
        distances = 1 - task.decode(core, received, rate, ()) @ gallery_embeddings.T
        is_same_class = batch["label"][:, None] == batch["label"]
        negative_logits = (-distances / _TEMPERATURE).masked_fill(is_same_class, -1e4)
        nearest_negative = -_TEMPERATURE * negative_logits.logsumexp(1, keepdim=True)
        is_positive = is_same_class & ~torch.eye(len(is_same_class), dtype=torch.bool, device=is_same_class.device)
        violations = F.softplus((distances - nearest_negative + _TRIPLET_MARGIN) / _TEMPERATURE)
        return (violations * is_positive).sum() / is_positive.sum().clamp_min(1)
