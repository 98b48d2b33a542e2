"""The database, its format version and its migrations."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainwright.errors import TrainwrightError

MIGRATIONS = (
    """
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE jobs (
        key TEXT PRIMARY KEY, provider TEXT NOT NULL, state TEXT NOT NULL,
        queued REAL NOT NULL, payer TEXT NOT NULL, attempt INTEGER NOT NULL DEFAULT 1,
        faults TEXT NOT NULL DEFAULT '[]', abandoned INTEGER NOT NULL DEFAULT 0,
        worker TEXT, lease REAL, progress TEXT, result TEXT, first_user TEXT
    );
    CREATE INDEX jobs_by_state ON jobs (state, provider, queued);
    CREATE TABLE bundles (job TEXT PRIMARY KEY, bundle TEXT NOT NULL);
    CREATE TABLE waiters (job TEXT NOT NULL, id TEXT NOT NULL, lease REAL NOT NULL, PRIMARY KEY (job, id));
    CREATE TABLE workers (id TEXT PRIMARY KEY, provider TEXT NOT NULL, lease REAL NOT NULL);
    CREATE TABLE baselines (key TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE episodes (id TEXT PRIMARY KEY, run TEXT, record TEXT NOT NULL);
    CREATE TABLE episode_keys (key TEXT PRIMARY KEY, episode TEXT NOT NULL);
    CREATE TABLE episode_rows (
        id TEXT PRIMARY KEY, run TEXT, step INTEGER, family TEXT NOT NULL, status TEXT NOT NULL, base_model TEXT,
        reward REAL, post REAL, uplift REAL, terms TEXT NOT NULL, row TEXT NOT NULL
    );
    CREATE INDEX episodes_by_run ON episode_rows (run);
    CREATE TABLE runs (id TEXT PRIMARY KEY, settings TEXT NOT NULL, ground TEXT NOT NULL, start TEXT);
    CREATE TABLE steps (run TEXT NOT NULL, step INTEGER NOT NULL, record TEXT NOT NULL, PRIMARY KEY (run, step));
    CREATE TABLE ledger (
        at REAL NOT NULL, kind TEXT NOT NULL, usd REAL, episode TEXT, run TEXT, step INTEGER, gpu TEXT,
        input_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL, seconds REAL NOT NULL, simulated INTEGER NOT NULL
    );
    CREATE INDEX ledger_by_episode ON ledger (episode);
    CREATE INDEX ledger_by_step ON ledger (run, step, kind, gpu, simulated, usd, seconds);
    CREATE TABLE totals (run TEXT NOT NULL, simulated INTEGER NOT NULL, usd REAL NOT NULL, UNIQUE (run, simulated));
    CREATE TABLE holds (
        name TEXT PRIMARY KEY, usd REAL NOT NULL, run TEXT, simulated INTEGER NOT NULL, lapses REAL NOT NULL
    );
    CREATE TABLE timings (
        provider TEXT NOT NULL, gpu TEXT NOT NULL, task TEXT NOT NULL, model TEXT NOT NULL, jobs INTEGER NOT NULL,
        seconds REAL NOT NULL, UNIQUE (provider, task, gpu, model)
    );
    CREATE TABLE pods (name TEXT PRIMARY KEY, provider TEXT NOT NULL, live INTEGER NOT NULL, record TEXT NOT NULL);
    CREATE INDEX live_pods ON pods (provider, live);
    CREATE TABLE pod_spans (
        pod TEXT NOT NULL, provider TEXT NOT NULL, gpu TEXT NOT NULL, state TEXT NOT NULL, began REAL NOT NULL,
        ended REAL NOT NULL, usd REAL NOT NULL, episode TEXT, simulated INTEGER NOT NULL
    );
    CREATE TABLE pod_jobs (
        provider TEXT NOT NULL, key TEXT NOT NULL, job TEXT NOT NULL, state TEXT NOT NULL, record TEXT NOT NULL,
        UNIQUE (provider, key)
    )
    """,
)
"""Entry N takes a database from format N to N + 1. A released entry is never edited."""

_BUSY_SECONDS = 60


class Database:
    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self._read_only = read_only
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            address = path.as_uri() + "?mode=ro" * read_only
            self._connection = sqlite3.connect(address, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)
        except (OSError, sqlite3.Error) as error:
            raise TrainwrightError(f"cannot use {path.parent} as the home folder: {error}") from error
        self._connection.row_factory = sqlite3.Row
        try:
            self._migrate()
        except (sqlite3.Error, TrainwrightError) as error:
            self.close()
            raise TrainwrightError(f"cannot open {path}: {error}") from error

    @property
    def version(self) -> int:
        return int(self.value("PRAGMA user_version"))

    def _migrate(self) -> None:
        if self.version > len(MIGRATIONS):
            raise TrainwrightError(
                f"it has format {self.version}, and this release reads up to {len(MIGRATIONS)}: upgrade"
            )
        if not self._read_only:
            self._use_wal()
        elif self.version < len(MIGRATIONS):
            self._work_on_a_copy()
        if self.version < len(MIGRATIONS):
            with self.transaction():
                for script in MIGRATIONS[self.version :]:
                    for statement in script.split(";"):
                        self.execute(statement)
                self.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _work_on_a_copy(self) -> None:
        copy = sqlite3.connect("", isolation_level=None)
        with contextlib.closing(self._connection):
            self._connection.backup(copy)
        self._connection, copy.row_factory = copy, sqlite3.Row

    def _use_wal(self) -> None:
        # The switch ignores the busy timeout, and two processes can make a home at the same moment.
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Holds the write lock from the start. Never await inside it. One inside another is part of it."""
        if self._connection.in_transaction:
            yield
            return
        self.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def execute(self, sql: str, *values: Any) -> int:
        """Returns the number of rows changed."""
        return self._connection.execute(sql, values).rowcount

    def rows(self, sql: str, *values: Any) -> list[sqlite3.Row]:
        return self._connection.execute(sql, values).fetchall()

    def stream(self, sql: str, *values: Any) -> Iterator[sqlite3.Row]:
        return self._connection.execute(sql, values)

    def value(self, sql: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, *values)
        return rows[0][0] if rows else None

    def close(self) -> None:
        self._connection.close()
