"""Tuning records in SQLite: the config that won for each key, and the trials on the way."""

import contextlib
import sqlite3
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opkiln.dsl.errors import ExecutionError
from opkiln.dsl.process import fork_safe_lock
from opkiln.tools.compile.cache.folder import create, warn_once
from opkiln.tools.text import printable

FORMAT = 1
FILE = "records.sqlite"

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (
    key TEXT PRIMARY KEY, operator TEXT NOT NULL, config TEXT NOT NULL,
    seconds REAL NOT NULL, heuristic_seconds REAL NOT NULL
);
CREATE TABLE IF NOT EXISTS trials (
    key TEXT NOT NULL, compiler TEXT NOT NULL, config TEXT NOT NULL, ratio REAL,
    PRIMARY KEY (key, config)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_SETTINGS: dict[str, Any] = {"timeout": 10, "isolation_level": "IMMEDIATE"}
_IN_SQLITE = fork_safe_lock()


class Record(NamedTuple):
    key: str
    operator: str  # for people; it plays no part in a look-up
    config: str
    seconds: float
    heuristic_seconds: float


class Records:
    """The database in a cache folder. If `tolerant`, a failure warns and reads as no records."""

    def __init__(self, folder: Path, *, tolerant: bool = True) -> None:
        self._folder, self._path, self._tolerant = folder, folder / FILE, tolerant

    def find(self, key: str) -> Record | None:
        rows = self._read("SELECT * FROM records WHERE key = ?", key)
        return Record(*rows[0]) if rows else None

    def all(self) -> list[Record]:
        return [Record(*row) for row in self._read("SELECT * FROM records ORDER BY operator, key")]

    def store(self, record: Record) -> None:
        record = record._replace(operator=printable(record.operator))  # SQLite takes only UTF-8
        self._write("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?)", [record])

    def merge(self, records: Iterable[Record]) -> None:
        """Add all of `records` or none. Of two for one key, the faster stays."""
        self._write(
            "INSERT OR REPLACE INTO records SELECT ?1, ?2, ?3, ?4, ?5 "
            "WHERE NOT EXISTS (SELECT * FROM records WHERE key = ?1 AND seconds <= ?4)",
            records,
        )

    def trials(self, key: str, compiler: str) -> dict[str, float | None]:
        """Return each config's time over the heuristic's, or None for one that failed."""
        query = "SELECT config, ratio FROM trials WHERE key = ? AND compiler = ?"
        return dict(self._read(query, key, compiler))

    def store_trial(self, key: str, compiler: str, config: str, ratio: float | None) -> None:
        row = (key, compiler, config, ratio)
        self._write("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?)", [row])

    def clear(self) -> None:
        for table in ("trials", "records"):
            self._write(f"DELETE FROM {table}", [()])

    def _read(self, query: str, *parameters: str) -> list[tuple]:
        with self._handling_trouble():
            if self._path.exists():
                with self._connected() as database:
                    if self._version(database):
                        return database.execute(query, parameters).fetchall()
        return []

    def _write(self, statement: str, rows: Iterable[tuple]) -> None:
        with self._handling_trouble():
            create(self._folder)
            with self._connected() as database, database:
                if not self._version(database):
                    database.executescript(_SCHEMA)
                database.executemany(statement, rows)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with _IN_SQLITE, contextlib.closing(sqlite3.connect(self._path, **_SETTINGS)) as database:
            yield database

    def _version(self, database: sqlite3.Connection) -> int:
        """Return the database's format, or 0 if it has no tables yet."""
        query = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
        version, tables = database.execute(query).fetchone()
        if version != FORMAT and (version or tables):
            raise sqlite3.NotSupportedError(
                f"it has format {version}, and this opkiln reads format {FORMAT}"
            )
        return version

    @contextlib.contextmanager
    def _handling_trouble(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            trouble = f"{self._path} cannot be used ({error})"
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
                aside = self._path.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}")
                with contextlib.suppress(OSError):  # read-only, or another process was quicker
                    trouble += f"; it is set aside as {self._path.rename(aside).name}"
            if not self._tolerant:
                raise ExecutionError(trouble) from error
            warn_once(self._folder, trouble)
