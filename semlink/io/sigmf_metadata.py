"""Validates SigMF metadata. An invalid field that affects the samples is an error, and any other is dropped."""

import logging
import math
import re
from itertools import pairwise
from pathlib import Path
from typing import cast

from jsonschema.validators import validator_for
from sigmf import __specification__
from sigmf.schema import get_schema

from semlink.io.sigmf_types import SigmfFields, SigmfMetadata

# These describe how the input is stored, so they do not carry over to an output.
_STORAGE_FIELDS = {
    "core:collection",
    "core:dataset",
    "core:header_bytes",
    "core:metadata_only",
    "core:sha512",
    "core:trailing_bytes",
}
_SAMPLE_FIELDS = (_STORAGE_FIELDS - {"core:collection"}) | {
    "core:global_index",
    "core:num_channels",
    "core:offset",
    "core:sample_rate",
    "core:sample_start",
}
_DATATYPE = re.compile(r"(rf16|[cr](f(32|64)|[iu](8|16|32|64)))(_le|_be)?")
# Extensions that describe the samples, and do not change how they are read.
_SUPPORTED_EXTENSIONS = re.compile(r"semlink|adsb|antenna|capture_details|signal|spatial|traceability|wifi|ntia-.*")


def normalize_metadata(document: object, path: Path) -> SigmfMetadata:
    """Return metadata that passes the schema and has at least one capture, or raise `ValueError`."""
    if not isinstance(document, dict) or not isinstance(document.get("global"), dict):
        raise ValueError('its metadata has no top-level "global" object')
    fields = _remove_empty_fields(document["global"])
    fields["core:version"] = __specification__
    if not _DATATYPE.fullmatch(str(fields.get("core:datatype"))):
        raise ValueError(f"core:datatype is {fields.get('core:datatype')!r:.80}, not a sample format such as cf32_le")
    if isinstance(sample_rate := fields.get("core:sample_rate"), float) and math.isnan(sample_rate):
        raise ValueError("core:sample_rate is NaN")
    _check_extensions(fields.get("core:extensions"))
    dropped = [key for key in document if key not in ("global", "captures", "annotations")]
    metadata: SigmfMetadata = {
        "global": fields,
        "captures": _normalize_captures(document.get("captures") or [{}], fields.get("core:offset", 0), dropped),
        "annotations": _normalize_annotations(document.get("annotations") or [], dropped),
    }
    _drop_invalid_fields(metadata, dropped)
    metadata["captures"].sort(key=lambda capture: capture["core:sample_start"])
    if dropped:
        logging.getLogger(__name__).warning(f"ignoring invalid metadata in {path}: {', '.join(dropped[:10])}")
    return metadata


def get_capture_starts(metadata: SigmfMetadata) -> list[int]:
    """Return each capture's index in the dataset. Writers count `core:sample_start` from `core:offset`, or from 0."""
    starts = [capture["core:sample_start"] for capture in metadata["captures"]]
    offset = metadata["global"].get("core:offset", 0)
    return [start - offset for start in starts] if starts[0] >= offset else starts


def find_gaps(metadata: SigmfMetadata) -> dict[int, int]:
    """Return the number of samples that `core:global_index` reports as lost before each dataset index."""
    first_capture, *other_captures = metadata["captures"]
    captures = [{"core:global_index": first_capture["core:sample_start"]} | first_capture, *other_captures]
    shifts = [
        (start, capture["core:global_index"] - start)
        for start, capture in zip(get_capture_starts(metadata), captures, strict=True)
        if "core:global_index" in capture
    ]
    return {start: shift - previous for (_, previous), (start, shift) in pairwise(shifts) if shift != previous}


def remove_storage_fields(metadata: SigmfMetadata) -> SigmfMetadata:
    def filter_fields(fields: SigmfFields) -> SigmfFields:
        return {key: value for key, value in fields.items() if key not in _STORAGE_FIELDS}

    captures = [filter_fields(capture) for capture in metadata["captures"]]
    return metadata | {"global": filter_fields(metadata["global"]), "captures": captures}


def _remove_empty_fields(fields: SigmfFields) -> SigmfFields:
    return {key: value for key, value in fields.items() if value not in (None, "")}


def _check_extensions(extensions: object) -> None:
    for extension in extensions if isinstance(extensions, list) else []:
        match extension:
            case {"name": str(name), "optional": False} if not _SUPPORTED_EXTENSIONS.fullmatch(name):
                raise ValueError(f'core:extensions requires {name!r:.80} ("optional": false), which is not supported')


def _normalize_captures(captures: object, offset: object, dropped: list[str]) -> list[SigmfFields]:
    """SDRangel omits `core:sample_start`, and gives each capture's `core:length`."""
    if not isinstance(captures, list) or not all(isinstance(capture, dict) for capture in captures):
        raise ValueError('"captures" is not a list of objects')
    normalized = []
    next_start = offset
    for index, capture in enumerate(map(_remove_empty_fields, captures)):
        start = capture.get("core:sample_start", next_start)
        length = capture.get("core:length")
        next_start = start + length if isinstance(start, int) and isinstance(length, int) else None
        if start is None and index and not capture.keys() & _SAMPLE_FIELDS:
            dropped.append(f"$.captures[{index}]")
        else:
            normalized.append(capture | {"core:sample_start": start})
    return normalized


def _normalize_annotations(annotations: object, dropped: list[str]) -> list[SigmfFields]:
    valid = []
    for index, annotation in enumerate(annotations if isinstance(annotations, list) else [annotations]):
        match annotation:
            case {"core:sample_start": int(start) | float(start)} if 0 <= start < 2**63 and start % 1 == 0:
                valid.append(cast(SigmfFields, annotation) | {"core:sample_start": int(start)})
            case _:
                dropped.append(f"$.annotations[{index}]")
    return sorted(valid, key=lambda annotation: annotation["core:sample_start"])


def _drop_invalid_fields(metadata: SigmfMetadata, dropped: list[str]) -> None:
    schema = get_schema()
    for error in list(validator_for(schema)(schema).iter_errors(metadata)):
        section, *keys = error.absolute_path
        if section == "global":
            fields = metadata["global"]
        else:
            fields = metadata["captures" if section == "captures" else "annotations"][keys.pop(0)]
        if not keys or keys[0] in _SAMPLE_FIELDS:
            raise ValueError(f"its metadata violates the standard at {error.json_path}: {error.message[:200]}")
        if keys[0] in fields and keys[0] != "core:datatype":
            del fields[keys[0]]
            dropped.append(error.json_path)
    for fields in (metadata["global"], *metadata["captures"]):  # JSON Schema counts 4.0 as an integer.
        for key in fields.keys() & _SAMPLE_FIELDS - {"core:sample_rate"}:
            if isinstance(fields[key], float):
                fields[key] = int(fields[key])
