"""bfloat16 support on the CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_BFLOAT16_FUNCTIONS = (F.linear, F.conv2d, F.scaled_dot_product_attention, torch.matmul, Tensor.matmul)


@cache
def has_bfloat16() -> bool:
    """Return whether this CPU multiplies bfloat16 natively. Emulated bfloat16 is slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class ExplicitAutocast(TorchFunctionMode):
    """Casts the operands of matrix products and convolutions to bfloat16, as `torch.autocast` does on a CPU.

    torch.export records these casts. It records `torch.autocast` as a subgraph, which OpenVINO fails to convert or
    runs in float32.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _BFLOAT16_FUNCTIONS:
            args = tuple(map(_cast_to_bfloat16, args))
            kwargs = {name: _cast_to_bfloat16(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _cast_to_bfloat16(value: Any) -> Any:
    return value.to(torch.bfloat16) if isinstance(value, Tensor) and value.dtype == torch.float32 else value
