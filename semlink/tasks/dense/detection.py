"""Anchor-free person detection: each patch near a person's center predicts the box and its IoU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.tasks.base import Result, Sample, Shape
from semlink.tasks.dense.base import DenseTask
from semlink.tasks.dense.box_metric import AveragePrecisionMetric, compute_overlap
from semlink.tasks.dense.head import DenseHead
from semlink.tasks.dense.layers import PATCH_GRID_SIDE
from semlink.tasks.dense.segmentation import SegmentationTask

MIN_SCORE = 0.15
_NMS_IOU_THRESHOLD = 0.5
_CENTER_RADIUS = 0.3  # A patch is assigned to a box if it is within this fraction of the box's size from its center.
_PRIOR_BOX_SIZE = torch.tensor([0.2, 0.6])
_PRIOR_LOGIT = -3.0
_AXIS_CENTERS = (torch.arange(PATCH_GRID_SIDE) + 0.5) / PATCH_GRID_SIDE
_PATCH_CENTERS = torch.stack(torch.meshgrid(_AXIS_CENTERS, _AXIS_CENTERS, indexing="xy"), -1).flatten(0, 1)


class DetectionHead(DenseHead):
    """For each patch: a score's logit, the offset to the box's center, and the box's log size. Images span 0 to 1."""

    classes = ("person",)
    metric = AveragePrecisionMetric()

    def get_output_size(self, labels: Sequence[str]) -> int:
        return 5

    def build_target(self, sample: Sample) -> Tensor:
        """Return [patches, 5]: each patch's weight, which sums to 1 over each box's patches, and its nearest box."""
        assert sample.boxes is not None
        if not len(sample.boxes):
            return torch.zeros(len(_PATCH_CENTERS), 5)
        width, height = sample.get_image().size
        boxes = torch.from_numpy(sample.boxes / (width, height, width, height)).float()
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        radii = (_CENTER_RADIUS * (boxes[:, 2:] - boxes[:, :2])).clamp_min(0.6 / PATCH_GRID_SIDE)
        distances, box_indices = ((_PATCH_CENTERS[:, None] - centers) / radii).abs().amax(-1).min(1)
        is_assigned = (distances <= 1).float()
        weights = is_assigned / box_indices.bincount(is_assigned).clamp_min(1)[box_indices]
        return torch.cat([weights[:, None], boxes[box_indices]], 1)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the generalized IoU loss of the boxes, plus a quality focal loss with each box's IoU as its target."""
        logits, boxes = _decode_boxes(outputs)
        weights = targets[..., 0]
        iou, giou_penalty = compute_overlap(boxes, targets[..., 1:])
        is_assigned = weights > 0
        score_targets = iou.detach() * is_assigned
        cross_entropy = F.binary_cross_entropy_with_logits(logits, score_targets, reduction="none")
        focal_losses = cross_entropy * (logits.sigmoid() - score_targets).square()
        focal_loss = focal_losses.sum() / is_assigned.sum().clamp_min(1)
        return 2 * focal_loss + 2 * (weights * (1 - iou + giou_penalty)).sum() / weights.sum().clamp_min(1)

    def render_outputs(self, outputs: Tensor, shape: Shape) -> Tensor:
        """Return [batch, patches, 5]: each patch's score, and its box in pixels."""
        logits, boxes = _decode_boxes(outputs)
        height, width = shape
        pixel_boxes = boxes.clamp(0, 1) * torch.tensor([width, height, width, height])
        return torch.cat([logits.sigmoid()[..., None], pixel_boxes], -1)

    def build_result(self, output: Tensor, labels: Sequence[str]) -> Result:
        """Apply non-maximum suppression with box voting: each kept box is averaged with those that it suppresses."""
        detections = []
        candidates = output[output[:, 0] >= MIN_SCORE]
        while len(candidates):
            scores = candidates[:, 0]
            boxes = candidates[:, 1:]
            best_index = int(scores.argmax())
            iou, _ = compute_overlap(boxes, boxes[best_index])
            iou[best_index] = 1
            weights = (scores * iou * (iou > _NMS_IOU_THRESHOLD)) ** 2
            box = (weights[:, None] * boxes).sum(0) / weights.sum()
            coordinates = [round(coordinate, 1) for coordinate in box.tolist()]
            detections.append({"box": coordinates, "score": round(scores[best_index].item(), 3)})
            candidates = candidates[iou <= _NMS_IOU_THRESHOLD]
        return {"boxes": detections}


class DetectionTask(DenseTask):
    """Person detection. The shipped model lacks it: a component puts its head on the symbols of `segmentation`."""

    name = "detection"
    target_field = "boxes"
    rates = SegmentationTask.rates
    head_spec = DetectionHead()
    metric = head_spec.metric


def _decode_boxes(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores' logits, [batch, patches], and the boxes, [batch, patches, 4]."""
    logits, offsets, log_sizes = outputs.float().flatten(1, 2).split([1, 2, 2], -1)
    prior_size = _PRIOR_BOX_SIZE.to(log_sizes)
    centers = _PATCH_CENTERS.to(offsets) + offsets * prior_size / 4
    half_sizes = prior_size / 2 * (log_sizes / 2).clamp_max(3).exp()
    return logits[..., 0] + _PRIOR_LOGIT, torch.cat([centers - half_sizes, centers + half_sizes], -1)
