"""The metric of image retrieval."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from semlink.tasks.base import Result, Sample
from semlink.tasks.metrics import ChoiceMetric


class RetrievalMetric(ChoiceMetric):
    """Recall@1. A data set's ids have the form LABEL/NAME, and the query itself is excluded from the matches."""

    def compute_sample_statistics(self, result: Result, sample: Sample) -> list[float]:
        match_id = self.get_choice(result, sample)
        has_same_label = _get_label(match_id).casefold() == _get_label(sample.id).casefold()
        return [match_id != sample.id and has_same_label]

    def compute_metrics(self, mean_statistics: np.ndarray) -> dict[str, float]:
        return {"recall@1": mean_statistics[0]}

    def fit_fallback_predictor(self, samples: Iterable[Sample]) -> Callable[[Sample], Result]:
        """Predict an image with the most frequent label."""
        ((most_frequent_label, _),) = Counter(_get_label(sample.id) for sample in samples).most_common(1)
        return lambda sample: self.build_result(f"{most_frequent_label}/")

    def get_choice(self, result: Result, sample: Sample) -> str:
        return next((match["id"] for match in result["matches"] if match["id"] != sample.id), sample.id)

    def build_result(self, answer: str) -> Result:
        return {"matches": [{"id": answer}]}


def _get_label(image_id: str) -> str:
    return image_id.rpartition("/")[0]
