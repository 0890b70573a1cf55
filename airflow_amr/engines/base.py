"""What the loop asks of an engine."""

from typing import Protocol, runtime_checkable

from airflow_amr.model.job import Order
from airflow_amr.model.value import Value

STANDBY_SUFFIX = "-standby"


class Wave(Value):
    id: str
    """Unique and lower-case. It is in the ledger before the engine sees it, so a retry can find the wave again."""
    orders: tuple[Order, ...]
    avoid: frozenset[str] = frozenset()
    name: str = ""
    properties: dict[str, str] = {}
    """The request's Hadoop properties, such as queue and memory."""
    on: str = ""
    """The one worker that must run it. Such a wave has one order, which an earlier wave may have had too."""
    standby: "Wave | None" = None
    """The reduces that should follow these maps, as yet without segments. An engine may get ready for them."""

    @property
    def is_standby(self) -> bool:
        return self.id.endswith(STANDBY_SUFFIX)


class Ended(Value):
    """The master's record of one attempt. Neither the worker's name nor the digest comes from the work folder."""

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


class Engine(Protocol):
    """Methods raise OutageError when the master cannot be reached, and UsageError when it refuses the job."""

    poll_seconds: float

    def workers(self) -> frozenset[str] | None:
        """The workers that can take tasks now, or None if the engine makes new ones as it needs them."""

    def identity(self) -> str | None:
        """The storage user that workers act as, or None if it is this process's own."""

    def submit(self, wave: Wave) -> None:
        """Start the wave and return without waiting for it."""

    def attach(self, wave: Wave) -> bool:
        """Follow a wave that an earlier process submitted. False if the engine has no trace of it."""

    def poll(self, wave: Wave) -> WaveStatus:
        """Say, without blocking for long, what has ended."""

    def keep_off(self, wave: Wave, workers: frozenset[str]) -> None:
        """Start no more of a live wave's tasks on these workers. A task that one of them turns down ends as lost."""

    def kill(self, wave_id: str) -> None:
        """End the wave if it is live, whoever submitted it."""


@runtime_checkable
class StandbyEngine(Protocol):
    """An engine on which a wave is costly to start, and which looks at `Wave.standby`."""

    def stands_by(self, wave_id: str) -> bool:
        """Whether this standby can still be submitted. Until it is, or is killed, it may hold workers."""
