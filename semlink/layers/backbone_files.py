"""Locates, downloads and verifies the files of a pretrained backbone."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from semlink.errors import ConflictError, UnavailableError


@dataclass(frozen=True)
class BackbonePin:
    """A revision of a model on the Hugging Face hub, with the SHA-256 of its weights."""

    repo: str
    revision: str
    sha256: str
    files: tuple[str, ...] = ("config.json", "model.safetensors")


def locate_backbone(pin: BackbonePin, directory: Path | None = None) -> Path:
    """Return the directory with `pin`'s verified files: a subdirectory of `directory`, or else in the hub's cache."""
    if directory is None:
        paths = [_fetch_file(pin, name) for name in pin.files]
        return paths[0].parent
    model_directory = directory / pin.repo.split("/")[1]
    missing_names = [name for name in pin.files if not (model_directory / name).is_file()]
    if missing_names:
        raise UnavailableError(
            f"{model_directory} lacks {', '.join(missing_names)}: copy them from huggingface.co/{pin.repo}"
        )
    for name in pin.files:
        _verify_file(pin, model_directory / name)
    return model_directory


def _fetch_file(pin: BackbonePin, name: str) -> Path:
    """Return the path of a verified file in the hub's cache. Download it if it is missing or corrupt."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import XetDownloadError
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    # The result is None for an unknown file, and a sentinel object after a 404 response.
    cached = try_to_load_from_cache(pin.repo, name, revision=pin.revision)
    if isinstance(cached, str):
        with suppress(ConflictError):
            return _verify_file(pin, Path(cached))
    try:
        path = hf_hub_download(pin.repo, name, revision=pin.revision, force_download=isinstance(cached, str))
    except (OSError, ValueError, httpx.HTTPError, XetDownloadError) as error:  # ValueError: forced while offline.
        state = f"has a corrupt {name} in the cache" if isinstance(cached, str) else "is not cached"
        raise UnavailableError(
            f"the backbone {pin.repo} {state} and could not be downloaded ({type(error).__name__}): "
            "connect to huggingface.co and retry, or set SEMLINK_BACKBONES to a directory that holds it"
        ) from error
    return _verify_file(pin, Path(path))


def _verify_file(pin: BackbonePin, path: Path) -> Path:
    """Return `path` if it is valid JSON or has the pinned SHA-256. Otherwise raise ConflictError."""
    with path.open("rb") as file:
        if path.suffix == ".json":
            try:
                json.load(file)
            except ValueError as error:
                raise ConflictError(f"{path} is not valid JSON: get it from huggingface.co/{pin.repo}") from error
        elif (digest := hashlib.file_digest(file, "sha256").hexdigest()) != pin.sha256:
            raise ConflictError(f"{path} has SHA-256 {digest}, but {pin.repo} is pinned to {pin.sha256}")
    return path
