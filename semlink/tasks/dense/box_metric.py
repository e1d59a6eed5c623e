"""Box overlap, and average precision as COCO defines it. A box is (x0, y0, x1, y1)."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from semlink.tasks.base import Result, Sample
from semlink.tasks.metrics import Metric

_SCORE_STEP_COUNT = 1000  # Scores are rounded to three decimals, so a histogram of them is exact.
_IOU_THRESHOLDS = {"ap50": 0.5, "ap75": 0.75}
_RECALL_LEVELS = np.linspace(0, 1, 101)


class AveragePrecisionMetric(Metric):
    """Average precision for one class, at IoU thresholds of 0.5 and 0.75."""

    def compute_sample_statistics(self, result: Result, sample: Sample) -> list[float]:
        """Return the ground-truth box count, then each threshold's true and false positives by descending score."""
        true_boxes = torch.from_numpy(sample.boxes).float()
        histograms = np.zeros((len(_IOU_THRESHOLDS), 2, _SCORE_STEP_COUNT + 1))
        for (true_positives, false_positives), threshold in zip(histograms, _IOU_THRESHOLDS.values(), strict=True):
            is_unmatched = torch.ones(len(true_boxes))
            for detection in result["boxes"]:
                ious = is_unmatched * compute_overlap(true_boxes, torch.tensor(detection["box"]))[0]
                score_bin = round(_SCORE_STEP_COUNT * (1 - detection["score"]))
                if (ious >= threshold).any():
                    is_unmatched[ious.argmax()] = 0
                    true_positives[score_bin] += 1
                else:
                    false_positives[score_bin] += 1
        return [len(true_boxes), *histograms.flatten().tolist()]

    def compute_metrics(self, mean_statistics: np.ndarray) -> dict[str, float]:
        """Return the mean, over 101 recall levels, of the highest precision at that recall or above."""
        true_box_count = max(mean_statistics[0], 1e-12)
        cumulative_counts = mean_statistics[1:].reshape(len(_IOU_THRESHOLDS), 2, -1).cumsum(-1)
        metrics = {}
        for name, (true_positives, false_positives) in zip(_IOU_THRESHOLDS, cumulative_counts, strict=True):
            precision = true_positives / np.maximum(true_positives + false_positives, 1e-12)
            interpolated_precision = np.maximum.accumulate(precision[::-1])[::-1]
            recall = true_positives / true_box_count + 1e-9
            metrics[name] = np.append(interpolated_precision, 0)[recall.searchsorted(_RECALL_LEVELS)].mean()
        return metrics

    def fit_fallback_predictor(self, samples: Iterable[Sample]) -> Callable[[Sample], Result]:
        return lambda sample: {"boxes": []}


def compute_overlap(first_boxes: Tensor, second_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU, and the generalized IoU's penalty: the fraction of the enclosing box outside the union."""
    first_min, first_max = first_boxes.chunk(2, -1)
    second_min, second_max = second_boxes.chunk(2, -1)
    intersection = _compute_area(first_min.maximum(second_min), first_max.minimum(second_max))
    union = (_compute_area(first_min, first_max) + _compute_area(second_min, second_max) - intersection).clamp_min(1e-9)
    iou = intersection / union
    enclosing_area = _compute_area(first_min.minimum(second_min), first_max.maximum(second_max)).clamp_min(1e-9)
    return iou, 1 - union / enclosing_area


def _compute_area(min_corner: Tensor, max_corner: Tensor) -> Tensor:
    sides = (max_corner - min_corner).clamp_min(0)
    return sides[..., 0] * sides[..., 1]
