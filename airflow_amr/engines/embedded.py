"""The engine that runs tasks as processes on this machine. Its workers are the named slots local-0, local-1, ..."""

import re
import time
from collections import deque
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from airflow_amr.engines.base import Ended, Wave, WaveStatus
from airflow_amr.engines.processes import Call, ProcessPool
from airflow_amr.model.errors import AmrError, InternalError, UsageError
from airflow_amr.model.job import Order
from airflow_amr.model.value import Value
from airflow_amr.runtime.task import run_task
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.signing import SigningKey


class Assignment(Value):
    order: Order
    worker: str
    key: str


def work(assignment: Assignment, storage: Storage, scratch: Path) -> str:
    return run_task(storage, assignment.order, assignment.worker, scratch, SigningKey.from_pem(assignment.key))


class _Running(NamedTuple):
    wave: str
    attempt: str
    call: Call
    started: float


class EmbeddedEngine:
    poll_seconds = 0.5

    def __init__(self, pool: ProcessPool, slots: int, key_of: Callable[[str], SigningKey]) -> None:
        self._pool, self._slots, self._key_of = pool, slots, key_of
        self._queue: deque[tuple[Wave, Order]] = deque()
        self._running: dict[str, _Running] = {}
        self._ended: dict[str, list[Ended]] = {}
        self._avoided: dict[str, frozenset[str]] = {}
        self._last_used: dict[tuple[str, str], float] = {}
        """By job and worker, so that who gets a job's first tasks does not depend on earlier jobs."""

    def workers(self) -> None:
        return None

    def identity(self) -> None:
        return None

    def submit(self, wave: Wave) -> None:
        self._ended[wave.id], self._avoided[wave.id] = [], wave.avoid
        # A later wave is a rerun, and goes first so that a job that must fail does so early.
        self._queue.extendleft((wave, order) for order in reversed(wave.orders))
        self._advance()

    def attach(self, wave: Wave) -> bool:
        return wave.id in self._ended

    def poll(self, wave: Wave) -> WaveStatus:
        self._advance()
        ended = self._ended[wave.id]
        return WaveStatus(tuple(ended), len(ended) == len(wave.orders))

    def keep_off(self, wave: Wave, workers: frozenset[str]) -> None:
        self._avoided[wave.id] |= workers

    def kill(self, wave_id: str) -> None:
        self._queue = deque(entry for entry in self._queue if entry[0].id != wave_id)
        for worker, running in list(self._running.items()):
            if running.wave == wave_id:
                self._running.pop(worker).call.cancel()
        self._ended.pop(wave_id, None)

    def _advance(self) -> None:
        for worker, (wave_id, attempt, call, started) in list(self._running.items()):
            if call.done():
                del self._running[worker]
                try:
                    receipt, reason = call.result(str), ""
                except (InternalError, UsageError):
                    raise
                except AmrError as error:
                    receipt, reason = None, str(error)
                self._ended[wave_id].append(Ended(attempt, worker, receipt, reason, started, time.time()))
        while self._queue and len(self._running) < self._slots and self._queue[0][0].on not in self._running:
            wave, order = self._queue.popleft()
            worker = wave.on or self._free_worker(order.job.id, self._avoided[wave.id])
            call = self._pool.start(f"{__name__}:work", Assignment(order, worker, self._key_of(worker).pem))
            self._running[worker] = _Running(wave.id, order.attempt, call, time.time())
            self._last_used[order.job.id, worker] = time.monotonic()

    def _free_worker(self, job_id: str, avoid: frozenset[str]) -> str:
        free = [name for name in slot_names(self._slots, avoid) if name not in self._running]
        return min(free, key=lambda name: self._last_used.get((job_id, name), 0))


def slot_names(slots: int, avoid: frozenset[str]) -> list[str]:
    """A slot whose name is avoided takes the next one."""
    return list(islice((name for number in count() if (name := f"local-{number}") not in avoid), slots))


def is_slot_name(name: str) -> bool:
    return re.fullmatch(r"local-(0|[1-9][0-9]*)", name) is not None
