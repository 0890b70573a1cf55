"""One job's waves and attempts, kept in step with the ledger, and the orders that follow from them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection

from airflow_amr.engines import Wave
from airflow_amr.ledger import attempts, jobs
from airflow_amr.model.errors import AuditError, DamagedError, UsageError
from airflow_amr.model.job import Order, Segment, task_index, task_stage
from airflow_amr.model.plan import UNFINISHED, Attempt, WaveRecord
from airflow_amr.model.receipt import segments_in
from airflow_amr.runtime.inputs import segments_digest
from airflow_amr.slice import Slice

log = logging.getLogger(__name__)


class DisplacedError(UsageError):
    """Another process has ended this job or taken it over."""


class TrackedJob:
    def __init__(self, amr: Slice, job_id: str) -> None:
        self.amr, self.id = amr, job_id
        with amr.ledger.reading() as db:
            self.record = jobs.get(db, job_id)
            self.waves = jobs.waves_of(db, job_id)
            self.trials = attempts.trials_of_job(db, job_id)
            known = attempts.of_job(db, job_id)
        self.plan, self.holder = self.record.plan, self.record.holder
        self.maps, self.reduces = self.plan.maps, self.plan.reduces
        self.attempts: dict[str, list[Attempt]] = {task: [] for task in (*self.maps, *self.reduces)}
        for attempt in known:
            self.attempts[attempt.task].append(attempt)
        self._outputs: dict[str, tuple[Segment, ...]] = {}
        self._inputs: dict[tuple[int, ...], dict[str, str]] = {}

    @classmethod
    def take_over(cls, amr: Slice, job_id: str) -> "TrackedJob":
        """Become the job's one driver. Whoever was can no longer change it."""
        with amr.ledger.writing() as db:
            jobs.update(db, job_id, holder=amr.holder)
        job = cls(amr, job_id)
        job.holder = amr.holder
        return job

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self.amr.ledger.writing() as db:
            self.check_held(db)
            yield db

    def check_held(self, db: Connection) -> None:
        state, holder = jobs.state_and_holder(db, self.id)
        if state not in UNFINISHED:
            message = jobs.get(db, self.id).message
            raise DisplacedError(
                f"Job {self.id} is {state}, so it cannot go on. Run it again if you need its output. {message}".strip()
            )
        if holder != self.holder:
            raise DisplacedError(
                f"Another process has taken over job {self.id}, so this one has stopped working on it."
            )

    @property
    def next_wave_id(self) -> str:
        return f"amr-{self.id}-{len(self.waves)}"

    def all_attempts(self) -> Iterator[Attempt]:
        return (attempt for history in self.attempts.values() for attempt in history)

    def find(self, name: str) -> Attempt:
        task, _, number = name.partition(".")
        return self.attempts[task][int(number)]

    def remember(self, attempt: Attempt) -> Attempt:
        self.attempts[attempt.task][attempt.number : attempt.number + 1] = [attempt]
        return attempt

    def update(self, db: Connection, attempt: Attempt, **values: Any) -> Attempt:
        return self.remember(attempts.update(db, self.id, attempt, **values))

    def mark_damaged(self, error: DamagedError) -> None:
        """The attempt whose file this is must run again."""
        name = error.url.removeprefix(f"{self.plan.job.work}/").partition("/")[0]
        attempt = next((each for each in self.all_attempts() if each.name == name), None)
        if attempt is None:
            raise AuditError(f"Something has changed the job's work folder: {error}. Run the job again.")
        if attempt.state in ("unaudited", "passed", "unverifiable"):
            log.warning("A file of %s is damaged, so the task will run again. No worker is blamed: %s.", name, error)
            with self.writing() as db:
                self.update(
                    db,
                    attempt,
                    state="damaged",
                    reason=f"One of its files is damaged, and no worker is blamed: {error}.",
                )

    def _output_of(self, attempt: Attempt) -> tuple[Segment, ...]:
        """A map's segments, one for each reduce."""
        if attempt.name not in self._outputs:
            assert attempt.receipt
            blobs = attempt.receipt.stages[-1].output
            if not blobs:
                with self.amr.ledger.reading() as db:
                    if not (blobs := attempts.partitions(db, self.id, attempt)):
                        self.check_held(db)  # the job has ended, which this explains
            folder = Order(self.plan.job, attempt.task, attempt.number).folder
            self._outputs[attempt.name] = segments_in(folder, blobs)
        return self._outputs[attempt.name]

    def _segments(self, maps: Sequence[int], partition: int) -> tuple[Segment, ...]:
        return tuple(
            self._output_of(self.attempts[task][number])[partition]
            for task, number in zip(self.maps, maps, strict=True)
        )

    def reduce_inputs(self, maps: tuple[int, ...]) -> dict[str, str]:
        """For each reduce, the digest of what it reads from the maps' attempts with these numbers."""
        if maps not in self._inputs:
            self._inputs[maps] = {
                task: segments_digest(self._segments(maps, task_index(task))) for task in self.reduces
            }
        return self._inputs[maps]

    def order(self, attempt: Attempt) -> Order:
        job, index = self.plan.job, task_index(attempt.task)
        if task_stage(attempt.task) == "map":
            return Order(job, attempt.task, attempt.number, split=self.plan.splits[index])
        return Order(job, attempt.task, attempt.number, segments=self._segments(self.waves[attempt.wave].maps, index))

    def wave(self, record: WaveRecord) -> Wave:
        own = [self.find(record.trial)] if record.trial else (a for a in self.all_attempts() if a.wave == record.id)
        return Wave(
            record.id, tuple(map(self.order, own)), record.avoid, self.plan.name, self.plan.properties, record.on
        )
