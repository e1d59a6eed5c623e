"""The `semlink` extension's fields in a recording's SigMF metadata."""

from semlink.io.sigmf_types import SigmfFields, SigmfMetadata

_EXTENSION = {"name": "semlink", "version": "1.0.0", "optional": True}


def add_extension_fields(extension_fields: SigmfFields, metadata: SigmfMetadata | None = None) -> SigmfMetadata:
    """Return `metadata` with the extension declared and its global fields set. A value of None removes a field."""
    metadata = metadata or {"global": {}}
    extensions = metadata["global"].get("core:extensions", [])
    other_extensions = [extension for extension in extensions if extension.get("name") != _EXTENSION["name"]]
    fields = metadata["global"] | extension_fields | {"core:extensions": [*other_extensions, _EXTENSION]}
    return metadata | {"global": {key: value for key, value in fields.items() if value is not None}}
