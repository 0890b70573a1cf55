"""Opens the ledger, on SQLite or PostgreSQL, and brings its tables up to date."""

import logging
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection
from sqlalchemy.exc import ArgumentError, DBAPIError

from airflow_amr.ledger import tables
from airflow_amr.model.errors import OutageError, UsageError

log = logging.getLogger(__name__)

MIGRATIONS = Path(__file__).with_name("migrations")
_WRITE_LOCK = 0x616D72  # "amr", as PostgreSQL's advisory lock
_BUSY_SECONDS = 0.25
"""SQLite's own wait for a lock. No signal handler can run until it ends."""
_QUIET_SECONDS, _PATIENCE_SECONDS, _STOPPING_PATIENCE_SECONDS, _IMPATIENT_SECONDS = 2, 300, 1, 10

_version = sa.Table(tables.VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True))


class NoLedgerError(UsageError):
    """A ledger that was to be opened, and not made, is not there."""


class Ledger:
    """Writers take turns, so a transaction may read, decide and write with no thought of others."""

    def __init__(self, url: str | sa.URL, *, existing: bool = False, stopping: threading.Event | None = None) -> None:
        """With `existing`, none is made. Once `stopping` is set, waits for a lock last about a second in all."""
        self._stopping, self._waited_while_stopping = stopping or threading.Event(), 0.0
        self._impatient_until = 0.0
        try:
            url = sa.make_url(url)
            self._sqlite = url.get_backend_name() == "sqlite"
            if not self._sqlite and "@" in f"{url.host}{url.database}":  # the rest of a password, which errors show
                raise ArgumentError
            options: dict[str, Any] = (
                {"timeout": _BUSY_SECONDS, "isolation_level": None} if self._sqlite else {"connect_timeout": 20}
            )
            self._engine = sa.create_engine(
                url, connect_args=options, hide_parameters=True, pool_pre_ping=not self._sqlite
            )
        except (ArgumentError, ImportError, ValueError) as error:
            raise UsageError(
                f"The ledger's URL cannot be used ({type(error).__name__}). Give sqlite:///PATH, or "
                "postgresql+psycopg://... after installing airflow-amr[postgres]. In a password, write @ as %40."
            ) from None
        self._place = self._engine.url.set(query={})  # it prints without its password, but a query can hold one too
        if self._sqlite:
            sa.event.listen(self._engine, "do_execute", self._execute_on_sqlite)
        revision = None
        if not (existing and self._sqlite and not Path(url.database or "").exists()):  # connecting would make the file
            with self.reading() as db:
                revision = _revision(db)
        if existing and revision is None:
            self.close()
            raise NoLedgerError(f"There is no ledger at {self._place}.")
        if revision != tables.REVISION:
            self._upgrade()
        with self.reading() as db:
            self.id: str = db.execute(sa.select(tables.ledger.c.id)).scalar_one()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as db:
                yield db
        except DBAPIError as error:
            if isinstance(error, sa.exc.IntegrityError | sa.exc.ProgrammingError):
                raise
            raise OutageError(f"The ledger at {self._place} failed: {error.orig}") from error

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self.reading() as db:
            if self._sqlite:
                db.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                lock = sa.select(sa.func.pg_try_advisory_xact_lock(_WRITE_LOCK))
                self._wait_until(lambda: bool(db.execute(lock).scalar()))
            yield db
            if self._sqlite and db.in_transaction():
                db.exec_driver_sql("COMMIT")  # as a statement, so that it waits for readers as any other does
            db.commit()

    def _execute_on_sqlite(self, cursor: sqlite3.Cursor, statement: str, parameters: Any, _: object) -> bool:
        """Reads, BEGIN and COMMIT can find the file locked, and each can then be tried again."""

        def executed() -> bool:
            try:
                cursor.execute(statement, parameters)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
                return False
            return True

        self._wait_until(executed)
        return True

    def _wait_until(self, got_lock: Callable[[], bool]) -> None:
        began = last = time.monotonic()
        while not got_lock():
            now = time.monotonic()
            if self._stopping.is_set():
                self._waited_while_stopping += now - last
            if now - began > _PATIENCE_SECONDS:  # clearing up after this error must not wait as long again
                self._impatient_until = now + _IMPATIENT_SECONDS
            if now < self._impatient_until or self._waited_while_stopping > _STOPPING_PATIENCE_SECONDS:
                raise OutageError(
                    f"The ledger at {self._place} is locked by another process. End that process or let it finish, "
                    "then try again."
                )
            if last - began <= _QUIET_SECONDS < now - began:
                log.warning("The ledger at %s is locked by another process. Waiting for it.", self._place)
            last = now
            time.sleep(0.01)

    def close(self) -> None:
        self._engine.dispose()

    def _upgrade(self) -> None:
        with self.writing() as db:
            revision = _revision(db)
            if revision is None:  # a new ledger needs no Alembic, whose import takes longer than a small job
                tables.metadata.create_all(db)
                _version.create(db)
                db.execute(_version.insert().values(version_num=tables.REVISION))
                db.execute(tables.ledger.insert().values(id=uuid.uuid4().hex))
            elif revision > tables.REVISION:
                raise UsageError(
                    f"The ledger at {self._place} has version {revision}, and this airflow-amr knows only "
                    f"{tables.REVISION}. Upgrade airflow-amr."
                )
            elif revision < tables.REVISION:
                migrate(db)


def migrate(db: Connection) -> None:
    from alembic import command, config

    settings = config.Config(attributes={"connection": db})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, "head")


def _revision(db: Connection) -> str | None:
    if not sa.inspect(db).has_table(tables.VERSION_TABLE):
        return None
    return db.execute(sa.select(_version.c.version_num)).scalar()
