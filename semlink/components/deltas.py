"""Uniform 8-bit quantization of adapter weights, with one step size per tensor."""

import torch
from torch import Tensor

from semlink.components.adapter import AdapterWeights

STEP_SIZES_KEY = "steps"
_MAX_LEVEL = 127


def quantise(values: AdapterWeights) -> dict[str, Tensor]:
    """Return int8 levels by name, and under `STEP_SIZES_KEY` the step sizes in sorted name order."""
    names = sorted(values)
    step_sizes = torch.stack([values[name].abs().max().clamp_min(1e-12) / _MAX_LEVEL for name in names])
    levels = {
        name: (values[name] / step_size).round().to(torch.int8)
        for name, step_size in zip(names, step_sizes, strict=True)
    }
    return levels | {STEP_SIZES_KEY: step_sizes}


def dequantise(tensors: dict[str, Tensor]) -> AdapterWeights:
    """Invert `quantise`, up to the rounding error."""
    names = sorted(tensors.keys() - {STEP_SIZES_KEY})
    step_sizes = tensors[STEP_SIZES_KEY]
    return {name: tensors[name].float() * step_size for name, step_size in zip(names, step_sizes, strict=True)}
