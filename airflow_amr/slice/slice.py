"""An open slice. Each of its parts is set up, and its libraries imported, when it is first used."""

import secrets
import socket
import tempfile
import threading
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from airflow_amr.engines.base import Engine
from airflow_amr.engines.processes import ProcessPool
from airflow_amr.model.errors import AmrError, UsageError
from airflow_amr.slice.settings import Settings, cores
from airflow_amr.storage.filesystems import Storage

if TYPE_CHECKING:
    from airflow_amr.ledger.database import Ledger
    from airflow_amr.storage.signing import SigningKey

_PRELOADED = (
    "airflow_amr.engines.embedded",
    "airflow_amr.audit.auditor",
    # These would otherwise be imported on first use, by every task again.
    "airflow_amr.storage.formats.text",
    "numpy.ma",
    "numpy.random",
    "concurrent.futures.thread",
)


class StoppedError(AmrError):
    """Someone asked for the job to end."""

    def __init__(self, message: str = "The job was stopped.") -> None:
        super().__init__(message)


class Slice:
    def __init__(self, settings: Settings, *, warm: bool = False, existing: bool = False) -> None:
        """With `warm`, the processes that will run and audit tasks get ready while this one does.

        With `existing`, no home, ledger or key is made. Using one that is missing is an error that names the home.
        """
        self.settings, self.home, self._existing = settings, Path(settings.home), existing
        self._temporary = ExitStack()
        self.stopping = threading.Event()
        """Set this, from a signal handler or another thread, to end the job that is being driven."""
        self.committing = threading.Event()
        """Set when a job's output is about to be swapped in. From then on, a signal handler should not raise."""
        process = psutil.Process()
        self.holder = f"{socket.gethostname()} {process.pid} {process.create_time():.0f} {secrets.token_hex(4)}"
        try:
            if not existing:
                self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            if warm:
                self.pool  # noqa: B018
        except OSError as error:
            raise UsageError(f"Cannot use {self.home} as the slice's home: {error.strerror}. Set AMR_HOME.") from error

    def __str__(self) -> str:
        return f"the slice in {self.home}"

    def __enter__(self) -> "Slice":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check_stopping(self) -> None:
        if self.stopping.is_set():
            raise StoppedError

    def close(self) -> None:
        for name in ("pool", "ledger"):
            if name in self.__dict__:
                self.__dict__.pop(name).close()
        self._temporary.close()

    @cached_property
    def storage(self) -> Storage:
        return Storage(self.settings.storage)

    @cached_property
    def pool(self) -> ProcessPool:
        scratch = self.home / "scratch"
        if self._existing and not scratch.is_dir():
            scratch = Path(self._temporary.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        return ProcessPool(scratch, _PRELOADED, self.settings.storage)

    @cached_property
    def ledger(self) -> "Ledger":
        from sqlalchemy import URL

        from airflow_amr.ledger.database import Ledger, NoLedgerError

        url = self.settings.ledger_url or URL.create("sqlite", database=str(self.home / "ledger.db"))
        try:
            return Ledger(url, existing=self._existing, stopping=self.stopping)
        except NoLedgerError as error:
            raise NoLedgerError(
                f"No job has run in {self}. {error} Set AMR_HOME to the home of the slice that you mean, and "
                "AMR_LEDGER_URL if its ledger is shared."
            ) from None

    @property
    def opened_ledger(self) -> bool:
        return "ledger" in self.__dict__

    @property
    def has_ledger(self) -> bool:
        """False only for a slice that was opened as `existing`."""
        from airflow_amr.ledger.database import NoLedgerError

        try:
            return bool(self.ledger)
        except NoLedgerError:
            return False

    @cached_property
    def key(self) -> "SigningKey":
        from airflow_amr.ledger.keys import AUDITORS
        from airflow_amr.storage.signing import SigningKey

        pem, file = self.settings.signing_key, self.home / "auditor.key"
        if self._existing and not (pem or file.exists()):
            raise UsageError(
                f"There is no signing key in {self}. Set AMR_HOME to the home of the slice that you mean, or "
                "AMR_SIGNING_KEY to its key."
            )
        return self._enrolled(AUDITORS, SigningKey.from_pem(pem) if pem else SigningKey.load_or_create(file))

    def _enrolled(self, holder: str, key: "SigningKey") -> "SigningKey":
        from airflow_amr.ledger import keys

        with self.ledger.reading() as db:
            enrolled = keys.is_enrolled(db, holder, key.public)
        if not (enrolled or self._existing):
            with self.ledger.writing() as db:
                keys.enrol(db, holder, key.public)
        return key

    @cached_property
    def root(self) -> str:
        from airflow_amr.storage.filesystems import resolve

        if self.settings.engine == "embedded":
            return resolve(self.settings.root or ".", str(self.home))
        return self.locate(self.settings.root or "amr", self.working_folder)

    @cached_property
    def working_folder(self) -> str:
        """Where a command's relative data paths start: the current folder, or on Hadoop the user's home on HDFS."""
        if self.settings.engine == "embedded":
            return str(Path.cwd())
        from airflow_amr.engines.hadoop.conf import home_folder

        return home_folder(self.settings.cluster)

    @cached_property
    def default_filesystem(self) -> str:
        """Where a path that has no scheme lies: on Hadoop, as there, the cluster's default file system."""
        if self.settings.engine == "embedded":
            return ""
        from airflow_amr.engines.hadoop.conf import default_filesystem

        return default_filesystem(self.settings.cluster)

    def locate(self, path: str, base: str | None = None) -> str:
        """The URL of a data path: absolute, a URL, or relative to `base`, by default the slice's root."""
        from airflow_amr.storage.filesystems import resolve

        return resolve(self.default_filesystem + path if path.startswith("/") else path, base or self.root)

    @cached_property
    def engine(self) -> Engine:
        if self.settings.engine == "hadoop":
            from airflow_amr.engines.hadoop.engine import HadoopEngine

            return HadoopEngine(
                self.storage,
                self.settings.cluster,
                self.root,
                self.home / "submissions",
                lambda label: self.key.secret_for(f"engine {label}".encode()),
            )
        from airflow_amr.engines.embedded import EmbeddedEngine

        key_of = cache(lambda worker: self._enrolled(worker, self.key.derive(worker)))
        return EmbeddedEngine(self.pool, self.settings.workers or cores(), key_of)

    def may_have_worker(self, name: str) -> bool:
        from airflow_amr.engines.embedded import is_slot_name

        available = self.engine.workers()
        return is_slot_name(name) if available is None else name in available

    def workers_in_use(self, quarantined: frozenset[str]) -> list[str]:
        """Those that a new job's tasks would go to."""
        from airflow_amr.engines.embedded import slot_names

        available = self.engine.workers()
        return (
            slot_names(self.settings.workers or cores(), quarantined)
            if available is None
            else sorted(available - quarantined)
        )


def has_ended(holder: str) -> bool:
    """Whether the process that this names is known to be gone."""
    host, pid, created, _ = holder.split()
    try:
        process = psutil.Process(int(pid))
        gone = abs(process.create_time() - int(created)) > 2 or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        gone = True
    return gone and host == socket.gethostname()
