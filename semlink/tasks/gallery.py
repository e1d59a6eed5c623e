"""A searchable set of image embeddings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from semlink.schemas.results import Match

MATCH_COUNT = 5


@dataclass(frozen=True)
class Gallery:
    """Image ids, and their unit-length embeddings as [images, size]. It is immutable: methods return a new gallery."""

    ids: list[str]
    embeddings: np.ndarray

    @staticmethod
    def concatenate(galleries: Sequence[Gallery]) -> Gallery:
        ids = [image_id for gallery in galleries for image_id in gallery.ids]
        return Gallery(ids, np.concatenate([gallery.embeddings for gallery in galleries]))

    def merge_into(self, previous: Gallery | None) -> Gallery:
        """Return the images of both galleries. Where an id is in both, this gallery's embedding is used."""
        return self if previous is None else Gallery.concatenate([previous.remove_ids(self.ids), self])

    def remove_ids(self, ids: Iterable[str]) -> Gallery:
        removed_ids = set(ids)
        kept_rows = [row for row, image_id in enumerate(self.ids) if image_id not in removed_ids]
        if len(kept_rows) == len(self.ids):
            return self
        return Gallery([self.ids[row] for row in kept_rows], self.embeddings[kept_rows])

    def search(self, query: np.ndarray) -> list[Match]:
        """Return the images nearest to the unit-length `query`, in descending order of similarity."""
        scores = self.embeddings @ query
        match_count = min(MATCH_COUNT, len(scores))
        top_rows = np.argpartition(-scores, match_count - 1)[:match_count]
        ranked_rows = sorted(top_rows, key=lambda row: (-scores[row], row))
        return [Match(id=self.ids[row], score=float(scores[row])) for row in ranked_rows]
