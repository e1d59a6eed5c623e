"""Stores the statistics of a sweep's completed chunks, so that an interrupted sweep can resume."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from semlink.evaluation.aggregation import ChunkStatistics
from semlink.io.sqlite_cache import SqliteCache
from semlink.tasks.base import Sample

CHECKPOINT_FILENAME = "unfinished-v1.sqlite"


class SweepCheckpoint:
    """Entries are keyed by a hash of `identity` and their own key, so a sweep with another identity finds none."""

    def __init__(self, directory: Path, identity: str) -> None:
        self._identity = identity
        self._cache = SqliteCache[str](directory / CHECKPOINT_FILENAME, "tallies", "tallies")

    def load_statistics(self, key: tuple[object, ...]) -> list[ChunkStatistics] | None:
        text = self._cache.get_value(self._hash_key(key))
        return json.loads(text) if text else None

    def save_statistics(self, key: tuple[object, ...], chunk_statistics: list[ChunkStatistics]) -> None:
        self._cache.put_values([(self._hash_key(key), json.dumps(chunk_statistics))])

    def delete_files(self) -> None:
        self._cache.delete_files()

    def _hash_key(self, key: tuple[object, ...]) -> bytes:
        return hashlib.sha256(repr((self._identity, key)).encode()).digest()


def hash_samples(samples: Iterable[Sample]) -> str:
    """Return the SHA-256 of the samples' inputs, ids and ground truth, in hexadecimal."""
    digest = hashlib.sha256()
    for sample in samples:
        for value in (sample.text, sample.image, sample.label, sample.id, sample.mask, sample.boxes):
            digest.update(value.tobytes() if isinstance(value, Image.Image | np.ndarray) else repr(value).encode())
    return digest.hexdigest()
