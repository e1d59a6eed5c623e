"""The on-disk cache of compiled graphs: its directories, their key, and checksummed blob files."""

import hashlib
import mmap
import shutil
import zlib
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from semlink import plugins
from semlink.io.files import write_atomically
from semlink.settings import Settings

CHECKSUM_BYTES = 4
# The packages whose code or constants can end up in a cached graph. The graphs of components are never cached.
GRAPH_PACKAGES = ("layers", "models", "radio", "runtime", "tasks", "utils")
_MAX_DIRECTORY_COUNT = 8


def prepare_graph_directory(settings: Settings, digest: str) -> Path:
    """Return the directory for the graphs of the weights with `digest`, and evict the least recently used ones."""
    directory = settings.cache / "graphs" / f"{digest.removeprefix('sha256:')[:16]}-{_get_build_key()}"
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        directory.touch()
        directories = sorted(directory.parent.iterdir(), key=lambda path: path.stat().st_mtime)
        for stale_directory in directories[:-_MAX_DIRECTORY_COUNT]:
            shutil.rmtree(stale_directory)
    return directory


def write_blob(path: Path, blob: bytes) -> None:
    """Write `blob` followed by its checksum. A write error is ignored, since the graph can be compiled again."""
    with suppress(OSError):
        write_atomically(path, blob + _compute_checksum(blob))


def map_blob(path: Path) -> mmap.mmap | None:
    """Memory-map a file from `write_blob`, checksum included. Return None if it is missing or corrupt.

    OpenVINO does not validate a blob: a corrupt one can crash the process or give wrong outputs.
    """
    try:
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError, ValueError:  # An empty file raises ValueError.
        return None
    blob = memoryview(mapping)[:-CHECKSUM_BYTES]
    return mapping if blob and _compute_checksum(blob) == mapping[-CHECKSUM_BYTES:] else None


def compute_build_key(package_directory: Path) -> str:
    """Hash everything except the weights that a compiled graph depends on."""
    paths = [path for name in GRAPH_PACKAGES for path in sorted((package_directory / name).rglob("*.py"))]
    paths += [Path(module.__file__) for module in plugins.load_plugin_modules() if module.__file__]
    versions = [version(name) for name in ("openvino", "torch", "transformers")]
    inputs = [versions, sorted(torch.cpu.get_capabilities().items()), [path.read_bytes() for path in paths]]
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


@cache
def _get_build_key() -> str:
    return compute_build_key(Path(__file__).parents[1])


def _compute_checksum(blob: bytes | memoryview) -> bytes:
    return zlib.crc32(blob).to_bytes(CHECKSUM_BYTES)
