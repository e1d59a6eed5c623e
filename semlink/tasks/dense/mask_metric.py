"""The metrics of semantic segmentation, and the conventions for ground-truth masks."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from semlink.errors import InputError
from semlink.tasks.base import VOID, Result, Sample
from semlink.tasks.dense.layers import DETAIL_SIDE
from semlink.tasks.metrics import Metric


class MaskMetric(Metric):
    """Mean IoU and pixel accuracy. A mask holds class indices, and `VOID` or `class_count` for ignored pixels."""

    def __init__(self, class_count: int) -> None:
        self.class_count = class_count

    def compute_sample_statistics(self, result: Result, sample: Sample) -> list[float]:
        """Return the flattened confusion matrix, with a row for each true class."""
        ground_truth = np.asarray(sample.mask)
        pair_indices = ground_truth.astype(np.uint16) * self.class_count + np.asarray(result["mask"])
        return np.bincount(pair_indices[ground_truth != VOID], minlength=self.class_count**2).astype(float).tolist()

    def compute_metrics(self, mean_statistics: np.ndarray) -> dict[str, float]:
        """The mean IoU excludes classes that are absent from the ground truth."""
        confusion = mean_statistics.reshape(self.class_count, -1)
        is_present = confusion.sum(1) > 0
        return {
            "miou": _compute_class_ious(confusion)[is_present].sum() / max(is_present.sum(), 1),
            "pixel_accuracy": confusion.trace() / max(confusion.sum(), 1e-12),
        }

    def fit_fallback_predictor(self, samples: Iterable[Sample]) -> Callable[[Sample], Result]:
        """Predict the most frequent class at each position."""
        masks = torch.stack([resize_mask(sample) for sample in samples] or [torch.zeros(1, 1)])
        class_counts = torch.stack([(masks == class_index).sum(0) for class_index in range(self.class_count)])
        mask = Image.fromarray(class_counts.argmax(0).byte().numpy())
        return lambda sample: {"mask": mask.resize(sample.get_image().size, Image.Resampling.NEAREST)}

    def normalize_mask(self, mask: Image.Image) -> Image.Image:
        values = np.asarray(mask)
        invalid_values = values[(values > self.class_count) & (values != VOID)]
        if invalid_values.size:
            raise InputError(
                f"a mask contains the value {invalid_values[0]}, but the task has the classes 0 to "
                f"{self.class_count - 1}, and {self.class_count} or {VOID} for ignored pixels"
            )
        return Image.fromarray(np.where(values == self.class_count, np.uint8(VOID), values))


class BinaryMaskMetric(MaskMetric):
    """Background and foreground. The main metric is the foreground's IoU."""

    def __init__(self) -> None:
        super().__init__(class_count=2)

    def compute_metrics(self, mean_statistics: np.ndarray) -> dict[str, float]:
        foreground_iou = _compute_class_ious(mean_statistics.reshape(2, 2))[1]
        return {"iou": foreground_iou} | super().compute_metrics(mean_statistics)

    def normalize_mask(self, mask: Image.Image) -> Image.Image:
        """The foreground is every instance id in an instance mask, or white in a possibly antialiased binary mask."""
        values = np.asarray(mask)
        intermediate_values = values[(values > 0) & (values < VOID)]
        is_instance_mask = intermediate_values.size and intermediate_values.max() < 128
        if is_instance_mask:
            return Image.fromarray(np.where(values == VOID, values, values > 0))
        return Image.fromarray(values // 128)


def resize_mask(sample: Sample) -> Tensor:
    """Return the sample's ground-truth mask at the head's resolution, [96, 96]."""
    mask = Image.fromarray(np.asarray(sample.mask)).resize((DETAIL_SIDE, DETAIL_SIDE), Image.Resampling.NEAREST)
    return torch.from_numpy(np.array(mask))


def _compute_class_ious(confusion: np.ndarray) -> np.ndarray:
    return confusion.diagonal() / np.maximum(confusion.sum(0) + confusion.sum(1) - confusion.diagonal(), 1e-12)
