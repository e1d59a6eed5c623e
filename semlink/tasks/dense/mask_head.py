"""The semantic segmentation head and its loss."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from semlink.tasks.base import VOID, Result, Sample, Shape
from semlink.tasks.dense.head import DenseHead
from semlink.tasks.dense.layers import UPSAMPLING_FACTOR
from semlink.tasks.dense.mask_metric import MaskMetric, resize_mask

# The head's resolution is 96 × 96, so bilinear interpolation beyond this many pixels per side adds no accuracy.
_MAX_INTERPOLATED_SIDE = 1024


class MaskHead(DenseHead):
    """For each patch, every class's logits at 4 × 4 positions."""

    def __init__(self, classes: tuple[str, ...], metric: MaskMetric | None = None) -> None:
        self.classes = classes
        self.metric = metric or MaskMetric(len(classes))

    def get_output_size(self, labels: Sequence[str]) -> int:
        return len(labels) * UPSAMPLING_FACTOR**2

    def build_target(self, sample: Sample) -> Tensor:
        return resize_mask(sample)

    def compute_patch_weights(self, targets: Tensor) -> Tensor:
        return F.avg_pool2d(_compute_class_weights(targets, exponent=0.7)[targets.long()], UPSAMPLING_FACTOR)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return compute_mask_loss(_arrange_logits(outputs), targets)

    def render_outputs(self, outputs: Tensor, shape: Shape) -> Tensor:
        """Return the class indices, [batch, height, width]. One class is upsampled at a time, to bound memory."""
        interpolated_shape = [min(side, _MAX_INTERPOLATED_SIDE) for side in shape]
        max_logits = outputs.new_full((len(outputs), *interpolated_shape), -torch.inf, dtype=torch.float32)
        class_indices = torch.zeros_like(max_logits, dtype=torch.uint8)
        for class_index, class_logits in enumerate(_arrange_logits(outputs).split(1, 1)):
            logits = F.interpolate(class_logits.contiguous(), interpolated_shape, mode="bilinear")[:, 0]
            class_indices.masked_fill_(logits > max_logits, class_index)
            torch.maximum(max_logits, logits, out=max_logits)
        return F.interpolate(class_indices[:, None], shape, mode="nearest-exact")[:, 0]

    def build_result(self, output: Tensor, labels: Sequence[str]) -> Result:
        return {"mask": Image.fromarray(output.cpu().numpy()), "classes": list(labels)}


def compute_mask_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the class-weighted cross-entropy plus the soft IoU loss, for `logits` of [batch, classes, 96, 96]."""
    is_labeled = targets != VOID
    class_count = logits.shape[1]
    log_probabilities = logits.permute(0, 2, 3, 1)[is_labeled].log_softmax(1)
    class_indices = targets[is_labeled].long()
    log_likelihoods = log_probabilities.gather(1, class_indices[:, None])[:, 0]
    areas = class_indices.bincount(minlength=class_count)
    intersections = log_likelihoods.new_zeros(class_count).index_add(0, class_indices, log_likelihoods.exp())
    iou_losses = (1 - intersections / (log_probabilities.exp().sum(0) + areas - intersections + 1)) * (areas > 0)
    pixel_weights = _compute_class_weights(targets, exponent=0.3)[class_indices]
    cross_entropy = -(log_likelihoods * pixel_weights).sum() / targets.numel()
    return cross_entropy + 1.5 * iou_losses.sum() / (areas > 0).sum().clamp_min(1)


def _arrange_logits(outputs: Tensor) -> Tensor:
    """Convert the head's outputs to [batch, classes, 96, 96]."""
    return F.pixel_shuffle(outputs.float().permute(0, 3, 1, 2), UPSAMPLING_FACTOR)


def _compute_class_weights(targets: Tensor, exponent: float) -> Tensor:
    """Return frequency^(−exponent) for each class index, scaled to a mean of 1 over the pixels."""
    frequencies = targets.flatten().bincount(minlength=VOID + 1) / targets.numel()
    weights = (frequencies + 0.005) ** -exponent
    weights[VOID] = 0
    return weights / (weights @ frequencies).clamp_min(1e-6)
