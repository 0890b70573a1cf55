"""Hands waves to the engine, and pins the receipt of each attempt that ends."""

import logging
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from airflow_amr.audit.judge import pin
from airflow_amr.driver.credentials import with_credentials
from airflow_amr.driver.decide import Decision, Run, give_up
from airflow_amr.driver.tracking import TrackedJob
from airflow_amr.engines import Ended, Wave
from airflow_amr.ledger import attempts, chain, jobs, keys
from airflow_amr.model.errors import AuditError, DamagedError, InputChangedError, ProgramAtFaultError
from airflow_amr.model.job import Order, task_stage
from airflow_amr.model.plan import Attempt, WaveRecord
from airflow_amr.model.receipt import Counters, Failure, Receipt
from airflow_amr.model.value import Blob
from airflow_amr.model.wording import printable
from airflow_amr.runtime.inputs import check_unchanged
from airflow_amr.runtime.stage import encode_partitions, open_result
from airflow_amr.storage.blobs import read_small, segment_chunks
from airflow_amr.storage.formats import input_format

log = logging.getLogger(__name__)

_MOST_STDERR_BYTES = 1 << 20
MAX_LIVE_WAVES = 3


class Dispatcher:
    def __init__(self, job: TrackedJob) -> None:
        self._job, self._engine = job, job.amr.engine
        self.live: dict[str, Wave] = {}
        self._seen: set[str] = set()
        self._kept_off: frozenset[str] = frozenset()
        for record in [record for record in job.waves.values() if record.live and not record.trial]:
            wave = job.wave(record)
            if wave.orders and self._engine.attach(wave):
                log.info("Found the tasks that an earlier try started (%s), and will wait for them.", wave.id)
                self.live[wave.id] = wave
            else:
                self._close(wave, "abandoned", "")

    def keep_off(self, barred: frozenset[str]) -> None:
        """Tasks that are queued must not go to a worker that has been barred since."""
        if not barred <= self._kept_off:
            self._kept_off |= barred
            for wave in self.live.values():
                if newly := self._kept_off - wave.avoid:
                    self._engine.keep_off(wave, newly)

    def start(self, decision: Decision, quarantined: frozenset[str]) -> None:
        """Tasks that must keep off the same workers go in one wave."""
        available, barred = self._engine.workers(), decision.barred | quarantined
        if available is not None and not available - barred:
            raise self._no_worker(decision, available, quarantined)
        if self._engine.slow_to_start and self.live:
            return
        waves: dict[tuple[str, frozenset[str], str], list[Run]] = defaultdict(list)
        for run in decision.runs:
            fresh = available is None or available - barred - run.had_it
            waves[task_stage(run.task), barred | run.had_it if fresh else barred, run.on].append(run)
        for (stage, avoid, _), runs in list(waves.items())[: MAX_LIVE_WAVES - len(self.live)]:
            self._submit(runs, avoid, decision.maps if stage == "reduce" else ())

    def _no_worker(self, decision: Decision, available: frozenset[str], quarantined: frozenset[str]) -> AuditError:
        causes = {
            "in quarantine": available & quarantined,
            "wrong earlier in this job": available & decision.barred - quarantined,
        }
        listed = "; ".join(f"{cause}: {', '.join(sorted(names))}" for cause, names in causes.items() if names)
        task = decision.runs[0].task
        wrong = [attempt for attempt in self._job.attempts[task] if attempt.state == "wrong"]
        advice = give_up(task, wrong) if wrong else "Add workers, or release one with `amr workers release NAME`."
        kind = ProgramAtFaultError if wrong else AuditError
        return kind(f"No worker is left to run task {task} ({listed or 'none is up'}). {advice}")

    def _submit(self, runs: Sequence[Run], avoid: frozenset[str], maps: tuple[int, ...]) -> None:
        job, on = self._job, runs[0].on
        record = WaveRecord(job.next_wave_id, avoid, maps, on=on)
        started = [Attempt(run.task, len(job.attempts[run.task]), record.id, input=run.input) for run in runs]
        with job.writing() as db:
            jobs.add_wave(db, job.id, record)
            attempts.add(db, job.id, started)
        job.waves[record.id] = record
        for attempt in started:
            job.remember(attempt)
        tasks = [run.task for run in runs]
        named = ", ".join(tasks) if len(tasks) < 5 else f"{len(tasks):,} {task_stage(tasks[0])} tasks"
        where = f" on {on}, for the drill" if on else f", but not on {', '.join(sorted(avoid))}" if avoid else ""
        log.info("Running %s%s.", named, where)
        wave = self.live[record.id] = job.wave(record)
        reduces_are_next = tasks == job.maps and not on and not any(job.attempts[task] for task in job.reduces)
        reduces = [Order(job.plan.job, task, 0) for task in job.reduces if reduces_are_next]
        orders = with_credentials(job.amr, job.plan, [*wave.orders, *reduces])
        self._engine.submit(replace(wave, orders=orders[: len(runs)], likely_next=orders[len(runs) :]))

    def collect(self) -> None:
        for wave in list(self.live.values()):
            status = self._engine.poll(wave)
            for ended in status.ended:
                if ended.attempt not in self._seen and (attempt := self._job.find(ended.attempt)).state == "running":
                    self._pin(attempt, ended, wave)
                self._seen.add(ended.attempt)
            if status.done:
                self._close(wave, "lost", status.reason or "the engine finished without running it")
                del self.live[wave.id]

    def _close(self, wave: Wave, state: str, reason: str) -> None:
        job = self._job
        with job.writing() as db:
            for order in wave.orders:
                if (attempt := job.find(order.attempt)).state == "running":
                    job.update(db, attempt, state=state, reason=printable(reason))
            jobs.close_wave(db, job.id, wave.id)
        job.waves[wave.id] = replace(job.waves[wave.id], live=False)

    def _pin(self, attempt: Attempt, ended: Ended, wave: Wave) -> None:
        job, order, sealed, failure = self._job, self._job.order(attempt), None, None
        values: dict[str, object] = {
            "worker": ended.worker,
            "started": ended.started,
            "ended": ended.ended or time.time(),
        }
        state, reason = "lost", ended.reason
        if ended.worker in wave.avoid:
            reason = f"it ran on {ended.worker}, which was not allowed to run it"
        elif ended.receipt is None and ended.worker in self._kept_off:
            state, reason = "abandoned", f"{ended.worker} was taken off the job before the task began."
        elif ended.receipt is not None:
            with job.amr.ledger.reading() as db:
                enrolled = keys.held_by(db, ended.worker)
            try:
                sealed, receipt = pin(job.amr.storage, order, ended.worker, ended.receipt, enrolled)
                values |= self._partitions(order, receipt)
            except DamagedError as error:
                state, reason = (
                    "damaged",
                    f"The worker's report on it cannot be used, and no worker is blamed: {error}.",
                )
            else:
                failure = receipt.failure
                state, reason = ("failed", failure.message) if failure else ("unaudited", "")
                # The seed is drawn only now that the worker is committed, and stored so that no retry draws again.
                values |= {"receipt_digest": ended.receipt, "seed": secrets.token_hex(32)}
                values["units"] = receipt.stages[0].units if receipt.stages else 0
                values |= self._stderr_and_counters(order, receipt)
        reason = printable(job.plan.owner.advise(reason))
        with job.writing() as db:
            entry = chain.append(db, sealed) if sealed else None
            attempt = job.update(db, attempt, state=state, reason=reason, receipt_entry=entry, **values)
        if state != "unaudited":
            ending = "failed" if state == "failed" else f"is {state}"
            log.warning("%s on %s %s: %s", attempt.name, ended.worker or "no worker", ending, attempt.reason)
        if failure:
            self._check_reported_failure(order, failure)

    def _partitions(self, order: Order, receipt: Receipt) -> dict[str, object]:
        """The reduces' orders are made from this list, so it is copied to where its worker cannot remove it."""
        if not (receipt.stages and receipt.stages[-1].partition_list):
            return {}
        result = open_result(self._job.amr.storage, order.job, order.folder, receipt.stages[-1])
        return {"partitions": encode_partitions(result.receipt)}

    def _stderr_and_counters(self, order: Order, receipt: Receipt) -> dict[str, object]:
        """These are only for people to read, so one that is damaged is left out."""

        def read(blob: Blob) -> bytes:
            return read_small(self._job.amr.storage, f"{order.folder}/{blob.digest}", blob.digest, _MOST_STDERR_BYTES)

        found: dict[str, object] = {}
        if receipt.stderr:
            with suppress(DamagedError, PermissionError):
                found["stderr"] = printable(read(receipt.stderr).decode(errors="replace"))
        if receipt.counted:
            with suppress(DamagedError, PermissionError, msgspec.DecodeError, UnicodeError):
                found["counters"] = msgspec.json.encode(msgspec.json.decode(read(receipt.counted), type=Counters))
        return found

    def _check_reported_failure(self, order: Order, failure: Failure) -> None:
        """A worker says that its input was at fault. That is believed only if we find the same."""
        try:
            if order.split and failure.kind != "program":
                check_unchanged(self._job.amr.storage, order.split.file)
            if order.split and failure.kind == "usage":  # such as an over-long line, which no rerun would fix
                deque(input_format(self._job.amr.storage, order.job.recipe.input_format).read(order.split), 0)
            for segment in (order.job.bundle_file, *order.segments) if failure.kind == "damaged-input" else ():
                if segment.url == failure.url:
                    deque(segment_chunks(self._job.amr.storage, segment), 0)
        except InputChangedError as error:
            raise AuditError(
                f"{error}, so the job's results cannot be checked. Run it again once its input is complete."
            ) from None
        except DamagedError as error:
            self._job.mark_damaged(error)
