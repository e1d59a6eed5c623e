"""The building blocks of both encoders and the decoder."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.runtime.compile import is_exporting
from semlink.runtime.precision import ExplicitAutocast, has_bfloat16

type Window = tuple[int, int]

IMAGE_WINDOW: Window = (3, 3)
TEXT_WINDOW: Window = (1, 9)
_WINDOWS = (IMAGE_WINDOW, TEXT_WINDOW)
_TAP_COUNT = 9


class TransformerLayer(nn.Module):
    """Pre-norm token mixing and a gated MLP. Each task scales both residual branches with its `gates`, [2, width].

    Without a window, `tokens` is [batch, token_count, width], and the mixing is full self-attention. With one, it is
    [batch, rows, columns, width], and the mixing is a gated depthwise convolution, (1 + q) Σ_j w_j v_j over the nine
    neighbors j, which takes time linear in the input size.
    """

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(2 * width, width, bias=False)
        self.taps = nn.Parameter(0.2 * torch.randn(len(_WINDOWS), width, _TAP_COUNT))

    def forward(self, tokens: Tensor, gates: Tensor, window: Window | None = None) -> Tensor:
        with mixed_precision(self, tokens, exported=False):
            normalized = rms_norm(tokens)
            query = self.query(normalized)
            value = self.value(normalized)
            if window is None:
                mixed = self._apply_attention(query, self.key(normalized), value)
            else:
                mixed = self._apply_convolution(value, window) * (1 + query)
            tokens = tokens + gates[0] * self.merge(mixed)
            hidden, mlp_gate = self.up(rms_norm(tokens)).split(self.down.in_features, -1)
            return tokens + gates[1] * self.down(hidden * F.silu(mlp_gate))

    def _apply_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        head_shape = (self.head_count, self.query.out_features // self.head_count)
        heads = [projection.unflatten(-1, head_shape).transpose(1, 2) for projection in (query, key, value)]
        return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

    def _apply_convolution(self, value: Tensor, window: Window) -> Tensor:
        kernel = self.taps[_WINDOWS.index(window)].view(-1, 1, *window)
        padding = [side // 2 for side in window]
        filtered = F.conv2d(value.permute(0, 3, 1, 2), kernel, padding=padding, groups=self.merge.in_features)
        return filtered.permute(0, 2, 3, 1)


class ResidualMlp(nn.Module):
    """A residual ReLU network: the part of a channel encoder or decoder that all tasks share."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, width)
        self.down = nn.Linear(width, width, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.down(F.relu(self.up(features)))


def create_zero_linear(input_size: int, output_size: int) -> nn.Linear:
    """Return a zero-initialized layer, so that training starts from the closed-form path that it is added to."""
    layer = nn.Linear(input_size, output_size)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def rms_norm(features: Tensor) -> Tensor:
    """Scale the last axis to a mean square of 1."""
    return features * (features.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


def mixed_precision(module: nn.Module, inputs: Tensor, *, exported: bool = True) -> AbstractContextManager[object]:
    """Use bfloat16 on hardware that supports it: in training, and in exported graphs if `exported` is true."""
    if module.training and (inputs.is_cuda or has_bfloat16()):
        return torch.autocast(inputs.device.type, torch.bfloat16)
    if exported and is_exporting() and has_bfloat16():
        return ExplicitAutocast()
    return nullcontext()
