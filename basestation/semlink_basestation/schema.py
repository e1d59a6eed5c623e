"""The store's SQLite schema, and its migrations."""

import sqlite3
from pathlib import Path

from semlink.errors import ConflictError

FORMAT = 2
PAGE_BYTES = 4096

# secure_delete zeroes freed cells and overflow pages, but not the copy that a cell leaves when its B-tree is
# rebalanced. `padding` is one page long, so the columns after it lie entirely in overflow pages.
_PHOTOS_TABLE = """
CREATE TABLE photos (
    gallery TEXT, id TEXT, encoder TEXT, padding BLOB, embedding BLOB, image BLOB, PRIMARY KEY (gallery, id)
);
"""
# The pushes that were addressed to all receivers.
_BROADCASTS_TABLE = "CREATE TABLE broadcasts (push TEXT PRIMARY KEY);"
_SCRIPTS_BY_FORMAT = {
    0: f"""
        {_PHOTOS_TABLE}
        CREATE TABLE components (name TEXT, version INTEGER, digest TEXT, file BLOB, PRIMARY KEY (name, version));
        CREATE TABLE receivers (name TEXT PRIMARY KEY, sequence INTEGER);
        CREATE TABLE pushes (number INTEGER PRIMARY KEY, receiver TEXT, base TEXT, push TEXT, entries TEXT);
        CREATE TABLE keys (id INTEGER PRIMARY KEY, private BLOB);
        {_BROADCASTS_TABLE}
    """,
    1: f"""
        ALTER TABLE photos RENAME TO photos_v1;
        {_PHOTOS_TABLE}
        INSERT INTO photos SELECT gallery, id, encoder, zeroblob({PAGE_BYTES}), embedding, image FROM photos_v1;
        DROP TABLE photos_v1;
        {_BROADCASTS_TABLE}
    """,
}


def prepare_database(database: sqlite3.Connection, path: Path) -> None:
    """Configure a connection so that deleted content leaves the file, and create or migrate the schema."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version != FORMAT and version not in _SCRIPTS_BY_FORMAT:
        raise ConflictError(f"{path} has format {version}, and this semlink reads format {FORMAT}: upgrade semlink")
    # A write-ahead log or a persistent journal would retain deleted pages.
    database.executescript("PRAGMA secure_delete = ON; PRAGMA journal_mode = DELETE;")
    if version == FORMAT:
        return
    # VACUUM applies both settings, and discards what format 1 left in free pages. auto_vacuum leaves no free pages,
    # whose content SQLite would not restore when it rolls back an insert.
    database.executescript(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL; VACUUM;")
    database.executescript(f"BEGIN; {_SCRIPTS_BY_FORMAT[version]} PRAGMA user_version = {FORMAT}; COMMIT;")
