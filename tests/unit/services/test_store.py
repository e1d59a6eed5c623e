"""The base station's store: erasure of deleted photos, limits, and the history of pushes."""

import random
import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from semlink.components.file_format import list_shipped_components, unpack_component
from semlink.components.manifest import ManifestEntry, get_pushes_by_task
from semlink.errors import ConflictError, SemlinkError, TooLargeError
from semlink_basestation import store as store_module
from semlink_basestation.store import ImageRecord, Store

BASE = "sha256:0"
METADATA = unpack_component(list_shipped_components()["classes-60"].read_bytes()).metadata
MODEL = SimpleNamespace(digest=BASE, is_compatible=lambda task_name, digest: digest == BASE)
MARKER = b"private-content!"


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "store.sqlite")) as store:
        yield store


def read_directory(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir())


def make_image(image_id, marker=MARKER, repeat_count=2000):
    return ImageRecord(image_id, marker * 4, marker * repeat_count)


def push_task(store, receivers, task, push_id, *, broadcast, base=BASE):
    entry = ManifestEntry(
        push=push_id, component=METADATA.model_copy(update={"provides": task, "base": base}), digest="", size=1
    )
    for receiver in receivers:
        store.record_push(receiver, MODEL, entry, broadcast=broadcast)


def get_desired_pushes(store, receiver):
    return get_pushes_by_task(store.get_desired_entries(receiver, MODEL))


@pytest.mark.parametrize(
    "remove_image",
    [
        pytest.param(lambda store: store.delete_image("mine", "a"), id="delete photo"),
        pytest.param(lambda store: store.delete_gallery("mine"), id="delete gallery"),
        pytest.param(lambda store: store.add_images("mine", BASE, [ImageRecord("a", b"", b"new")]), id="replace photo"),
    ],
)
def test_removed_image_is_erased(store, tmp_path, remove_image):
    store.add_images("mine", BASE, [make_image("a")])
    store.add_images("other", BASE, [make_image("b", b"unrelated")])
    assert MARKER in read_directory(tmp_path)
    remove_image(store)
    assert MARKER not in read_directory(tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_random_deletions_leave_only_the_remaining_images(store, tmp_path, seed):
    """Rebalancing a B-tree leaves copies of cells that secure_delete does not reach."""
    store._execute("PRAGMA synchronous = OFF")
    generator = random.Random(seed)
    markers = [b"<%08d>" % index for index in range(1000)]
    images = [make_image(str(index), marker, generator.randrange(1, 150)) for index, marker in enumerate(markers)]
    store.add_images("mine", BASE, images)
    deleted_indices = generator.sample(range(len(images)), 800)
    for index in deleted_indices:
        store.delete_image("mine", str(index))
    stored_markers = set(re.findall(rb"<\d{8}>", read_directory(tmp_path)))
    assert stored_markers == set(markers) - {markers[index] for index in deleted_indices}


def test_rejected_upload_is_erased(store, tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_GALLERY_PHOTOS", 1)
    store.add_images("other", BASE, [ImageRecord("a", b"", bytes(2**22))])
    store.delete_gallery("other")
    with pytest.raises(TooLargeError):  # 4 MB exceeds SQLite's page cache, so it is written before the rollback.
        store.add_images("mine", BASE, [make_image(image_id, repeat_count=2**17) for image_id in "ab"])
    assert MARKER not in read_directory(tmp_path)


def test_store_in_wal_mode_erases_images(tmp_path):
    path = tmp_path / "store.sqlite"
    Store(path).close()
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = WAL")
    with closing(Store(path)) as store:
        store.add_images("mine", BASE, [make_image("a")])
        store.delete_gallery("mine")
        assert MARKER not in read_directory(tmp_path)


def test_newer_format_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(ConflictError, match=r"format 99.*upgrade semlink"):
        Store(tmp_path / "store.sqlite")


@pytest.mark.parametrize(
    ("gallery", "image_ids", "message"), [("mine", "abc", "may hold 2 photos"), ("other", "a", "limit of 1 galleries")]
)
def test_upload_past_a_limit_changes_nothing(store, monkeypatch, gallery, image_ids, message):
    monkeypatch.setattr(store_module, "MAX_GALLERY_PHOTOS", 2)
    monkeypatch.setattr(store_module, "MAX_GALLERIES", 1)
    store.add_images("mine", BASE, [ImageRecord("a", b"", b"old")])
    with pytest.raises(TooLargeError, match=message):
        store.add_images(gallery, BASE, map(make_image, image_ids))
    assert store.count_images_by_gallery() == {"mine": 1}
    assert store.read_image("mine", "a") == b"old"


def test_full_disk_changes_nothing(store):
    store.add_images("mine", BASE, [ImageRecord("a", b"", b"old")])
    store._execute("PRAGMA max_page_count = 1")
    with pytest.raises(SemlinkError, match=r"unchanged.*full"):
        store.add_images("mine", BASE, [make_image("a")])
    assert store.read_image("mine", "a") == b"old"


def test_new_receiver_inherits_only_broadcast_pushes(store):
    push_task(store, ["edge-1"], "scene", "first", broadcast=True)
    push_task(store, ["edge-1"], "topic", "second", broadcast=False)
    push_task(store, ["edge-1"], "detection", "third", broadcast=True)
    store.add_receiver("edge-2")
    assert get_desired_pushes(store, "edge-2") == {"scene": "first", "detection": "third"}


def test_new_receiver_does_not_inherit_a_rolled_back_push(store):
    push_task(store, ["edge-1"], "scene", "first", broadcast=True)
    push_task(store, ["edge-1"], "scene", "second", broadcast=True)
    store.delete_last_push("edge-1", MODEL)
    store.add_receiver("edge-2")
    assert get_desired_pushes(store, "edge-2") == {"scene": "first"}


def test_known_receiver_does_not_inherit_again(store):
    store.add_receiver("edge-2")
    push_task(store, ["edge-1", "edge-2"], "scene", "first", broadcast=True)
    store.delete_last_push("edge-2", MODEL)
    store.add_receiver("edge-2")
    assert get_desired_pushes(store, "edge-2") == {}


def test_inherited_push_keeps_its_rollback_order(store):
    receivers = ["edge-1", "edge-2"]
    push_task(store, ["edge-1"], "scene", "first", broadcast=True)
    push_task(store, ["edge-1"], "topic", "second", broadcast=False)
    store.add_receiver("edge-2")
    assert store.find_last_push_receivers(receivers, MODEL) == ["edge-1"]
    store.delete_last_push("edge-1", MODEL)
    assert store.find_last_push_receivers(receivers, MODEL) == receivers


def test_push_for_another_model_is_neither_desired_nor_rolled_back(store):
    push_task(store, ["edge-1"], "scene", "compatible", broadcast=False)
    push_task(store, ["edge-1"], "scene", "incompatible", broadcast=False, base="sha256:1")
    assert get_desired_pushes(store, "edge-1") == {"scene": "compatible"}
    store.delete_last_push("edge-1", MODEL)
    assert store._execute("SELECT push FROM pushes") == [("incompatible",)]
