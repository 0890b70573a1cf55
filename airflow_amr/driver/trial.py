"""Carries out a job's trials, one run at a time. model/conviction.py has the rule that they serve."""

import logging
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from airflow_amr.audit.judge import pin
from airflow_amr.audit.trial_run import RunToCompare
from airflow_amr.driver.blame import awaiting_trial
from airflow_amr.driver.credentials import with_credentials
from airflow_amr.driver.tracking import TrackedJob
from airflow_amr.engines import Ended
from airflow_amr.engines.pool import Call
from airflow_amr.ledger import attempts, jobs, keys
from airflow_amr.model.conviction import RUNS, Side, TrialRun, next_side
from airflow_amr.model.errors import AmrError, DamagedError, InternalError
from airflow_amr.model.plan import Attempt, WaveRecord
from airflow_amr.model.receipt import StageReceipt
from airflow_amr.model.verdict import Differences
from airflow_amr.model.wording import printable

log = logging.getLogger(__name__)


class _Comparison(NamedTuple):
    wrong: Attempt
    run: TrialRun
    sealed_receipt: bytes | None
    call: Call


class Trials:
    def __init__(self, job: TrackedJob) -> None:
        self._job, self._engine = job, job.amr.engine
        self._wave = next((wave for wave in job.waves.values() if wave.live and wave.trial), None)
        self._comparison: _Comparison | None = None
        if self._wave:
            self._submitted = job.wave(self._wave)
            if not self._engine.attach(self._submitted):
                with job.writing() as db:
                    jobs.close_wave(db, job.id, self._wave.id)
                self._forget_wave()

    @property
    def is_comparing(self) -> bool:
        """Whether this process has work of its own, and so cannot leave the job to the engine."""
        return self._comparison is not None

    def go_on(self, barred: frozenset[str], quarantined: frozenset[str]) -> bool:
        """Start the next run, unless one is under way. False once every trial has its outcome."""
        job = self._job
        while not (self._wave or self._comparison):
            if not (waiting := awaiting_trial(job.all_attempts(), job.trials, quarantined)):
                return False
            self._start(waiting[0], barred | quarantined)
        return True

    def _start(self, wrong: Attempt, barred: frozenset[str]) -> None:
        job, runs = self._job, self._job.trials.get(wrong.name, [])
        if not runs:
            log.info(
                "To find out whether %s is at fault, a trial will run %s up to %d more times on it, and %d times on "
                "another worker.",
                *(wrong.worker, wrong.task, RUNS["suspect"], RUNS["other"]),
            )
        with job.amr.ledger.reading() as db:
            side = next_side(attempts.seed(db, job.id, wrong), runs)
        if side == "auditor":
            self._compare(wrong, TrialRun(side, "", "void"), None, None)
            return
        available = self._engine.workers()
        worker = wrong.worker if side == "suspect" else self._other_worker(wrong, barred, available)
        if not worker or (available is not None and worker not in available):
            reason = f"{worker} is not running" if worker else "no other worker is left"
            self._record(wrong, TrialRun(side, worker, "void", reason=reason), None)
            return
        record = WaveRecord(job.next_wave_id, barred - {worker}, (), on=worker, trial=wrong.name)
        with job.writing() as db:
            jobs.add_wave(db, job.id, record)
        self._wave = job.waves[record.id] = record
        wave = self._submitted = job.wave(record)
        self._engine.submit(replace(wave, orders=with_credentials(job.amr, job.plan, wave.orders)))

    def _other_worker(self, wrong: Attempt, barred: frozenset[str], available: frozenset[str] | None) -> str:
        """At best the one that redid the task, since a cheat that has not been found could spoil the trial."""
        job = self._job
        passed = [each.worker for each in (*job.attempts[wrong.task], *job.all_attempts()) if each.state == "passed"]
        lost = Counter(run.worker for run in job.trials.get(wrong.name, []) if run.result == "void")
        usable = [name for name in (*passed, *sorted(available or ())) if available is None or name in available]
        return min((name for name in usable if name not in barred), key=lambda name: lost[name], default="")

    def collect(self) -> None:
        if self._comparison and self._comparison.call.done():
            (wrong, run, sealed, call), self._comparison = self._comparison, None
            try:
                run = replace(run, result="same" if call.result(bool) else "different")
            except InternalError:
                raise
            except AmrError as error:
                run = replace(run, reason=str(error))
            self._record(wrong, run, sealed)
        elif self._wave and not self._comparison:
            status = self._engine.poll(self._submitted)
            if status.done:
                lost = Ended(
                    self._wave.trial, self._wave.on, None, status.reason or "the engine finished without running it"
                )
                self._take(self._job.find(self._wave.trial), self._wave.on, next(iter(status.ended), lost))

    def _take(self, wrong: Attempt, worker: str, ended: Ended) -> None:
        job, side = self._job, _side_of(worker, wrong)
        if ended.receipt is None or ended.worker != worker:
            self._record(wrong, TrialRun(side, worker, "void", reason=ended.reason or f"{ended.worker} ran it"), None)
            return
        with job.amr.ledger.reading() as db:
            enrolled = keys.held_by(db, worker)
        try:
            sealed, receipt = pin(job.amr.storage, job.order(wrong), worker, ended.receipt, enrolled)
        except DamagedError as error:
            self._record(wrong, TrialRun(side, worker, "void", reason=str(error)), None)
            return
        run = TrialRun(side, worker, "void", ended.receipt)
        if receipt.failure:
            self._record(wrong, replace(run, reason=receipt.failure.message), sealed)
            return
        assert wrong.receipt and wrong.verdict and wrong.verdict.kept_files
        at = len(wrong.verdict.stages) - 1
        # Files that the auditor has already compared need not be read again.
        if receipt.stages[at].output_name == wrong.verdict.kept_files.replay.output_name:
            self._record(wrong, replace(run, result="same"), sealed)
        elif receipt.stages[at].output_name == wrong.receipt.stages[at].output_name:
            self._record(wrong, replace(run, result="different"), sealed)
        else:
            self._compare(wrong, run, sealed, receipt.stages[at])

    def _compare(self, wrong: Attempt, run: TrialRun, sealed: bytes | None, output: StageReceipt | None) -> None:
        job, verdict = self._job, wrong.verdict
        assert wrong.receipt and verdict and verdict.kept_files
        with job.amr.ledger.reading() as db:
            order_matters = attempts.differences(db, job.id, wrong) == Differences()
        (order,) = with_credentials(job.amr, job.plan, [job.order(wrong)])
        mode = verdict.policy.mode(verdict.stages[-1].stage)
        asked = RunToCompare(
            order, wrong.receipt, wrong.seconds, verdict.kept_files, job.plan.audit_folder, mode, order_matters, output
        )
        call = job.amr.pool.start("airflow_amr.audit.trial_run:gives_expected_output", asked)
        self._comparison = _Comparison(wrong, run, sealed, call)

    def _record(self, wrong: Attempt, run: TrialRun, sealed_receipt: bytes | None) -> None:
        job, run = self._job, replace(run, reason=printable(run.reason))
        runs = job.trials.setdefault(wrong.name, [])
        with job.writing() as db:
            attempts.add_trial_run(db, job.id, wrong.name, len(runs), run, sealed_receipt)
            if self._wave:
                jobs.close_wave(db, job.id, self._wave.id)
        runs.append(run)
        self._forget_wave()
        said = {"same": "the expected output", "different": "other output", "void": f"no output ({run.reason})"}
        log.info(
            "Trial of %s, run %d: %s gave %s.", wrong.worker, len(runs), run.worker or "the auditor", said[run.result]
        )

    def _forget_wave(self) -> None:
        if self._wave:
            self._job.waves[self._wave.id], self._wave = replace(self._wave, live=False), None

    def cancel(self) -> None:
        if self._comparison:
            self._comparison.call.cancel()
            self._comparison = None


def _side_of(worker: str, wrong: Attempt) -> Side:
    return "suspect" if worker == wrong.worker else "other"
