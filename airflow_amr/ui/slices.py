"""The slices that the pages show: every `amr` connection, and the embedded one, whose name is empty.

Each slice is asked on threads of its own and under a deadline, so one that hangs cannot hold up the others.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import sqlalchemy as sa
from airflow.configuration import conf
from airflow.models import Connection
from airflow.secrets.environment_variables import CONN_ENV_PREFIX, EnvironmentVariablesBackend
from airflow.utils.session import create_session

from airflow_amr.hooks import AmrHook
from airflow_amr.model.errors import AmrError
from airflow_amr.slice import Slice

log = logging.getLogger(__name__)

T = TypeVar("T")
EMBEDDED = ""
DEADLINE_SECONDS = 5.0
FRESH_SECONDS = 10.0
"""How long a change to the connections may go unnoticed."""
_PROBE_SECONDS = 0.05


class Answers(NamedTuple, Generic[T]):
    given: dict[str, T]
    down: dict[str, str]
    """Why each of the others gave none."""


def _connection_ids() -> list[str]:
    with create_session(scoped=False) as session:
        names = set(session.scalars(sa.select(Connection.conn_id).where(Connection.conn_type == "amr")))
    for name in [name.removeprefix(CONN_ENV_PREFIX).lower() for name in os.environ if name.startswith(CONN_ENV_PREFIX)]:
        with suppress(Exception):  # someone else's connection, which does not parse
            connection = EnvironmentVariablesBackend().get_connection(name)
            if connection and connection.conn_type == "amr":
                names.add(name)
    return sorted(names.union(filter(None, conf.getlist("amr", "ui_connections", fallback=""))))


class _Reader:
    """Opens and queries one slice."""

    def __init__(self, name: str) -> None:
        self.name, self.threads = name, ThreadPoolExecutor(4, f"amr-{name}")
        self.failure = ""
        self.probe: Future[object] | None = None
        self._amr: Slice | None = None
        self._checked, self._lock = 0.0, threading.Lock()

    def open(self) -> Slice | None:
        """None until a job has made the slice's ledger. Looking at a page creates nothing."""
        with self._lock:
            if self._amr is None or time.monotonic() - self._checked > FRESH_SECONDS:
                settings = AmrHook(self.name or None).settings()
                if self._amr is None or settings != self._amr.settings:
                    exists = settings.ledger_url or Path(settings.home, "ledger.db").exists()
                    self._amr = Slice(settings) if exists else None
                self._checked = time.monotonic()
            if self._amr:
                self._amr.ledger  # noqa: B018
            return self._amr

    def ask(self, question: Callable[[str, Slice, sa.Connection], T]) -> tuple[str, T] | None:
        """The ledger's id and the answer."""
        amr, answer = self.open(), None
        if amr:
            with amr.ledger.reading() as db:
                answer = amr.ledger.id, question(self.name, amr, db)
        self.failure = ""
        return answer


class Slices:
    def __init__(self) -> None:
        self._readers: dict[str, _Reader] = {}
        self._listed, self._lock = float("-inf"), threading.Lock()

    def names(self) -> list[str]:
        with self._lock:
            if time.monotonic() - self._listed > FRESH_SECONDS:
                self._readers = {
                    name: self._readers.get(name) or _Reader(name) for name in (*_connection_ids(), EMBEDDED)
                }
                self._listed = time.monotonic()
            return list(self._readers)

    def ask(self, question: Callable[[str, Slice, sa.Connection], T], names: Iterable[str]) -> Answers[T]:
        """Of slices that share a ledger, the first answers for all."""
        readers = [reader for name in names if (reader := self._readers.get(name))]
        # One that was down is not waited for again until it has answered a probe.
        for reader in readers:
            if reader.failure and (reader.probe is None or reader.probe.done()):
                reader.probe = reader.threads.submit(reader.ask, lambda _name, _amr, db: db.scalar(sa.select(1)))
                wait([reader.probe], _PROBE_SECONDS)
        down = {reader.name: reader.failure for reader in readers if reader.failure}
        asked = {reader: reader.threads.submit(reader.ask, question) for reader in readers if reader.name not in down}
        wait(asked.values(), DEADLINE_SECONDS)
        by_ledger: dict[str, tuple[str, T]] = {}
        for reader, future in asked.items():
            try:
                if answer := future.result(0):
                    by_ledger.setdefault(answer[0], (reader.name, answer[1]))
            except Exception as error:
                future.cancel()
                down[reader.name] = reader.failure = _explain(reader.name, error)
        return Answers(dict(by_ledger.values()), down)


def _explain(name: str, error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"Its ledger did not answer in {DEADLINE_SECONDS:g} seconds."
    if isinstance(error, AmrError):
        return str(error)
    log.error("Slice %r could not be read.", name, exc_info=error)
    return f"It failed with {type(error).__name__}; the API server's log has the details."
