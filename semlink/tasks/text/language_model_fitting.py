"""Estimates a `BigramModel` from a corpus, with absolute discounting and a low-rank backoff distribution."""

from typing import Any

import torch
from torch import Tensor

from semlink.tasks.text.language_model import COUNT_STEPS_PER_NAT, BigramModel

_DISCOUNT = 0.85
_PSEUDO_COUNT = 0.5
_STEP_COUNT = 80
_CHUNK_ROW_COUNT = 256


def fit_bigram_model(model: BigramModel, sentences: list[Tensor]) -> None:
    """Set every buffer of `model` from `sentences`, each a tensor of token ids."""
    boundary = torch.tensor([model.boundary_id])
    id_count = model.boundary_id + 1
    corpus = torch.cat([boundary, *(segment for ids in sentences for segment in (ids, boundary))])
    pairs, counts = (corpus[:-1] * id_count + corpus[1:]).unique(return_counts=True)
    previous_ids = pairs // id_count
    next_ids = pairs % id_count

    stored_count = min(len(model.successor_ids), int((counts > 1).sum()))
    stored = counts.argsort(descending=True, stable=True)[:stored_count].sort().values
    model.successor_counts.copy_(previous_ids[stored].bincount(minlength=id_count))
    model.successor_ids[:stored_count] = next_ids[stored].short()
    log_pair_counts = (counts[stored] - _DISCOUNT).log()
    model.pair_counts[:stored_count] = (log_pair_counts * COUNT_STEPS_PER_NAT).round().clamp(0, 255).byte()

    residual_counts = counts.float().index_fill(0, stored, _DISCOUNT)
    backoff_mass = previous_ids.bincount(residual_counts, id_count) + _PSEUDO_COUNT
    total_counts = previous_ids.bincount(counts.float(), id_count) + _PSEUDO_COUNT
    _fit_backoff(model, previous_ids, next_ids, residual_counts)
    chunks = model.previous_embeddings.split(_CHUNK_ROW_COUNT)
    log_normalizers = [torch.addmm(model.bias, chunk, model.next_embeddings.T).logsumexp(1) for chunk in chunks]
    model.log_backoff.copy_((backoff_mass / total_counts).log() - torch.cat(log_normalizers))
    model.log_count.copy_(total_counts.log())


def _fit_backoff(model: BigramModel, previous_ids: Tensor, next_ids: Tensor, residual_counts: Tensor) -> None:
    """Maximize the likelihood of `residual_counts` under the low-rank softmax, with full-batch gradient steps."""
    id_count = model.boundary_id + 1
    model.previous_embeddings.normal_(0, 0.1)
    model.next_embeddings.normal_(0, 0.1)
    model.bias.copy_((next_ids.bincount(residual_counts, id_count) + _PSEUDO_COUNT).log())
    backoff_mass = previous_ids.bincount(residual_counts, id_count)
    parameter_groups: list[dict[str, Any]] = [
        {"params": [model.previous_embeddings, model.next_embeddings]},
        {"params": [model.bias], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(parameter_groups, 0.08, betas=(0.8, 0.98), weight_decay=0.15)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 - 2 * step / _STEP_COUNT))
    for _ in range(_STEP_COUNT):
        previous_gradient = torch.zeros_like(model.previous_embeddings)
        next_gradient = torch.zeros_like(model.next_embeddings)
        bias_gradient = torch.zeros_like(model.bias)
        for start in range(0, id_count, _CHUNK_ROW_COUNT):
            rows = slice(start, start + _CHUNK_ROW_COUNT)
            pairs = slice(*torch.searchsorted(previous_ids, torch.tensor([rows.start, rows.stop])))
            logits = torch.addmm(model.bias, model.previous_embeddings[rows], model.next_embeddings.T)
            logit_gradient = logits.softmax(1).mul_(backoff_mass[rows, None])
            logit_gradient[previous_ids[pairs] - start, next_ids[pairs]] -= residual_counts[pairs]
            previous_gradient[rows] = logit_gradient @ model.next_embeddings
            next_gradient += logit_gradient.T @ model.previous_embeddings[rows]
            bias_gradient += logit_gradient.sum(0)
        model.previous_embeddings.grad = previous_gradient
        model.next_embeddings.grad = next_gradient
        model.bias.grad = bias_gradient
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
