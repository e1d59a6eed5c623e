"""A persistent key-value cache in SQLite, which starts again empty when its file is corrupt."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from semlink.errors import InputError

_BUSY_TIMEOUT_S = 60
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_PRIMARY_CODE_MASK = 0xFF


class SqliteCache[Value: str | bytes]:
    """The table `table` in the file `path`, with the columns `key` and `value_column`. Processes may share it."""

    def __init__(self, path: Path, table: str, value_column: str) -> None:
        self._path = path
        self._table = table
        self._value_column = value_column
        self._lock = FileLock(path.with_suffix(".lock"))
        with self._translate_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite does not wait when two processes change the journal mode at once.
            with self._lock, self._recover_from_corruption():
                self._connect()

    def get_value(self, key: bytes) -> Value | None:
        query = f"SELECT {self._value_column} FROM {self._table} WHERE key = ?"
        row = None
        with self._translate_errors(), self._recover_from_corruption():
            row = self._connection.execute(query, (key,)).fetchone()
        return row[0] if row else None

    def put_values(self, entries: Iterable[tuple[bytes, Value]]) -> None:
        with self._translate_errors(), self._recover_from_corruption(), self._connection:
            self._connection.executemany(f"REPLACE INTO {self._table} VALUES (?, ?)", entries)

    def close(self) -> None:
        self._connection.close()

    def delete_files(self) -> None:
        """Close the cache, and delete the database and its lock file."""
        self._delete_database()
        Path(self._lock.lock_file).unlink(missing_ok=True)

    def _connect(self) -> None:
        self._connection = sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT_S)
        (page_size,) = self._connection.execute("PRAGMA page_size").fetchone()
        if self._path.stat().st_size % page_size:  # SQLite would read the missing end of the last page as zeros.
            self._rebuild_database()
            return
        self._connection.execute("PRAGMA journal_mode = WAL")
        self._connection.execute("PRAGMA synchronous = NORMAL")
        self._connection.execute(
            f"CREATE TABLE IF NOT EXISTS {self._table} (key BLOB PRIMARY KEY, {self._value_column} BLOB)"
        )

    def _delete_database(self) -> None:
        self.close()
        for suffix in ("-wal", "-shm", "-journal", ""):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)

    def _rebuild_database(self) -> None:
        with self._lock:
            self._delete_database()
            self._connect()

    @contextmanager
    def _recover_from_corruption(self) -> Iterator[None]:
        """Abandon the block and rebuild the database if SQLite reports corruption, which any statement may do."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK not in _CORRUPTION_CODES:
                raise
            self._rebuild_database()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise InputError(f"cannot use the cache {self._path}: {error}") from error
