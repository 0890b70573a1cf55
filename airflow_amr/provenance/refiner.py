"""Decides which wide stages a trace refines, shares out its time, saves the results, and says why any stay wide."""

import logging
import math
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from airflow_amr.model.errors import AmrError, DamagedError, ProgramError
from airflow_amr.provenance.crossing import Direction
from airflow_amr.provenance.published import PublishedJob, TaskStage
from airflow_amr.provenance.runs import Reach
from airflow_amr.provenance.spans import Asked, Spans, Standing

log = logging.getLogger(__name__)

_THREADS = 6  # most of a small replay is waiting for its process
_OUT_OF_TIME = "the time for refining ran out. Trace again to go on from there, or raise --refine-seconds"


class Refiner:
    def __init__(self, seconds: float, is_own: Callable[[PublishedJob], bool]) -> None:
        """Only the code of a job that `is_own` is run: anyone can write a manifest."""
        self._seconds, self._deadline, self._is_own = seconds, time.monotonic() + seconds, is_own
        self._visited: set[TaskStage] = set()
        self.why_wide: dict[TaskStage, str] = {}

    def spans(self, stage: TaskStage, direction: Direction, reach: Reach) -> Spans | None:
        self._visited.add(stage)
        spans, obstacle = Spans.load(stage.job.storage, stage.refinement), self._obstacle(stage)
        if not spans and obstacle:
            self.why_wide[stage] = obstacle
            return None
        spans = spans or Spans.wide(stage.finding.units, stage.rows)
        asked = Asked(spans, reach, direction == "backward")
        if not (spans.worth_dividing(asked) or len(spans.touched(asked, Standing.GUESSED, surely=True))):
            obstacle = ""
        elif not (obstacle := obstacle or self._unsafe(stage)):
            spans, obstacle = self._refine(stage, spans, asked)
        self.why_wide[stage] = obstacle or (
            "its output does not divide further: replays of a span's halves do not add up to it"
            if len(spans.touched(asked, Standing.STUCK))
            else "it prints equal lines in an order of its own, so they cannot be told apart"
        )
        return spans

    def _obstacle(self, stage: TaskStage) -> str:
        policy = stage.job.manifest.policy
        if not policy or policy.mode(stage.finding.stage) != "confined":
            return "its job does not allow the confined replays that refining needs"
        if not self._seconds:
            return "its spans have not been refined. `amr trace` refines them"
        return _OUT_OF_TIME if time.monotonic() >= self._deadline else ""

    def _unsafe(self, stage: TaskStage) -> str:
        from airflow_amr.replay.confine import can_confine

        if not can_confine():
            return "this system cannot confine the replays that refining needs"
        if not self._is_own(stage.job):
            return "another slice published it, or its ledger is out of reach, so its code is not run. Check AMR_HOME"
        return ""

    def _refine(self, stage: TaskStage, spans: Spans, asked: Asked) -> tuple[Spans, str]:
        from airflow_amr.provenance.narrowing import Narrowing, StartAgainError, Unconfirmed
        from airflow_amr.provenance.specimen import Specimen

        log.info(
            "Refining the %s stage of %s, task %s", stage.finding.stage, stage.job.manifest.name, stage.attempt.task
        )
        with tempfile.TemporaryDirectory(prefix="amr-trace-", ignore_cleanup_errors=True) as scratch:
            try:
                specimen = Specimen(stage, Path(scratch), self._deadline)
            except DamagedError:
                return spans, "the programs or rows that refining needs have expired or are damaged"
            except ProgramError:
                return spans, "its output has gone, and a replay failed or ran out of time"
            except AmrError as error:
                return spans, f"it cannot be refined, since {error}"
            threads, left = ThreadPoolExecutor(_THREADS), Unconfirmed()
            try:
                while True:
                    narrowing = Narrowing(stage, specimen, spans, threads, self._deadline)
                    try:
                        narrowing.divide(asked)
                        if len(guessed := spans.touched(asked, Standing.GUESSED, surely=True)):
                            left = narrowing.confirm(guessed, self._end_of_share(stage))
                        break
                    except StartAgainError as error:
                        spans = error.spans
            finally:
                threads.shutdown(cancel_futures=True)
        self._save(stage, spans)
        if narrowing.failed:
            return spans, "it fails when it is replayed on a part of its input"
        if left.replays and not spans.worth_dividing(asked):
            return spans, (
                f"in {stage.attempt.task}, {left.replays:,} {stage.finding.unit}s that seem to belong have yet to be "
                f"replayed alone, which takes about {math.ceil(left.seconds):,} seconds. Raise --refine-seconds"
            )
        return spans, _OUT_OF_TIME if spans.worth_dividing(asked) else ""

    def _end_of_share(self, stage: TaskStage) -> float:
        """Confirming one task's guesses must leave time to narrow the others."""
        stages = (each for stages in stage.job.tasks.values() for each in stages)
        peers = [each for each in stages if each.finding.stage == stage.finding.stage and not each.finding.exact]
        now = time.monotonic()
        return now + (self._deadline - now) / (1 + len(set(peers) - self._visited))

    def _save(self, stage: TaskStage, spans: Spans) -> None:
        try:
            spans.save(stage.job.storage, stage.refinement)
        except OSError as error:
            log.warning("The refinement is not saved, so the next trace will repeat it: %s", error)
