"""Initialization and loss of the text task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from semlink.layers.shared import Architecture, Core, Encoded
from semlink.radio.signal import Received
from semlink.tasks.base import Example, Vocabulary
from semlink.tasks.text.codebook import design_codebook, train_tokenizer
from semlink.tasks.text.decoding import build_shortlist, compute_evidence
from semlink.tasks.text.language_model_fitting import fit_bigram_model
from semlink.tasks.training import TaskTraining

if TYPE_CHECKING:
    from semlink.tasks.text.task import TextTask  # noqa: F401


class TextTraining(TaskTraining["TextTask"]):
    @classmethod
    def build_vocabulary(cls, architecture: Architecture, texts: Sequence[str], labels: Sequence[str]) -> Vocabulary:
        return {"tokenizer": train_tokenizer(texts, architecture.text_tokens)}

    def initialize_from_data(self, examples: list[Example], rng: np.random.Generator) -> None:
        """Fit the unigram prior, the codebook and the bigram model."""
        sentences = [example["ids"] for example in examples]
        counts = torch.cat(sentences).bincount(minlength=len(self.task.codebook)) + 1.0
        prior = counts / counts.sum()
        self.task.log_prior.copy_(prior.log())
        self.task.codebook.copy_(design_codebook(prior, self.task.rates, rng))
        fit_bigram_model(self.task.language_model, sentences)

    def compute_loss(self, core: Core, batch: Example, encoded: Encoded, received: Received, rate: float) -> Tensor:
        """Return the cross-entropy over each position's shortlist. It is zero where that lacks the correct token."""
        evidence = compute_evidence(received, int(rate))
        table = self.task.get_codeword_table(int(rate))
        shortlist = build_shortlist(
            self.task.language_model, self.task.find_candidates(evidence, table), evidence, table
        )
        log_probabilities = self.task.rescore_shortlist(core, *shortlist).log_softmax(-1)
        return -(log_probabilities * (shortlist.ids == batch["ids"][:, None, :, None])).sum(-1).mean()
