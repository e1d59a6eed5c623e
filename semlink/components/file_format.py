"""The .smc file: a component's metadata and its 8-bit adapter weights."""

import re
from pathlib import Path
from typing import cast

from torch import Tensor

from semlink.components.adapter import AdapterWeights, WeightShapes
from semlink.components.deltas import STEP_SIZES_KEY, dequantise, quantise
from semlink.components.metadata import ComponentMetadata
from semlink.errors import InputError, TooLargeError
from semlink.io.tensor_file import TensorFile, pack_tensor_file, unpack_tensor_file
from semlink.models.checkpoint import WEIGHTS_DIRECTORY
from semlink.schemas.basestation import ComponentSummary

MAX_COMPONENT_BYTES = 4 * 2**20
SUFFIX = ".smc"
# Format 1's names of two attributes of a stage. Both renames preserve the sorted order of the tensor names, in which
# analog symbols are sent, so a sender and a receiver need not agree on the format.
_FORMAT_1_RENAMES = {"port": "task_adapter", "look": "convolution"}
_STAGE_ATTRIBUTE_PATTERN = re.compile(r"((?:\d+\.)+)(\w+)(\..+)")

type ComponentFile = TensorFile[ComponentMetadata]


def pack_component(metadata: ComponentMetadata, weights: AdapterWeights) -> bytes:
    """Return a file of the latest format, whichever format `metadata` was read from."""
    metadata = metadata.model_copy(update={"format": ComponentMetadata.get_latest_format()})
    return pack_tensor_file(metadata, quantise(weights))


def unpack_component(file: bytes) -> ComponentFile:
    """Verify a file, and return its contents with the tensor names as stored."""
    if len(file) > MAX_COMPONENT_BYTES:
        raise TooLargeError(f"the component has {len(file):,} bytes, and the limit is {MAX_COMPONENT_BYTES:,}")
    return unpack_tensor_file(file, ComponentMetadata, "the component")


def decode_weights(contents: ComponentFile, expected_shapes: WeightShapes) -> AdapterWeights:
    """Return the dequantized weights under the current names. Raise InputError unless they have `expected_shapes`."""
    tensors = _migrate_format_1(contents.tensors) if contents.metadata.format == 1 else contents.tensors
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    if shapes != expected_shapes | {STEP_SIZES_KEY: (len(expected_shapes),)}:
        raise InputError(f"the tensor names or shapes in {contents.metadata.name} do not match its metadata")
    return dequantise(tensors)


def describe_component(file: bytes) -> ComponentSummary:
    metadata, tensors, digest = unpack_component(file)
    value_count = sum(tensor.numel() for name, tensor in tensors.items() if name != STEP_SIZES_KEY)
    summary = metadata.model_dump() | {"values": value_count, "bytes": len(file), "digest": digest}
    return cast(ComponentSummary, summary)


def list_shipped_components() -> dict[str, Path]:
    return {path.stem: path for path in sorted(WEIGHTS_DIRECTORY.glob(f"*{SUFFIX}"))}


def find_component(name_or_path: str) -> Path:
    return list_shipped_components().get(name_or_path, Path(name_or_path))


def _migrate_format_1(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    migrated_tensors = {}
    for name, tensor in tensors.items():
        if match := _STAGE_ATTRIBUTE_PATTERN.fullmatch(name):
            stage_path, attribute, parameter_path = match.groups()
            migrated_tensors[stage_path + _FORMAT_1_RENAMES.get(attribute, attribute) + parameter_path] = tensor
        else:
            migrated_tensors[name] = tensor
    return migrated_tensors
