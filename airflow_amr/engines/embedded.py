"""The engine that runs tasks as processes on this machine. Its workers are the named slots local-0, local-1, ..."""

import os
import re
import time
from collections import defaultdict, deque
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from airflow_amr.engines import Ended, Engine, EngineSettings, SliceServices, Wave, WaveStatus
from airflow_amr.engines.pool import Call
from airflow_amr.model.errors import AmrError, InternalError, UsageError
from airflow_amr.model.job import Order
from airflow_amr.model.value import Value
from airflow_amr.storage.filesystems import Storage
from airflow_amr.support.signing import SigningKey


class Assignment(Value):
    order: Order
    worker: str
    key: str


def work(assignment: Assignment, storage: Storage, scratch: Path) -> str:
    from airflow_amr.runtime.task import run_task  # only a worker's process needs the runtime, and it has it loaded

    return run_task(storage, assignment.order, assignment.worker, scratch, SigningKey.from_pem(assignment.key))


class _Running(NamedTuple):
    wave: Wave
    attempt: str
    call: Call
    started: float


class EmbeddedEngine(Engine):
    first_worker = "local-0"

    def __init__(self, settings: EngineSettings, services: SliceServices) -> None:
        super().__init__(settings, services)
        self._slots = settings.workers
        self._waves: dict[str, list[str]] = defaultdict(list)
        self._queue: deque[tuple[Wave, Order]] = deque()
        self._running: dict[str, _Running] = {}
        self._ended: dict[str, list[Ended]] = {}
        self._avoided: dict[str, frozenset[str]] = {}
        self._last_used: dict[tuple[str, str], float] = {}
        """By job and worker, so that who gets a job's first tasks does not depend on earlier jobs."""

    def workers(self) -> None:
        return None

    def workers_in_use(self, avoid: frozenset[str]) -> list[str]:
        """A slot whose name is avoided takes the next one."""
        return list(islice((name for number in count() if (name := f"local-{number}") not in avoid), self._slots))

    def has_worker(self, name: str) -> bool:
        return re.fullmatch(r"local-(0|[1-9][0-9]*)", name) is not None

    def search_path(self) -> str:
        return os.environ.get("PATH", os.defpath)

    def submit(self, wave: Wave) -> None:
        self._ended[wave.id], self._avoided[wave.id] = [], wave.avoid
        self._waves[wave.job_id].append(wave.id)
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

    def kill(self, job_id: str) -> None:
        self._queue = deque(entry for entry in self._queue if entry[0].job_id != job_id)
        for worker, running in list(self._running.items()):
            if running.wave.job_id == job_id:
                self._running.pop(worker).call.cancel()
        for wave_id in self._waves.pop(job_id, ()):
            del self._ended[wave_id], self._avoided[wave_id]

    def _advance(self) -> None:
        for worker, (wave, attempt, call, started) in list(self._running.items()):
            if call.done():
                del self._running[worker]
                try:
                    receipt, reason = call.result(str), ""
                except (InternalError, UsageError):
                    raise
                except AmrError as error:
                    receipt, reason = None, str(error)
                self._ended[wave.id].append(Ended(attempt, worker, receipt, reason, started, time.time()))
        while self._queue and len(self._running) < self._slots and self._queue[0][0].on not in self._running:
            wave, order = self._queue.popleft()
            worker = wave.on or self._free_worker(order.job.id, self._avoided[wave.id])
            call = self.services.pool.start(
                f"{__name__}:work", Assignment(order, worker, self.services.key_for_worker(worker).pem)
            )
            self._running[worker] = _Running(wave, order.attempt, call, time.time())
            self._last_used[order.job.id, worker] = time.monotonic()

    def _free_worker(self, job_id: str, avoid: frozenset[str]) -> str:
        free = [name for name in self.workers_in_use(avoid) if name not in self._running]
        return min(free, key=lambda name: self._last_used.get((job_id, name), 0))
