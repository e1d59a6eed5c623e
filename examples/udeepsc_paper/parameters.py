"""The paper's Table II: the parameters that the unified model stores, against five single-task models."""

from collections.abc import Iterable

import torch
from torch import nn

from examples.udeepsc_paper.ablations import TASK_NAMES
from semlink.layers.backbones import Backbones
from semlink.models.checkpoint import load_model


def count_parameters() -> dict[str, dict[str, int]]:
    """A single-task model keeps only the encoders that it uses, and the decoder up to its exit layer."""
    model = load_model()
    decoder = model.core.decoder
    backbones = Backbones()
    trained_modules: dict[str, list[nn.Module]] = {}
    all_modules: dict[str, list[nn.Module]] = {}
    for task_name in TASK_NAMES:
        task = model.get_task(task_name)
        encoders = [model.core.get_submodule(modality) for modality in task.inputs]
        frozen_networks = [
            backbone.load_network(torch.device("cpu"))
            for backbone in (backbones.vision, backbones.language)
            if backbone.pin in task.backbones
        ]
        trained_modules[task_name] = [task, *encoders, decoder.channel_decoder, *decoder.layers[: task.exit_layer]]
        all_modules[task_name] = [*trained_modules[task_name], *frozen_networks]
    return {"trained": _count_per_model(trained_modules), "with backbones": _count_per_model(all_modules)}


def _count_per_model(modules_by_task: dict[str, list[nn.Module]]) -> dict[str, int]:
    single_task_counts = {name: _count_stored_values(modules) for name, modules in modules_by_task.items()}
    unified_count = _count_stored_values(module for modules in modules_by_task.values() for module in modules)
    return single_task_counts | {"five models": sum(single_task_counts.values()), "unified": unified_count}


def _count_stored_values(modules: Iterable[nn.Module]) -> int:
    """Count parameters and buffers. A module that occurs more than once is counted once."""
    return sum(tensor.numel() for module in set(modules) for tensor in module.state_dict().values())
