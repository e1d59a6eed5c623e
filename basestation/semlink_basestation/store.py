"""The base station's SQLite store: its signing key, galleries, components, and each receiver's push history."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import TypeAdapter

from semlink.components.component import Component
from semlink.components.manifest import ManifestEntry
from semlink.errors import NotFoundError, SemlinkError, TooLargeError
from semlink.models.unified import UnifiedModel
from semlink.protos.basestation_pb2 import GalleryChunk
from semlink.schemas.requests import MAX_GALLERIES, MAX_GALLERY_PHOTOS
from semlink_basestation.schema import PAGE_BYTES, prepare_database

type EntriesByTask = dict[str, ManifestEntry]

_ENTRIES_ADAPTER = TypeAdapter(dict[str, ManifestEntry])
_IMAGES_PER_CHUNK = 512
_INSERT_PUSH = "INSERT INTO pushes VALUES (NULL, ?, ?, ?, ?)"


class ImageRecord(NamedTuple):
    id: str
    embedding: bytes
    image: bytes


class _PushRecord(NamedTuple):
    number: int
    receiver: str
    entry: ManifestEntry


class Store:
    """Every write is one transaction, which is durable when the method returns."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.touch(mode=0o600)  # It holds the signing key.
        self._database = sqlite3.connect(path, check_same_thread=False)
        self._lock = threading.Lock()
        try:
            with self._begin_transaction() as database:
                prepare_database(database, path)
            self._execute("INSERT OR IGNORE INTO keys VALUES (1, ?)", Ed25519PrivateKey.generate().private_bytes_raw())
        except SemlinkError:
            self.close()
            raise
        self.private_key = Ed25519PrivateKey.from_private_bytes(self._execute("SELECT private FROM keys")[0][0])
        self.public_key = self.private_key.public_key().public_bytes_raw().hex()

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def count_images_by_gallery(self) -> dict[str, int]:
        return dict(self._execute("SELECT gallery, count(*) FROM photos GROUP BY gallery"))

    def add_images(self, gallery: str, encoder_digest: str, records: Iterable[ImageRecord]) -> None:
        """Insert or replace all of `records`, or none."""
        with self._begin_transaction() as database:
            is_new = not database.execute("SELECT 1 FROM photos WHERE gallery = ? LIMIT 1", [gallery]).fetchall()
            if is_new and database.execute("SELECT count(DISTINCT gallery) FROM photos").fetchone()[0] >= MAX_GALLERIES:
                raise TooLargeError(f"the base station holds its limit of {MAX_GALLERIES:,} galleries: delete one")
            database.executemany(
                f"INSERT OR REPLACE INTO photos VALUES (?, ?, ?, zeroblob({PAGE_BYTES}), ?, ?)",
                [(gallery, record.id, encoder_digest, record.embedding, record.image) for record in records],
            )
            (image_count,) = database.execute("SELECT count(*) FROM photos WHERE gallery = ?", [gallery]).fetchone()
            if image_count > MAX_GALLERY_PHOTOS:
                raise TooLargeError(
                    f"a gallery may hold {MAX_GALLERY_PHOTOS:,} photos, and {gallery} would have {image_count:,}"
                )

    def list_image_ids(self, gallery: str) -> list[str]:
        return [row[0] for row in self._execute("SELECT id FROM photos WHERE gallery = ? ORDER BY id", gallery)]

    def read_image(self, gallery: str, image_id: str) -> bytes:
        """Return the file that was uploaded."""
        rows = self._execute("SELECT image FROM photos WHERE gallery = ? AND id = ?", gallery, image_id)
        if not rows:
            raise NotFoundError(f"the gallery {gallery[:80]!r} has no photo {image_id[:80]!r}")
        return rows[0][0]

    def delete_image(self, gallery: str, image_id: str) -> None:
        self.read_image(gallery, image_id)
        self._execute("DELETE FROM photos WHERE gallery = ? AND id = ?", gallery, image_id)

    def delete_gallery(self, gallery: str) -> None:
        self._execute("DELETE FROM photos WHERE gallery = ?", gallery)

    def list_stale_images(self, model: UnifiedModel) -> list[tuple[str, str]]:
        """Return the gallery and id of each image whose embedding is incompatible with `model`."""
        stale_images = []
        for (digest,) in self._execute("SELECT DISTINCT encoder FROM photos"):
            if not model.is_compatible("retrieval", digest):
                stale_images += self._execute("SELECT gallery, id FROM photos WHERE encoder = ?", digest)
        return stale_images

    def iter_gallery_chunks(self, model: UnifiedModel) -> Iterator[GalleryChunk]:
        """Yield every gallery's embeddings that are compatible with `model`."""
        for gallery in self.count_images_by_gallery():
            statement = "SELECT id, embedding, encoder FROM photos WHERE gallery = ? ORDER BY id"
            rows = [row[:2] for row in self._execute(statement, gallery) if model.is_compatible("retrieval", row[2])]
            for batch in batched(rows, _IMAGES_PER_CHUNK, strict=False):
                image_ids, embeddings = zip(*batch, strict=True)
                yield GalleryChunk(name=gallery, ids=image_ids, embeddings=b"".join(embeddings))

    def list_components(self) -> list[tuple[int, str]]:
        """Return each component's version and digest."""
        return self._execute("SELECT version, digest FROM components ORDER BY name, version")

    def read_component(self, digest: str) -> bytes:
        return self._execute("SELECT file FROM components WHERE digest = ?", digest)[0][0]

    def add_component(self, component: Component) -> int:
        """Store a component as the next version of its name, unless it is already stored. Return its version."""
        self._execute(
            "INSERT INTO components SELECT ?1, (SELECT count(*) + 1 FROM components WHERE name = ?1), ?2, ?3 "
            "WHERE NOT EXISTS (SELECT 1 FROM components WHERE digest = ?2)",
            component.metadata.name,
            component.digest,
            component.file,
        )
        return self._execute("SELECT version FROM components WHERE digest = ?", component.digest)[0][0]

    def list_receivers(self) -> list[str]:
        """Return the name of every receiver that has ever subscribed."""
        return [name for (name,) in self._execute("SELECT name FROM receivers ORDER BY name")]

    def add_receiver(self, name: str) -> None:
        """Register a receiver. A new one inherits each broadcast push that is still in any receiver's history."""
        with self._begin_transaction() as database:
            if not database.execute("INSERT OR IGNORE INTO receivers VALUES (?, 0)", [name]).rowcount:
                return
            broadcasts = database.execute(
                "SELECT base, push, entries, min(number) AS first_number FROM pushes "
                "WHERE push IN (SELECT push FROM broadcasts) GROUP BY push ORDER BY first_number"
            ).fetchall()
            for base, push_id, entries_json, _ in broadcasts:
                database.execute(_INSERT_PUSH, [name, base, push_id, entries_json])

    def allocate_sequence(self, receiver: str, installed_sequence: int) -> int:
        """Return an unused manifest sequence number that is greater than `installed_sequence`."""
        statement = "UPDATE receivers SET sequence = max(sequence, ?) + 1 WHERE name = ? RETURNING sequence"
        return self._execute(statement, installed_sequence, receiver)[0][0]

    def get_desired_entries(self, receiver: str, model: UnifiedModel, *, rollback_count: int = 0) -> EntriesByTask:
        """Return the components that a receiver should run, now or after `rollback_count` rollbacks."""
        history = self._list_pushes(model, receiver)
        del history[max(0, len(history) - rollback_count) :]
        return {record.entry.component.provides: record.entry for record in history}

    def record_push(self, receiver: str, model: UnifiedModel, entry: ManifestEntry, *, broadcast: bool) -> None:
        entries_json = _ENTRIES_ADAPTER.dump_json({entry.component.provides: entry})
        with self._begin_transaction() as database:
            database.execute(_INSERT_PUSH, [receiver, model.digest, entry.push, entries_json])
            if broadcast:
                database.execute("INSERT OR IGNORE INTO broadcasts VALUES (?)", [entry.push])

    def delete_last_push(self, receiver: str, model: UnifiedModel) -> None:
        for record in self._list_pushes(model, receiver)[-1:]:
            self._execute("DELETE FROM pushes WHERE number = ?", record.number)

    def find_last_push_receivers(self, receivers: list[str], model: UnifiedModel) -> list[str]:
        """Return those of `receivers` that have the most recent push to any of them."""
        history = self._list_pushes(model)
        first_numbers = {record.entry.push: record.number for record in reversed(history)}  # Inherited rows come later.
        last_pushes = {record.receiver: record.entry.push for record in history if record.receiver in receivers}
        latest_push = max(last_pushes.values(), key=lambda push_id: first_numbers[push_id], default=None)
        return sorted(receiver for receiver, push_id in last_pushes.items() if push_id == latest_push)

    def _list_pushes(self, model: UnifiedModel, receiver: str | None = None) -> list[_PushRecord]:
        """Return the pushes that are compatible with `model`, oldest first. The others stay in the store."""
        statement = (
            "SELECT number, receiver, push, entries FROM pushes WHERE receiver = coalesce(?, receiver) ORDER BY number"
        )
        records = [
            _PushRecord(number, name, _parse_pushed_entry(push_id, entries_json))
            for number, name, push_id, entries_json in self._execute(statement, receiver)
        ]
        return [record for record in records if record.entry.component.is_compatible_with(model)]

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        with self._begin_transaction() as database:
            return database.execute(statement, parameters).fetchall()

    @contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.DatabaseError as error:  # Such as a full disk.
            raise SemlinkError(f"the base station's store failed, and is unchanged: {error}") from error


@lru_cache(1024)
def _parse_pushed_entry(push_id: str, entries_json: bytes) -> ManifestEntry:
    """Return the entry that the push added. A row of a version 1 store also lists the receiver's earlier entries."""
    return next(entry for entry in _ENTRIES_ADAPTER.validate_json(entries_json).values() if entry.push == push_id)
