"""Designs the text task's tokenizer and channel codebook from a corpus."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from semlink.tasks.base import Rates
from semlink.utils.math import ceil_div

# The design point s = symbol count · SNR / 2, where codeword errors begin: 8 symbols at about 6 dB.
_DESIGN_EXPONENT = 18.0
_BATCH_SIZE = 1024
_EPOCH_COUNT = 100


def train_tokenizer(texts: Sequence[str], token_count: int) -> dict[str, Any]:
    """Return a byte-level BPE tokenizer as JSON. It round-trips any string.

    Tokens may span words ("of the "), because few long codewords tolerate more noise than many short ones.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=token_count,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=24,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return dict(json.loads(tokenizer.to_str()))


def design_codebook(prior: Tensor, rates: Rates, rng: np.random.Generator) -> Tensor:
    """Return real codewords, [token_count, 2 · highest rate], whose prefixes are far apart on the sphere.

    It minimizes the Bhattacharyya bound Σ √(p_i p_j) exp(−s (1 − cos θ_ij)), which separates frequent tokens most.
    """
    token_count = len(prior)
    codebook = torch.randn(token_count, 2 * int(rates.highest), requires_grad=True)
    step_count = _EPOCH_COUNT * ceil_div(token_count, _BATCH_SIZE)
    optimizer = torch.optim.Adam([codebook], 0.1, betas=(0.9, 0.99))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.02, step_count)
    weights = (prior + 0.2 / token_count).sqrt()
    for _ in range(step_count):
        rate = int(rates.sample_training_rate(rng))
        rows = torch.randperm(token_count)[:_BATCH_SIZE]
        with torch.enable_grad():
            directions = F.normalize(codebook[:, : 2 * rate], dim=1)
        detached = directions.detach()
        pairwise_errors = (_DESIGN_EXPONENT * detached[rows] @ detached.T).sub_(_DESIGN_EXPONENT).exp_()
        pairwise_errors[torch.arange(len(rows)), rows] = 0
        # The bound is symmetric, so its terms for the sampled rows give a gradient for every codeword.
        gradient = weights[:, None] * (pairwise_errors.T @ (weights[rows, None] * detached[rows]))
        rate_weight = 1.0 if rate == rates.default else 0.2
        directions.backward(rate_weight * token_count * gradient / (weights[rows] @ pairwise_errors @ weights))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return codebook.detach() / codebook.detach().square().mean(1, keepdim=True).sqrt()
