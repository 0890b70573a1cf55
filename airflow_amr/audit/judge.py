"""Step 5: the verdict on one stage of one attempt. A sample can pass a worker; only whole replays can accuse one."""

import tempfile
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from airflow_amr.audit.case import Case
from airflow_amr.audit.claims import Held
from airflow_amr.audit.compare import compare_multisets, same_rows
from airflow_amr.audit.examination import Examination
from airflow_amr.model.errors import DamagedError, MalformedError, ProgramError, UsageError
from airflow_amr.model.job import Order
from airflow_amr.model.receipt import Result, file_name
from airflow_amr.model.value import ROLES
from airflow_amr.model.verdict import Differences, Outcome, StageFinding
from airflow_amr.provenance.packed import pack
from airflow_amr.replay.replayer import Replayer
from airflow_amr.runtime.inputs import StageInput
from airflow_amr.runtime.process import Limits
from airflow_amr.storage.blobs import copy_segments, store_new
from airflow_amr.storage.filesystems import Storage

CLOCK_GAP_SECONDS = 1.05
"""Between the two whole replays, so that a program that prints the time cannot look deterministic."""
SAMPLE_MISSED = "The sample missed this. The task was replayed whole only because this is a drill."
_ORDER_REPLAYS = 5  # a few lines in random order can easily come out the same way twice


