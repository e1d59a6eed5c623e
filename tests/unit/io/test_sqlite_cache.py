"""A cache in SQLite can be truncated or deleted, and is then rebuilt."""

import hashlib
import sqlite3
from contextlib import closing

import pytest
import torch

from semlink.data.feature_cache import CachedBackbones
from semlink.errors import InputError
from semlink.evaluation.checkpoint import CHECKPOINT_FILENAME, SweepCheckpoint
from semlink.io.sqlite_cache import SqliteCache
from semlink.layers.backbones import FEATURE_WIDTH, Backbones
from tests.helpers.cache_corruption import parametrize_corruptions


@parametrize_corruptions
def test_a_corrupt_feature_cache_is_rebuilt(tmp_path, monkeypatch, corrupt_file):
    batches = []

    def extract_features(self, texts):
        batches.append(texts)
        return [torch.full((8, 3 * FEATURE_WIDTH), 1.1) for _ in texts]

    def check_features():
        cached = CachedBackbones(tmp_path)
        with closing(cached._cache):
            assert torch.stack(cached.extract_text_features(["a", "b"])).eq(torch.tensor(1.1).half()).all()

    monkeypatch.setattr(Backbones, "extract_text_features", extract_features)
    check_features()
    corrupt_file(tmp_path / "features-v1.sqlite")
    check_features()
    check_features()
    assert batches == [["a", "b"]] * 2


def test_corruption_that_only_a_query_finds_is_a_cache_miss(tmp_path):
    path = tmp_path / "cache.sqlite"
    with closing(SqliteCache(path, "entries", "value")) as cache:
        cache.put_values([(b"key", b"old")])
    data = path.read_bytes()
    path.write_bytes(data[:4096].ljust(len(data), b"\0"))  # The first page holds the header and the schema.
    with closing(SqliteCache(path, "entries", "value")) as cache:
        assert cache.get_value(b"key") is None
        cache.put_values([(b"key", b"new")])
        assert cache.get_value(b"key") == b"new"


def test_an_unusable_cache_path_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"cache\.sqlite"):
        SqliteCache(tmp_path / "file" / "cache.sqlite", "entries", "value")


@parametrize_corruptions
def test_a_corrupt_sweep_checkpoint_is_rebuilt(tmp_path, corrupt_file):
    checkpoint = SweepCheckpoint(tmp_path, "sweep")
    checkpoint.save_statistics(("chunk",), [1])
    checkpoint._cache.close()
    corrupt_file(tmp_path / CHECKPOINT_FILENAME)
    checkpoint = SweepCheckpoint(tmp_path, "sweep")
    assert checkpoint.load_statistics(("chunk",)) is None
    checkpoint.save_statistics(("chunk",), [2])
    assert checkpoint.load_statistics(("chunk",)) == [2]
    checkpoint.delete_files()
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_checkpoint_in_the_released_format_resumes(tmp_path):
    with closing(sqlite3.connect(tmp_path / CHECKPOINT_FILENAME)) as database, database:
        database.execute("CREATE TABLE tallies (key BLOB PRIMARY KEY, tallies TEXT)")
        key = hashlib.sha256(b"('sweep', ('chunk',))").digest()
        database.execute("INSERT INTO tallies VALUES (?, ?)", (key, "[1]"))
    checkpoint = SweepCheckpoint(tmp_path, "sweep")
    assert checkpoint.load_statistics(("chunk",)) == [1]
    checkpoint.delete_files()
