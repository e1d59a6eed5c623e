"""The classification head: its loss, its result and its metric."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from semlink.tasks.base import Result, Sample
from semlink.tasks.heads import HeadSpec
from semlink.tasks.metrics import ChoiceMetric

TOP_LABEL_COUNT = 5
UNKNOWN_LABEL_INDEX = -100  # The target for a label outside the vocabulary: `cross_entropy`'s `ignore_index`.
_SCORE_BIN_COUNT = 15


class LabelMetric(ChoiceMetric):
    """Accuracy and expected calibration error. `label_key` is the result's entry that holds the predicted label."""

    def __init__(self, label_key: str = "label") -> None:
        self.label_key = label_key

    def compute_sample_statistics(self, result: Result, sample: Sample) -> list[float]:
        """Return whether the label is correct, whether it has a score, and score − correctness in the score's bin."""
        is_correct = self.get_choice(result, sample).casefold() == sample.label.casefold()
        score = result.get("score")
        overconfidence = [0.0] * _SCORE_BIN_COUNT
        if score is not None:
            overconfidence[min(int(score * _SCORE_BIN_COUNT), _SCORE_BIN_COUNT - 1)] = score - is_correct
        return [is_correct, score is not None, *overconfidence]

    def compute_metrics(self, mean_statistics: np.ndarray) -> dict[str, float]:
        accuracy, scored_fraction, *overconfidence = mean_statistics
        metrics = {"accuracy": accuracy}
        if scored_fraction:
            metrics["calibration_error"] = np.abs(overconfidence).sum() / scored_fraction
        return metrics

    def fit_fallback_predictor(self, samples: Iterable[Sample]) -> Callable[[Sample], Result]:
        """Predict the most frequent label."""
        ((most_frequent_label, _),) = Counter(sample.label.casefold() for sample in samples).most_common(1)
        return lambda sample: self.build_result(most_frequent_label)

    def get_choice(self, result: Result, sample: Sample) -> str:
        return str(result[self.label_key])

    def build_result(self, answer: str) -> Result:
        return {self.label_key: answer}


class LabelHead(HeadSpec):
    """One logit for each label."""

    metric = LabelMetric()

    def get_output_size(self, labels: Sequence[str]) -> int:
        return len(labels)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return compute_cross_entropy(outputs, targets)

    def build_result(self, output: Tensor, labels: Sequence[str]) -> Result:
        return rank_labels(output, labels)


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy averaged over all rows, which is finite even if every target is unknown."""
    return F.cross_entropy(logits, targets, reduction="sum") / len(targets)


def rank_labels(logits: Tensor, labels: Sequence[str]) -> Result:
    """Return the most probable label with its probability, and as `top` the `TOP_LABEL_COUNT` most probable."""
    scores, indices = logits.softmax(-1).topk(min(TOP_LABEL_COUNT, len(labels)))
    top = [
        {"label": labels[index], "score": score} for score, index in zip(scores.tolist(), indices.tolist(), strict=True)
    ]
    return {**top[0], "top": top}
