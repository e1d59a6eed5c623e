"""Training steps for the dense tasks."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor

from semlink.layers.shared import Core, Encoded
from semlink.layers.statistics import compute_eigenbasis
from semlink.radio.signal import Received
from semlink.tasks.base import Example
from semlink.tasks.dense.layers import PATCH_FEATURE_SIZE
from semlink.tasks.dense.mask_head import compute_mask_loss
from semlink.tasks.training import TaskTraining

if TYPE_CHECKING:
    from semlink.tasks.dense.base import DenseTask
    from semlink.tasks.dense.segmentation import MaskTask  # noqa: F401 (a base class's type argument)

_MAX_INITIALIZATION_IMAGE_COUNT = 256


class DenseTraining[TaskType: DenseTask](TaskTraining[TaskType]):
    """The decoder also learns to reconstruct each patch's principal backbone features, which components depend on."""

    reconstruction_weight: ClassVar[float] = 0.5

    def initialize_from_data(self, examples: list[Example], rng: np.random.Generator) -> None:
        """Initialize the projections as the whitened principal axes of the weighted patch features."""
        task = self.task
        indices = rng.choice(len(examples), min(len(examples), _MAX_INITIALIZATION_IMAGE_COUNT), replace=False)
        features = torch.stack([examples[index]["features"] for index in indices])
        targets = torch.stack([examples[index]["target"] for index in indices])
        patches = task.extract_patches(features).flatten(0, 2)
        weights = task.head_spec.compute_patch_weights(targets).flatten()[:, None] / len(patches)
        task.feature_mean.copy_((weights * patches).sum(0))
        variances, vectors = compute_eigenbasis(patches - task.feature_mean, weights)
        variances = variances.flip(0)
        axes = vectors.flip(1) * variances.clamp_min(1e-3 * variances[0]).rsqrt()
        task.reconstruction_axes.copy_(axes[:, : task.reconstruction_axes.shape[1]])
        task.patch_projection.weight.copy_(axes[:, :PATCH_FEATURE_SIZE].T)

    def compute_loss(self, core: Core, batch: Example, encoded: Encoded, received: Received, rate: float) -> Tensor:
        task = self.task
        head_input = task.compute_head_input(core, task.build_decoder_input(received))
        reconstruction = task.reconstruction_head(head_input)
        errors = (reconstruction - task.extract_patches(batch["features"]) @ task.reconstruction_axes).square().mean(-1)
        reconstruction_loss = (errors * task.head_spec.compute_patch_weights(batch["target"])).mean()
        head_loss = task.head_spec.compute_loss(task.head(head_input), batch["target"])
        return head_loss + self.reconstruction_weight * reconstruction_loss


class MaskTraining(DenseTraining["MaskTask"]):
    """Adds an auxiliary loss on the transmitter's detail features, which converge much faster with it."""

    def compute_loss(self, core: Core, batch: Example, encoded: Encoded, received: Received, rate: float) -> Tensor:
        loss = super().compute_loss(core, batch, encoded, received, rate)
        return loss + compute_mask_loss(self.task.auxiliary_head(encoded.detail), batch["target"])
