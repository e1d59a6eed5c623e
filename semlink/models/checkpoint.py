"""Saves and loads model files."""

from pathlib import Path

import torch
from torch import Tensor

from semlink.errors import InputError
from semlink.io.files import write_atomically
from semlink.io.tensor_file import pack_tensor_file, read_tensor_file
from semlink.models.identity import get_stored_tensors
from semlink.models.migration import migrate_tensor_name
from semlink.models.unified import ModelMetadata, UnifiedModel

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
SHIPPED_MODEL_PATH = WEIGHTS_DIRECTORY / "u-deepsc.safetensors"


def save_model(model: UnifiedModel, path: Path) -> None:
    """Write `model` in half precision, in the latest format."""
    write_atomically(path, pack_tensor_file(model.get_metadata(), get_stored_tensors(model)))


def load_model(path: Path | None = None) -> UnifiedModel:
    """Load a model file, by default the shipped one, frozen and in evaluation mode."""
    path = path or SHIPPED_MODEL_PATH
    metadata, tensors, digest = read_tensor_file(path, ModelMetadata)
    model = restore_model(metadata, tensors, str(path))
    model.digest = digest
    return model.eval().requires_grad_(False)


def restore_model(metadata: ModelMetadata, tensors: dict[str, Tensor], source_name: str) -> UnifiedModel:
    """Build a trainable model from the contents of the file `source_name`, which may be in an older format."""
    with torch.random.fork_rng():  # Initializing the layers must not advance the caller's generator.
        model = UnifiedModel(metadata)
    if metadata.format == 1:
        tensors = {migrate_tensor_name(model, name): tensor for name, tensor in tensors.items()}
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"the tensors in {source_name} do not match its metadata: {error}") from error
    return model
