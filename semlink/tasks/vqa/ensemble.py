"""An ensemble of small MLPs. The VQA data set is so small that their mean is more accurate than any member."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.layers.transformer import mixed_precision, rms_norm

MEMBER_COUNT = 6
_HIDDEN_SIZE = 256
_BOTTLENECK_SIZE = 64


class MlpEnsemble(nn.Module):
    """Maps [members, batch, question_size + image_size] to each member's code. The image gates the hidden units."""

    def __init__(self, question_size: int, image_size: int, value_count: int) -> None:
        super().__init__()
        self._question_size = question_size
        self.question_projection = _BatchedLinear(question_size, _HIDDEN_SIZE)
        self.output_projection = _BatchedLinear(_HIDDEN_SIZE, _BOTTLENECK_SIZE)
        self.image_projection = _BatchedLinear(image_size, _HIDDEN_SIZE) if image_size else None
        self.shared_projection = nn.Linear(_BOTTLENECK_SIZE, value_count)

    def forward(self, features: Tensor) -> Tensor:
        question_features = features[..., : self._question_size]
        image_features = features[..., self._question_size :]
        with mixed_precision(self, features, exported=False):
            hidden = F.gelu(self.question_projection(self._apply_dropout(question_features, 0.1)))
            if self.image_projection is not None:
                hidden = hidden * (1 + self.image_projection(self._apply_dropout(image_features, 0.5)))
            bottleneck = self.output_projection(self._apply_dropout(hidden, 0.3))
            return rms_norm(self.shared_projection(bottleneck).float())

    def _apply_dropout(self, values: Tensor, probability: float) -> Tensor:
        """Equivalent to `F.dropout`, but several times faster on a CPU."""
        if not self.training:
            return values
        return values * (torch.rand_like(values) > probability) / (1 - probability)


class _BatchedLinear(nn.Module):
    """One linear layer for each member."""

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(MEMBER_COUNT, input_size, output_size) / (3 * input_size) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(MEMBER_COUNT, 1, output_size))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = inputs @ self.weight
        return outputs + self.bias.to(outputs.dtype)