class Judge:
    def __init__(
        self, storage: Storage, case: Case, claimed: Result, source: StageInput, files: Path, scratch: Path
    ) -> None:
        self._case, self._job, self._claimed, self._source, self._scratch = (
            case,
            case.order.job,
            claimed,
            source,
            scratch,
        )
        self._storage, self._stage = storage, claimed.receipt.stage
        self._mode = case.policy.mode(self._stage)
        self._replayer = Replayer(
            case.order,
            self._stage,
            files,
            scratch,
            replay_limits(case.order, claimed, case.seconds),
            self._mode == "confined",
        )
        self._copied = False
        self.replay: Result | None = None
        """The first whole replay, if one was needed."""
        self.differences: Differences | None = None

    def finding(self) -> StageFinding:
        try:
            examination = self._examine_claimed()
        except MalformedError as error:
            return self._failed_scan(error)
        if self._mode == "off":
            return self._passed(examination, None, method="scan", replayed=0)
        sample, units = examination.sample, self._claimed.receipt.units
        whole = self._stage in self._case.whole or self._case.policy.accountability == 1
        sampled = sample is not None and not whole and len(sample.scattered) < units
        held = examination.replay_sample(self._replayer) if sampled else None
        if sample and held and not self._drilled:
            return self._passed(examination, held, method="sample", replayed=len(sample.units))
        try:
            finding = self._judge_whole(examination, spans_failed=sampled and not held)
        except (ProgramError, UsageError) as error:
            return self._found("unverifiable", f"A replay failed where the worker had not. {error}\n{self._ways_out()}")
        if held and finding.outcome == "wrong":
            return replace(finding, reason=f"{finding.reason} {SAMPLE_MISSED}")
        return finding

    @property
    def _drilled(self) -> bool:
        """A drill tampers with real output, so what slips past its sample must still be caught."""
        drill = self._job.drill
        return drill is not None and self._case.receipt.worker in drill.workers and self._stage == drill.target

    def _replay_whole(self) -> Result:
        try:
            replay = self._replayer.whole(self._source)
        except MalformedError as error:  # that is the fault of whoever wrote it, not of this attempt
            raise DamagedError(f"its input is not valid map output: {error}") from error
        if replay.receipt.read != self._claimed.receipt.read:
            raise DamagedError("its receipt is for other input than the replay's")
        return replay

    def _examine(self, result: Result) -> Examination:
        case = self._case
        size = case.policy.sample_size if result.receipt.spans and self._may_sample() else 0
        return Examination(self._storage, case.order, result, self._source, case.seed, size, self._scratch)

    def _may_sample(self) -> bool:
        """A replay of part of the input could do harm, so it must be confined, whatever spans a worker claims."""
        return self._mode == "confined" and self._stage not in self._case.stateful

    def _examine_claimed(self) -> Examination:
        try:
            return self._examine(self._claimed)
        except MalformedError:
            # The scan stopped before the digests were known, so it may have seen bytes that someone else put there.
            return self._examine(self.private_copy())

    def private_copy(self) -> Result:
        """The worker's files, checked against its receipt and out of its reach."""
        if not self._copied:
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            for segments in (self._claimed.segments(), *([each] for each in self._claimed.spans().values())):
                copy_segments(self._storage, segments, folder)
            self._claimed, self._copied = Result(str(folder), self._claimed.receipt), True
        return self._claimed

    def _failed_scan(self, flaw: MalformedError) -> StageFinding:
        reason = f"The {ROLES[self._stage]}'s files break the format's rules: {flaw}."
        if self._mode == "off":
            return self._found("wrong", reason, method="scan", replayed=0)
        try:  # were the auditor's own files malformed too, the worker would not be the cause
            replay = self.replay = self._replay_whole()
        except (ProgramError, UsageError):
            return self._found("wrong", reason, method="scan", replayed=0)
        self._examine(replay)
        return self._found("wrong", reason, replay_digests=(file_name(replay.receipt.output),), malformed=True)

    def _judge_whole(self, examination: Examination, spans_failed: bool) -> StageFinding:
        job, began = self._job, time.monotonic()
        replay = self.replay = self._replay_whole()
        digests = (file_name(replay.receipt.output),)
        claimed = self._claimed.receipt
        if replay.receipt.output == claimed.output or same_rows(job, replay, self.private_copy()):
            if (replay.receipt.output, replay.receipt.spans) != (claimed.output, claimed.spans):
                examination, spans_failed = self._examine(replay), False
            held = None if spans_failed else examination.replay_sample(self._replayer)
            return self._passed(examination, held, replay_digests=digests)

        against_worker = compare_multisets(job, replay, self.private_copy(), self._scratch)
        time.sleep(max(0, began + CLOCK_GAP_SECONDS - time.monotonic()))
        others = (self._replay_whole() for _ in range(_ORDER_REPLAYS if against_worker.is_empty else 1))
        differing = next((other for other in others if not same_rows(job, replay, other)), None)
        if differing:
            against_itself = compare_multisets(job, replay, differing, self._scratch)
            if not against_itself.is_empty:
                self.differences = against_itself
                return self._found("unverifiable", self._not_deterministic(against_itself))
            if against_worker.is_empty:
                return self._passed(examination, None, unordered=True, replay_digests=digests)
        self.differences = against_worker
        reason = self._mismatch(against_worker)
        return self._found("wrong", reason, unordered=differing is not None, replay_digests=digests)

    def _passed(self, examination: Examination, held: Held | None, **details: Any) -> StageFinding:
        trail = store_new(self._storage, pack(examination.trail(held)), self._scratch, self._case.folder)
        exact = held is not None or not self._claimed.receipt.units
        return self._found("passed", "", exact=exact, trail=trail, **(held._asdict() if held else {}), **details)

    def _found(self, outcome: Outcome, reason: str, **details: Any) -> StageFinding:
        units = (self.replay or self._claimed).receipt.units
        return replace(StageFinding(self._stage, outcome, "whole", units, units, reason), **details)

    def _mismatch(self, differences: Differences) -> str:
        agreed = f"Two whole replays of the {ROLES[self._stage]} agree with each other and not with the worker"
        counts = (differences.dropped_count, differences.altered_count, differences.invented_count)
        kinds = [
            f"{count:,} {kind}" for count, kind in zip(counts, ("dropped", "altered", "invented"), strict=True) if count
        ]
        if not kinds:
            return f"{agreed}, whose output has the same rows in another order."
        return f"{agreed}. Its rows: {', '.join(kinds)}."

    def _not_deterministic(self, differences: Differences) -> str:
        rows = differences.altered_count + max(differences.dropped_count, differences.invented_count)
        return (
            f"Two whole replays of the {ROLES[self._stage]} differ in {rows:,} of their rows, so its output depends on "
            "something besides its input, such as the clock. Pass that value in with -cmdenv, or set replay=False "
            "(amr run --replay off) to scan its files only, which rules out no wrong computation."
        )

    def _ways_out(self) -> str:
        unconfined = (
            "Replays may write only in their working directory and TMPDIR, and may open no connection. If the program "
            'needs more and is safe to run twice, set replay="unconfined" (amr run --replay unconfined). '
        )
        return (unconfined if self._mode == "confined" else "") + (
            "To scan its files only, which rules out no wrong computation, set replay=False (amr run --replay off)."
        )


def replay_limits(order: Order, claimed: Result, seconds: float) -> Limits:
    """Generous, because a cheat's own time and output say little about an honest run's."""
    read = order.split.length if order.split else sum(segment.blob.size for segment in order.segments)
    written = sum(blob.size for blob in claimed.receipt.output)
    return Limits(
        seconds=max(3600, 20 * seconds),
        output_bytes=max(1 << 30, 200 * read, 100 * written),
    )
