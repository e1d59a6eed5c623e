"""The prediction with which a lost message is scored."""

from collections.abc import Callable, Iterable

from semlink.data.dataset import TaskDataset
from semlink.evaluation.checkpoint import hash_samples
from semlink.tasks.base import Result, Sample, Task

MAX_FALLBACK_SAMPLE_COUNT = 1000


class FallbackPredictor:
    """Fits the metric's fallback predictor to `dataset` on first use.

    A label predictor is fitted to the whole data set. Any other is cross-fitted on two folds, so that no sample
    contributes to its own prediction.
    """

    def __init__(self, result_class: type[Task], dataset: TaskDataset) -> None:
        self._metric = result_class.metric
        self._is_cross_fitted = result_class.target_field != "label"
        self._dataset = dataset
        self._predictors_by_fold: dict[int | None, Callable[[Sample], Result]] = {}

    def predict_result(self, sample: Sample) -> Result:
        fold = _assign_fold(sample) if self._is_cross_fitted else None
        if fold not in self._predictors_by_fold:
            self._predictors_by_fold[fold] = self._metric.fit_fallback_predictor(self._select_samples(fold))
        return self._predictors_by_fold[fold](sample)

    def _select_samples(self, excluded_fold: int | None) -> Iterable[Sample]:
        if excluded_fold is None:
            return self._dataset
        samples = self._dataset.sample_rows(MAX_FALLBACK_SAMPLE_COUNT)
        return (sample for sample in samples if _assign_fold(sample) != excluded_fold)


def _assign_fold(sample: Sample) -> int:
    """The fold depends only on the inputs, so duplicates are in the same fold."""
    return int(hash_samples([Sample(text=sample.text, image=sample.image)]), 16) % 2
