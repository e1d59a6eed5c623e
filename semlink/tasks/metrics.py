"""The interface for scoring a task's results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import numpy as np
from PIL import Image

from semlink.tasks.base import Result, Sample


class Metric(ABC):
    """Scores results against ground truth. It needs no model, so it also scores baselines and remote receivers."""

    @abstractmethod
    def compute_sample_statistics(self, result: Result, sample: Sample) -> list[float]:
        """Return one message's contribution to the metrics, as a vector of constant length."""

    @abstractmethod
    def compute_metrics(self, mean_statistics: np.ndarray) -> dict[str, float]:
        """Return the metrics, the main one first, from the mean of the sample statistics over a data set."""

    @abstractmethod
    def fit_fallback_predictor(self, samples: Iterable[Sample]) -> Callable[[Sample], Result]:
        """Return the best predictor for a lost message, given the distribution of `samples` and the source's shape."""

    def predict_from_source(self, samples: list[Sample]) -> list[Result] | None:
        """Return the results of a receiver that has `samples` themselves, or None if that requires a model."""
        return None

    def normalize_mask(self, mask: Image.Image) -> Image.Image:
        """Convert a data set's mask to this metric's class indices and `VOID`."""
        return mask


class ChoiceMetric(Metric):
    """A metric for results that select one answer from a finite set."""

    @abstractmethod
    def get_choice(self, result: Result, sample: Sample) -> str:
        """Return the answer in `result` that is scored."""

    @abstractmethod
    def build_result(self, answer: str) -> Result:
        """Return a result that selects `answer`."""
