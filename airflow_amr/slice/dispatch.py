"""Hands waves to the engine, and pins the receipt of each attempt that ends."""

import logging
import re
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from airflow_amr.audit.pin import pin
from airflow_amr.engines.base import STANDBY_SUFFIX, Ended, StandbyEngine, Wave
from airflow_amr.ledger import attempts, chain, jobs, keys
from airflow_amr.model.attempt import Attempt
from airflow_amr.model.errors import AuditError, DamagedError, InputChangedError, ProgramAtFaultError
from airflow_amr.model.job import Order, task_stage
from airflow_amr.model.plan import WaveRecord
from airflow_amr.model.receipt import Counters, Failure, Receipt
from airflow_amr.model.value import Blob
from airflow_amr.runtime.inputs import check_unchanged
from airflow_amr.slice.credentials import with_credentials
from airflow_amr.slice.decision import Decision, Run, give_up
from airflow_amr.slice.tracking import TrackedJob
from airflow_amr.storage.blobs import read_small, segment_chunks
from airflow_amr.storage.formats import input_format

log = logging.getLogger(__name__)

_MOST_WORDS_BYTES = 1 << 20
MAX_LIVE_WAVES = 3
_LONGEST_REASON = 6000


def printable(text: str) -> str:
    """A worker's words, cut short and without control characters, so that they cannot take over a terminal."""
    return re.sub(r"[^\t\n -~\xa0-\ud7ff\ue000-\U0010ffff]", "\ufffd", text[:_LONGEST_REASON])


