"""A disk cache of backbone features, keyed by a hash of the input."""

import hashlib
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from semlink.io.sqlite_cache import SqliteCache
from semlink.layers.backbones import FEATURE_WIDTH, LANGUAGE, TEXT_LAYERS, VISION, Backbones
from semlink.models.loading import load_compiled_backbones
from semlink.settings import Settings

_MAX_BATCH_PIXELS = 400_000  # Larger batches exceed the CPU cache and run slower.


class CachedBackbones(Backbones):
    """Backbones that cache their features in float16. Each batch is committed as soon as it is computed."""

    def __init__(self, cache_directory: Path, backbones_directory: Path | None = None) -> None:
        super().__init__(backbones_directory)
        self._cache = SqliteCache[bytes](cache_directory / "features-v1.sqlite", "features", "value")

    def extract_image_features(self, images: list[Image.Image], side: int, grid_side: int) -> list[Tensor]:
        keys = [f"{VISION.sha256} {side} {grid_side} {image.size}".encode() + image.tobytes() for image in images]
        extract_features = partial(super().extract_image_features, side=side, grid_side=grid_side)
        return self._get_or_compute(keys, images, extract_features, _MAX_BATCH_PIXELS // side**2, FEATURE_WIDTH)

    def extract_text_features(self, texts: list[str]) -> list[Tensor]:
        keys = [f"{LANGUAGE.sha256} {TEXT_LAYERS} {text}".encode() for text in texts]
        return self._get_or_compute(
            keys, texts, super().extract_text_features, len(texts), FEATURE_WIDTH * len(TEXT_LAYERS)
        )

    def _get_or_compute[Item](
        self,
        keys: list[bytes],
        items: list[Item],
        extract_features: Callable[[list[Item]], list[Tensor]],
        batch_size: int,
        feature_width: int,
    ) -> list[Tensor]:
        digests = [hashlib.sha256(key).digest() for key in keys]
        items_by_digest = dict(zip(digests, items, strict=True))
        buffers = {digest: buffer for digest in items_by_digest if (buffer := self._cache.get_value(digest))}
        missing_digests = [digest for digest in items_by_digest if digest not in buffers]
        for batch_digests in batched(missing_digests, max(1, batch_size), strict=False):
            batch_features = extract_features([items_by_digest[digest] for digest in batch_digests])
            batch_buffers = [features.half().numpy().tobytes() for features in batch_features]
            entries = dict(zip(batch_digests, batch_buffers, strict=True))
            self._cache.put_values(entries.items())
            buffers |= entries
        tensors = {digest: torch.frombuffer(bytearray(buffer), dtype=torch.half) for digest, buffer in buffers.items()}
        return [tensors[digest].view(-1, feature_width) for digest in digests]


def load_cached_backbones(settings: Settings) -> Backbones:
    """Return cached backbones. Eager float32 features differ slightly, so that engine has a separate cache."""
    cache_directory = settings.cache / "float32" if settings.engine == "torch" else settings.cache
    return load_compiled_backbones(settings, CachedBackbones(cache_directory, settings.backbones))
