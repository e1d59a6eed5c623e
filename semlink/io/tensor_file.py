"""The container of every weights file: safetensors, with versioned JSON metadata and a digest of both."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from semlink.errors import InputError
from semlink.io.files import read_file
from semlink.utils.validation import validate_model

_HEADER_LENGTH_BYTES = 8


class VersionedMetadata(BaseModel):
    """A file's metadata. Each type of file has its own format version, which is the default of `format`."""

    format: int = 1

    @classmethod
    def get_latest_format(cls) -> int:
        return int(cls.model_fields["format"].default)


class TensorFile[Metadata: VersionedMetadata](NamedTuple):
    metadata: Metadata
    tensors: dict[str, Tensor]
    digest: str


def pack_tensor_file(metadata: VersionedMetadata, tensors: dict[str, Tensor]) -> bytes:
    metadata_json = metadata.model_dump_json()
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return save(tensors, {"semlink": metadata_json, "digest": compute_digest(metadata_json, tensors)})


def unpack_tensor_file[Metadata: VersionedMetadata](
    data: bytes, metadata_class: type[Metadata], name: str
) -> TensorFile[Metadata]:
    """Parse and verify a file in any format up to the latest, without migrating it. Errors refer to it as `name`."""
    try:
        tensors = load(data)
        header_metadata = parse_header(data)[0]["__metadata__"]
        metadata_json = header_metadata["semlink"]
        digest = header_metadata["digest"]
        fields = json.loads(metadata_json)
        version = fields["format"]
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        message = f"{name} is truncated, or is not a file that semlink wrote ({error})"
        raise InputError(message, code="corrupt_file") from error
    latest_version = metadata_class.get_latest_format()
    if version not in range(1, latest_version + 1):
        message = (
            f"{name} has format {version}, and this semlink reads the expected type of file up to format "
            f"{latest_version}: check the file's type, or upgrade semlink"
        )
        raise InputError(message, code="unsupported_format")
    if compute_digest(metadata_json, tensors) != digest:
        raise InputError(f"{name} is corrupt: its contents do not match its digest", code="corrupt_file")
    try:
        return TensorFile(validate_model(metadata_class, fields), tensors, digest)
    except InputError as error:
        raise InputError(f"{name} is another type of semlink file: {error}", code="wrong_file_type") from None


def read_tensor_file[Metadata: VersionedMetadata](path: Path, metadata_class: type[Metadata]) -> TensorFile[Metadata]:
    return unpack_tensor_file(read_file(path), metadata_class, str(path))


def parse_header(data: bytes) -> tuple[dict[str, Any], int]:
    """Return the JSON header of a safetensors file, and the offset of its tensor data.

    The safetensors library exposes no offsets, and exposes metadata only for files on disk.
    """
    data_offset = _HEADER_LENGTH_BYTES + int.from_bytes(data[:_HEADER_LENGTH_BYTES], "little")
    return json.loads(data[_HEADER_LENGTH_BYTES:data_offset]), data_offset


def compute_digest(metadata_json: str, tensors: Mapping[str, Tensor]) -> str:
    """Hash the metadata, then each tensor's name, dtype, shape and values. safetensors' own bytes are not stable."""
    digest = hashlib.sha256(metadata_json.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return f"sha256:{digest.hexdigest()}"
