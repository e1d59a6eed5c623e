"""The interface of a head with one output vector for each patch."""

from abc import abstractmethod

from torch import Tensor

from semlink.tasks.base import Sample
from semlink.tasks.dense.layers import PATCH_GRID_SIDE
from semlink.tasks.heads import HeadSpec


class DenseHead(HeadSpec):
    """Its outputs are [batch, 24, 24, output size]."""

    @abstractmethod
    def build_target(self, sample: Sample) -> Tensor:
        """Convert a sample's ground truth to the target of `compute_loss`."""

    def compute_patch_weights(self, targets: Tensor) -> Tensor:
        """Return each patch's weight in the feature reconstruction loss, [batch, 24, 24], with mean 1."""
        return targets.new_ones(len(targets), PATCH_GRID_SIDE, PATCH_GRID_SIDE)