class Dispatcher:
    def __init__(self, job: TrackedJob) -> None:
        self._job, self._engine = job, job.amr.engine
        self.live: dict[str, Wave] = {}
        self._seen: set[str] = set()
        self._kept_off: frozenset[str] = frozenset()
        self._standby: WaveRecord | None = None
        for record in [record for record in job.waves.values() if record.live and not record.trial]:
            wave = job.wave(record)
            if not wave.orders:
                self._standby = record
            elif self._engine.attach(wave):
                log.info("Reattached to wave %s.", wave.id)
                self.live[wave.id] = wave
            else:
                self._engine.kill(wave.id)  # a standby's workers may be waiting for what never reached them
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
        if available is not None and self.live:
            return  # on a cluster a wave costs many seconds, so reruns wait for company
        waves: dict[tuple[str, frozenset[str], str], list[Run]] = defaultdict(list)
        for run in decision.runs:
            fresh = available is None or available - barred - run.had_it
            waves[task_stage(run.task), barred | run.had_it if fresh else barred, run.on].append(run)
        for (stage, avoid, _), runs in list(waves.items())[: MAX_LIVE_WAVES - len(self.live)]:
            self._submit(runs, avoid, decision.maps if stage == "reduce" else ())

    def _no_worker(self, decision: Decision, available: frozenset[str], quarantined: frozenset[str]) -> AuditError:
        causes = {
            "quarantined": available & quarantined,
            "barred from this job": available & decision.barred - quarantined,
        }
        listed = "; ".join(f"{cause}: {', '.join(sorted(names))}" for cause, names in causes.items() if names)
        task = decision.runs[0].task
        wrong = [attempt for attempt in self._job.attempts[task] if attempt.state == "wrong"]
        advice = give_up(task, wrong) if wrong else "Add workers, or release one with `amr workers release NAME`."
        kind = ProgramAtFaultError if wrong else AuditError
        return kind(f"No worker is left to run task {task} ({listed or 'none is up'}). {advice}")

    def _submit(self, runs: Sequence[Run], avoid: frozenset[str], maps: tuple[int, ...]) -> None:
        job, on = self._job, runs[0].on
        standing = self._claim_standby(runs, avoid, maps)
        record = standing or WaveRecord(job.next_wave_id, avoid, maps, on=on)
        started = [Attempt(run.task, len(job.attempts[run.task]), record.id, input=run.input) for run in runs]
        self._standby = standby = self._plan_standby(record, started)
        added = [] if standing else [record, standby] if standby else [record]
        with job.writing() as db:
            for each in added:
                jobs.add_wave(db, job.id, each)
            attempts.add(db, job.id, started)
        job.waves |= {each.id: each for each in added}
        for attempt in started:
            job.remember(attempt)
        tasks = (
            ", ".join(run.task for run in runs) if len(runs) < 5 else f"{len(runs):,} {task_stage(runs[0].task)} tasks"
        )
        where = f" on {on}, for the drill" if on else f", keeping off {', '.join(sorted(avoid))}" if avoid else ""
        log.info("Running %s%s.", tasks, where)
        wave = self.live[record.id] = job.wave(record)
        if standby:
            reduces = [Order(job.plan.job, task, 0) for task in job.reduces]
            wave = replace(
                wave, standby=replace(wave, id=standby.id, orders=with_credentials(job.amr, job.plan, reduces))
            )
        self._engine.submit(replace(wave, orders=with_credentials(job.amr, job.plan, wave.orders)))

    def _plan_standby(self, record: WaveRecord, started: Sequence[Attempt]) -> WaveRecord | None:
        """For the first reduces, behind a wave of all the maps. It is live in the ledger, so it ends with the job."""
        job = self._job
        if not isinstance(self._engine, StandbyEngine) or [attempt.task for attempt in started] != job.maps:
            return None
        if record.on or not job.reduces or any(job.attempts[task] for task in job.reduces):
            return None
        return WaveRecord(record.id + STANDBY_SUFFIX, record.avoid, tuple(attempt.number for attempt in started))

    def _claim_standby(self, runs: Sequence[Run], avoid: frozenset[str], maps: tuple[int, ...]) -> WaveRecord | None:
        """The standby, if these runs are what it waits for. If not, it is ended, to free its workers for them."""
        standby, engine = self._standby, self._engine
        if not standby or not isinstance(engine, StandbyEngine):
            return None
        expected = [run.task for run in runs] == self._job.reduces and maps == standby.maps and avoid <= standby.avoid
        if expected and not runs[0].on and engine.stands_by(standby.id):
            return standby
        self._engine.kill(standby.id)
        self._close(self._job.wave(standby), "abandoned", "")
        return None

    def collect(self) -> None:
        for wave in list(self.live.values()):
            status = self._engine.poll(wave)
            for ended in status.ended:
                if ended.attempt not in self._seen and (attempt := self._job.find(ended.attempt)).state == "running":
                    self._pin(attempt, ended, wave)
                self._seen.add(ended.attempt)
            if status.done:
                self._close(wave, "lost", status.reason or "its wave ended without it")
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
            reason = f"it ran on {ended.worker}, which it had to keep off"
        elif ended.receipt is None and ended.worker in self._kept_off:
            state, reason = "abandoned", f"{ended.worker} was barred before it began."
        elif ended.receipt is not None:
            with job.amr.ledger.reading() as db:
                enrolled = keys.held_by(db, ended.worker)
            try:
                sealed, receipt = pin(job.amr.storage, order, ended.worker, ended.receipt, enrolled)
            except DamagedError as error:
                state, reason = "damaged", f"Its receipt cannot be used, and nobody is blamed: {error}."
            else:
                failure = receipt.failure
                state, reason = ("failed", failure.message) if failure else ("unaudited", "")
                # The seed is drawn only now that the worker is committed, and stored so that no retry draws again.
                values |= {"receipt_digest": ended.receipt, "seed": secrets.token_hex(32)}
                values["units"] = receipt.stages[0].units if receipt.stages else 0
                values |= self._programs_words(order, receipt)
        with job.writing() as db:
            entry = chain.append(db, sealed) if sealed else None
            attempt = job.update(db, attempt, state=state, reason=printable(reason), receipt_entry=entry, **values)
        if state != "unaudited":
            log.warning("%s on %s is %s: %s", attempt.name, ended.worker or "no worker", state, attempt.reason)
        if failure:
            self._check_excuse(order, failure)

    def _programs_words(self, order: Order, receipt: Receipt) -> dict[str, object]:
        """Their stderr and counters. These are only for people to read, so one that is damaged is left out."""

        def read(blob: Blob) -> bytes:
            return read_small(self._job.amr.storage, f"{order.folder}/{blob.digest}", blob.digest, _MOST_WORDS_BYTES)

        found: dict[str, object] = {}
        if receipt.stderr:
            with suppress(DamagedError, PermissionError):
                found["stderr"] = printable(read(receipt.stderr).decode(errors="replace"))
        if receipt.counted:
            with suppress(DamagedError, PermissionError, msgspec.DecodeError, UnicodeError):
                found["counters"] = msgspec.json.encode(msgspec.json.decode(read(receipt.counted), type=Counters))
        return found

    def _check_excuse(self, order: Order, failure: Failure) -> None:
        """A worker says that its input let it down. That is believed only if we find the same."""
        try:
            if order.split and failure.kind != "program":
                check_unchanged(self._job.amr.storage, order.split.file)
            if order.split and failure.kind == "usage":  # such as an over-long line, which no rerun would mend
                deque(input_format(self._job.amr.storage, order.job.recipe.input_format).read(order.split), 0)
            for segment in (order.job.bundle_file, *order.segments) if failure.kind == "damaged-input" else ():
                if segment.url == failure.url:
                    deque(segment_chunks(self._job.amr.storage, segment), 0)
        except InputChangedError as error:
            raise AuditError(f"{error}, so the job is unverifiable. Run it again once its input is complete.") from None
        except DamagedError as error:
            self._job.mark_damaged(error)
