"""Temperature scaling conditioned on the symbol count and SNR, so that a score is the probability of being correct."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.radio.signal import Received

CALIBRATION_TERM_COUNT = 5
_L2_PENALTY = 20  # Divided by the sample count, so it matters only for small validation sets.


def compute_inverse_temperature(received: Received, weights: Tensor) -> Tensor:
    """Return the factor for the logits, [batch, 1]. It is 1 if `weights` is zero."""
    return (_compute_terms(received) @ weights).exp()[:, None]


def fit_calibration_weights(
    compute_logits: Callable[[Received], Tensor], batches: Iterable[tuple[Received, Tensor]]
) -> Tensor:
    """Return the weights that minimize the cross-entropy between the top score and whether its label is correct.

    `batches` yields held-out received signals with their labels.
    """
    with torch.no_grad():
        outputs = [(compute_logits(received), _compute_terms(received), labels) for received, labels in batches]
    logits, terms, labels = (torch.cat(tensors) for tensors in zip(*outputs, strict=True))
    is_correct = (logits.argmax(1) == labels).float()
    weights = torch.zeros(CALIBRATION_TERM_COUNT, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=15, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        scores = (logits * (terms @ weights).exp()[:, None]).softmax(1).amax(1).clamp(1e-6, 1 - 1e-6)
        loss = F.binary_cross_entropy(scores, is_correct) + _L2_PENALTY * weights.square().sum() / len(is_correct)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weights.detach()


def _compute_terms(received: Received) -> Tensor:
    """Return the regressors of the log inverse temperature, [batch, CALIBRATION_TERM_COUNT]."""
    mmse = (1 / (1 + received.snr)).mean(1)
    log_length = torch.full_like(mmse, received.snr.shape[1] / 16).log() / 2
    return torch.stack([torch.ones_like(mmse), mmse, mmse * mmse, log_length, mmse * log_length], 1)
