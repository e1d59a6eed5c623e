"""Corpus BLEU and word error rate."""

from collections.abc import Callable, Iterable

import numpy as np

from semlink.tasks.base import Result, Sample
from semlink.tasks.metrics import Metric


class TextMetric(Metric):
    """Its libraries are imported on use, because they belong to an optional extra."""

    def compute_sample_statistics(self, result: Result, sample: Sample) -> list[float]:
        from rapidfuzz.distance import Levenshtein
        from sacrebleu import sentence_bleu

        bleu = sentence_bleu(result["text"], [sample.text])
        reference_words = sample.text.split()
        edit_count = Levenshtein.distance(result["text"].split(), reference_words)
        return [*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len, edit_count, len(reference_words)]

    def compute_metrics(self, mean_statistics: np.ndarray) -> dict[str, float]:
        from sacrebleu import BLEU

        # BLEU depends only on ratios of the corpus counts, so large multiples of their means can replace their sums.
        counts = [round(1e12 * mean) for mean in mean_statistics.tolist()]
        *ngram_counts, hypothesis_length, reference_length, edit_count, word_count = counts
        bleu = BLEU.compute_bleu(ngram_counts[:4], ngram_counts[4:], hypothesis_length, reference_length)
        return {"bleu": bleu.score / 100, "word_error_rate": edit_count / word_count}

    def fit_fallback_predictor(self, samples: Iterable[Sample]) -> Callable[[Sample], Result]:
        return lambda sample: {"text": ""}

    def predict_from_source(self, samples: list[Sample]) -> list[Result] | None:
        return [{"text": sample.text} for sample in samples]
