"""What an engine must do. `Engine` is the whole contract, and nothing outside an engine asks which one it is.

An engine runs a wave of tasks on or off named workers, says who ran what, and can be reattached to and killed. It is
trusted for one thing: which worker ran an attempt, and which receipt that worker handed in. It knows nothing of audits.

To add one, subclass `Engine`, have each worker call `airflow_amr.runtime.task.run_task`, and name the class in the
entry point group `airflow_amr.engines`. tests/engines/contract.py holds every engine to what is written here.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

from airflow_amr.model.cluster import ClusterSettings
from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import Order
from airflow_amr.model.value import Value
from airflow_amr.storage.filesystems import Storage, resolve

if TYPE_CHECKING:
    from airflow_amr.engines.pool import ProcessPool
    from airflow_amr.support.signing import SigningKey

ENTRY_POINTS = "airflow_amr.engines"


class Wave(Value):
    """Tasks of one job that are handed to an engine together."""

    id: str
    """Unique and lower-case. It is in the ledger before the engine sees it, so a retry can find the wave again."""
    orders: tuple[Order, ...]
    avoid: frozenset[str] = frozenset()
    name: str = ""
    properties: dict[str, str] = {}
    """The request's Hadoop properties, such as queue and memory."""
    on: str = ""
    """The one worker that must run it. Such a wave has one order, which an earlier wave may have had too."""
    likely_next: tuple[Order, ...] = ()
    """A hint: the reduces that should follow these maps, as yet without segments. They may never be submitted."""

    @property
    def job_id(self) -> str:
        return self.orders[0].job.id


class Ended(Value):
    """The engine's record of one attempt. Neither the worker's name nor the digest comes from the work folder."""

    attempt: str
    worker: str
    receipt: str | None
    """The digest of the receipt, which is its name in the order's folder. None if the attempt was lost."""
    reason: str = ""
    """Why it was lost."""
    started: float | None = None
    ended: float | None = None
    """Seconds since the epoch."""


class WaveStatus(Value):
    ended: tuple[Ended, ...]
    """Every attempt that has ended so far."""
    done: bool
    """Nothing more will end. Attempts that have not are lost, for `reason`."""
    reason: str = ""


class EngineSettings(Value):
    home: str
    root: str
    """As the user gave it, which may be empty or relative."""
    workers: int
    cluster: ClusterSettings


class SliceServices(Protocol):
    """What a slice lends to its engine. Each part is set up when it is first used."""

    @property
    def storage(self) -> Storage: ...

    @property
    def pool(self) -> "ProcessPool": ...

    def key_for_worker(self, name: str) -> "SigningKey":
        """For a worker that cannot keep a key of its own."""

    def secret_for(self, label: str) -> bytes:
        """32 bytes, the same in every process of the slice, and known to no worker."""


class Engine(ABC):
    """Methods raise OutageError when the engine cannot be reached, and UsageError when it refuses the job."""

    poll_seconds: ClassVar[float] = 0.5
    runs_detached: ClassVar[bool] = False
    """Its waves outlive the process that submitted them, so an Airflow task can defer and another can `attach`."""
    slow_to_start: ClassVar[bool] = False
    """A wave costs seconds, so reruns wait to go together, and the command shows the engine's progress."""
    workers_keep_keys: ClassVar[bool] = False
    """A worker's key is known to it alone, so its signature counts as evidence for a third party."""
    first_worker: ClassVar[str] = ""
    """A name that every installation has, if there is one. A drill that names no worker uses it."""

    def __init__(self, settings: EngineSettings, services: SliceServices) -> None:
        """Must be quick, and reach nothing: commands that only read ask an engine where its paths lead."""
        self.settings, self.services = settings, services

    # Running waves.

    @abstractmethod
    def submit(self, wave: Wave) -> None:
        """Start the wave and return without waiting. Tasks go to `wave.on` if it is set, and never to `wave.avoid`."""

    @abstractmethod
    def attach(self, wave: Wave) -> bool:
        """Follow a wave that was submitted earlier. False if the engine has no trace of it."""

    @abstractmethod
    def poll(self, wave: Wave) -> WaveStatus:
        """Say, without blocking for long, what has ended. A task whose program fails ends with a receipt too."""

    @abstractmethod
    def keep_off(self, wave: Wave, workers: frozenset[str]) -> None:
        """Start no more of a live wave's tasks on these workers. A task that one of them turns down ends as lost."""

    @abstractmethod
    def kill(self, job_id: str) -> None:
        """End all that is running or waiting for the job, whoever submitted it. There may be nothing."""

    # Its workers.

    @abstractmethod
    def workers(self) -> frozenset[str] | None:
        """Those that can take tasks now, or None if the engine makes new ones as it needs them."""

    def workers_in_use(self, avoid: frozenset[str]) -> list[str]:
        """Those that a new job's tasks would go to."""
        return sorted((self.workers() or frozenset()) - avoid)

    def has_worker(self, name: str) -> bool:
        return name in (self.workers() or ())

    def identity(self) -> str | None:
        """The storage user that workers act as, or None if it is this process's own."""
        return None

    def search_path(self) -> str | None:
        """The workers' PATH, if it is known, so that a job whose program is missing can be refused at once."""
        return None

    # Where paths lead.

    def default_filesystem(self) -> str:
        """The `scheme://authority` of a path that has none. Empty for this machine."""
        return ""

    def working_folder(self) -> str:
        """Where a command's relative data paths start."""
        return str(Path.cwd())

    def root(self) -> str:
        """The URL of the slice's root, which its workers can reach."""
        return resolve(self.settings.root or ".", self.settings.home)

    def locate(self, path: str, base: str) -> str:
        return resolve(self.default_filesystem() + path if path.startswith("/") else path, base)

    def unused_files(self, days: float) -> list[str]:
        """The URLs of what the engine has stored for itself and not needed for so long, for `amr gc` to remove."""
        return []


def find_engine(name: str) -> type[Engine]:
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        raise UsageError(
            f"There is no engine named {name!r}. Use one of {', '.join(sorted(installed.names))}, or install a "
            "package that adds it."
        )
    engine: type[Engine] = installed[name].load()
    return engine
