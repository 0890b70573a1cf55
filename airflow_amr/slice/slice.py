"""An open slice. Each of its parts is set up, and its libraries imported, when it is first used."""

import secrets
import socket
import threading
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from airflow_amr.engines.base import Engine
from airflow_amr.engines.processes import ProcessPool
from airflow_amr.model.errors import UsageError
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


class Slice:
    def __init__(self, settings: Settings, *, warm: bool = False) -> None:
        """With `warm`, the processes that will run and audit tasks get ready while this one does."""
        self.settings, self.home = settings, Path(settings.home)
        self.stopping = threading.Event()
        """Set this, from a signal handler or another thread, to end the job that is being driven."""
        process = psutil.Process()
        self.holder = f"{socket.gethostname()} {process.pid} {process.create_time():.0f} {secrets.token_hex(4)}"
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            if warm:
                self.pool  # noqa: B018
        except OSError as error:
            raise UsageError(f"Cannot use {self.home} as the slice's home: {error.strerror}. Set AMR_HOME.") from error

    def __enter__(self) -> "Slice":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for name in ("pool", "ledger"):
            if name in self.__dict__:
                self.__dict__.pop(name).close()

    @cached_property
    def storage(self) -> Storage:
        return Storage(self.settings.storage)

    @cached_property
    def pool(self) -> ProcessPool:
        return ProcessPool(self.home / "scratch", _PRELOADED, self.settings.storage)

    @cached_property
    def ledger(self) -> "Ledger":
        from sqlalchemy import URL

        from airflow_amr.ledger.database import Ledger

        return Ledger(self.settings.ledger_url or URL.create("sqlite", database=str(self.home / "ledger.db")))

    @cached_property
    def key(self) -> "SigningKey":
        from airflow_amr.ledger.keys import AUDITORS
        from airflow_amr.storage.signing import SigningKey

        pem = self.settings.signing_key
        return self._enrolled(
            AUDITORS, SigningKey.from_pem(pem) if pem else SigningKey.load_or_create(self.home / "auditor.key")
        )

    def _enrolled(self, holder: str, key: "SigningKey") -> "SigningKey":
        from airflow_amr.ledger import keys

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
