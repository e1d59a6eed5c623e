"""Loads the model and the backbones on the backend that the settings select."""

import mmap
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save

from semlink.io.files import write_atomically
from semlink.io.tensor_file import parse_header
from semlink.layers.backbones import LANGUAGE, VISION, Backbones
from semlink.models.checkpoint import load_model
from semlink.models.unified import UnifiedModel
from semlink.runtime.backends import attach_backend, uses_openvino
from semlink.runtime.graph_cache import prepare_graph_directory
from semlink.settings import Settings

BACKBONES_DIGEST = VISION.sha256[:8] + LANGUAGE.sha256[:8]


def load_compiled_model(settings: Settings, path: Path | None = None) -> UnifiedModel:
    """Load the model file `path`, by default `settings.model`. Its graphs are compiled on first use."""
    model = load_model(path or settings.model)
    # Hashing later would delay a request, and would make every page of the mapped weights resident.
    for task_name in model.tasks:
        model.get_task_digest(task_name)
    if uses_openvino(settings):
        _map_weights(model, prepare_graph_directory(settings, model.digest) / "float32.safetensors")
    attach_backend(model, settings, model.digest)
    return model


def load_compiled_backbones(settings: Settings, backbones: Backbones | None = None) -> Backbones:
    """Attach the backend to `backbones`, by default new ones from `settings.backbones`."""
    backbones = backbones or Backbones(settings.backbones)
    attach_backend(backbones, settings, BACKBONES_DIGEST)
    return backbones


def _map_weights(model: UnifiedModel, path: Path) -> None:
    """Back the weights with a file. The graphs have their own copies, so most pages never become resident."""
    tensors = model.state_dict()
    expected_data = save(tensors)
    with suppress(OSError):
        if not path.exists() or path.read_bytes() != expected_data:
            write_atomically(path, expected_data)
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        # safetensors' own loader touches the pages of every tensor.
        header, data_offset = parse_header(expected_data)
        for name, tensor in tensors.items():
            if tensor.numel():
                offset = data_offset + header[name]["data_offsets"][0]
                values = torch.frombuffer(mapping, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
                tensors[name] = values.view_as(tensor)
        model.load_state_dict(tensors, assign=True)
