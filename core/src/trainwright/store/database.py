"""The connection to a home's SQLite database."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tenacity

from trainwright.errors import TrainwrightError
from trainwright.log import get_logger
from trainwright.store.locks import suspended_writer
from trainwright.store.migrations import MIGRATIONS

_BUSY_SECONDS = 60
_BUSY_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_BUSY_RECOVERY)
_SILENT_SECONDS = 3
"""How long a write waits for another process before the user is told."""
_SUSPENDED_SECONDS = 20
"""How long a write waits for a process that is suspended, and so will not finish by itself."""

log = get_logger("home")


class Database:
    """Opens a database and migrates it to the current format. Raises TrainwrightError if that is not possible.

    With `read_only`, the file is never changed: an older format is migrated in a temporary copy.
    """

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self._path = path
        self.is_blocked = False
        """Whether a write has given up waiting for another process, and no transaction has begun since."""
        address = f"{path.as_uri()}?mode=ro" if read_only else path.as_uri()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(address, timeout=_SILENT_SECONDS, isolation_level=None, uri=True)
        except (OSError, sqlite3.Error) as error:
            raise TrainwrightError(f"cannot use {path.parent} as the home folder: {error}") from error
        self._connection.row_factory = sqlite3.Row
        try:
            self._migrate(read_only=read_only)
        except (sqlite3.Error, TrainwrightError) as error:
            self.close()
            raise TrainwrightError(f"cannot open {path}: {error}") from error

    @property
    def version(self) -> int:
        """The database's format."""
        return int(self.value("PRAGMA user_version"))

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Run a block atomically. A nested transaction joins the outer one.

        The block holds the write lock from its start, so it must never await.
        """
        if self._connection.in_transaction:
            yield
            return
        self.execute("BEGIN IMMEDIATE")
        self.is_blocked = False
        with self._connection:
            yield

    def execute(self, sql: str, *values: Any) -> int:
        """Run a statement, and return the number of rows that it changed."""
        return self._run(sql, values).rowcount

    def rows(self, sql: str, *values: Any) -> list[sqlite3.Row]:
        """Return all rows of a query."""
        return self._run(sql, values).fetchall()

    def stream(self, sql: str, *values: Any) -> Iterator[sqlite3.Row]:
        """Yield the rows of a query one at a time."""
        return self._run(sql, values)

    def value(self, sql: str, *values: Any) -> Any:
        """Return the first column of a query's first row, or None if it has no rows."""
        rows = self.rows(sql, *values)
        return rows[0][0] if rows else None

    def add_tables(self, plugin: str, migrations: Sequence[str]) -> None:
        """Create or update a plugin's own tables. Give their names a prefix of the plugin's.

        Each of `migrations` is a script of SQL statements, separated by semicolons. The home remembers how many have
        run, so a later release of the plugin adds a script and never edits one. Raises TrainwrightError if a newer
        release of the plugin has written the tables.
        """
        query = "SELECT version FROM plugin_formats WHERE plugin = ?"
        if self.value(query, plugin) == len(migrations):
            return
        with self.transaction():
            version = self.value(query, plugin) or 0
            if version > len(migrations):
                known = f"this release reads up to {len(migrations)}"
                raise TrainwrightError(f"the tables of {plugin} have format {version}, and {known}: upgrade {plugin}")
            self._run_scripts(migrations[version:])
            self.execute("INSERT OR REPLACE INTO plugin_formats VALUES (?, ?)", plugin, len(migrations))

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()

    def _run(self, sql: str, values: Sequence[Any]) -> sqlite3.Cursor:
        """Run a statement, and wait if another process is writing. Raises TrainwrightError if that takes too long."""
        began, has_warned = time.monotonic(), False
        while True:
            if self.is_blocked and not sql.startswith("SELECT") and (pid := suspended_writer(self._path)):
                raise TrainwrightError(self._describe_block(pid))  # Cleaning up must not wait all over again.
            try:
                return self._connection.execute(sql, values)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode not in _BUSY_CODES or sql.startswith("PRAGMA journal_mode"):
                    raise
            pid = suspended_writer(self._path)
            if time.monotonic() - began > (_SUSPENDED_SECONDS if pid else _BUSY_SECONDS):
                self.is_blocked = True
                raise TrainwrightError(self._describe_block(pid))
            if not has_warned:
                has_warned = True
                log.warning("waiting", cause=self._describe_block(pid))

    def _describe_block(self, suspended_pid: int | None) -> str:
        if suspended_pid:
            advice = f"Continue it with `fg` or `kill -CONT {suspended_pid}`, or end it"
            return f"process {suspended_pid} was suspended while it wrote to {self._path}. {advice}"
        return f"another process is writing to {self._path}. If you have suspended one, continue it or end it"

    def _migrate(self, *, read_only: bool) -> None:
        latest = len(MIGRATIONS)
        if self.version > latest:
            raise TrainwrightError(f"it has format {self.version}, and this release reads up to {latest}: upgrade")
        if not read_only:
            self._use_write_ahead_log()
        if self.version == latest:
            return
        if read_only:
            self._switch_to_a_copy()
        with self.transaction():
            self._run_scripts(MIGRATIONS[self.version :])  # Another process may have migrated it in the meantime.
            self.execute(f"PRAGMA user_version = {latest}")

    def _run_scripts(self, scripts: Sequence[str]) -> None:
        # sqlite3's `executescript` would commit the open transaction.
        for script in scripts:
            for statement in script.split(";"):
                self.execute(statement)

    def _switch_to_a_copy(self) -> None:
        copy = sqlite3.connect("", isolation_level=None)
        copy.row_factory = sqlite3.Row
        with contextlib.closing(self._connection):
            self._connection.backup(copy)
        self._connection = copy

    # This pragma ignores SQLite's busy timeout, and two processes can create a home at the same moment.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_message(match=".*locked"),
        stop=tenacity.stop_after_delay(_BUSY_SECONDS),
        wait=tenacity.wait_fixed(0.05),
        reraise=True,
    )
    def _use_write_ahead_log(self) -> None:
        self.execute("PRAGMA journal_mode = WAL")
