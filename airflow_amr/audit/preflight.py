"""Tries a job's programs on the start of its input, and foretells how each stage will be audited and traced.

Every run is confined as a replay is, since a program that saves its result must never save a sample's.
"""

import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

import msgspec

from airflow_amr.audit.compare import compare_multisets, same_rows
from airflow_amr.audit.examination import Examination
from airflow_amr.audit.judge import CLOCK_GAP_SECONDS
from airflow_amr.model.errors import ProgramError, UsageError
from airflow_amr.model.job import Job, Order, Split, task_name
from airflow_amr.model.receipt import Result
from airflow_amr.model.value import Stage, Value
from airflow_amr.model.verdict import Differences, Policy
from airflow_amr.replay import confine
from airflow_amr.replay.replayer import Replayer
from airflow_amr.replay.rows import part_rows
from airflow_amr.runtime.inputs import Batch, SplitInput, StageInput, stage_input
from airflow_amr.runtime.process import Limits
from airflow_amr.runtime.program import STDERR_HEADING
from airflow_amr.storage.filesystems import LOCAL, Storage
from airflow_amr.storage.formats import output_format

SAMPLED_FILES = 3
_LIMITS = Limits(seconds=600, output_bytes=1 << 30)
_ORDER_OF_WORSENING = ("sampled", "whole", "unverifiable", "failed")
_NEEDS_MORE = (
    "It seems to write outside its folder or to open a connection, which a replay may not. If it is safe to run twice, "
    'set replay="unconfined" (amr run --replay unconfined). To scan its files only, set replay=False (--replay off).'
)
_RAN_CONFINED = "It ran confined, as a replay does: it could not write outside its folder or open a connection."


class Forecast(Value, omit_defaults=False):
    stage: Stage
    audit: Literal["sampled", "whole", "unverifiable", "failed", "scanned", "none"]
    """The last two follow from a policy, never from a trial."""
    why: str
    units: int = 0
    """How many it was tried on."""
    differences: Differences | None = None

    @property
    def exact(self) -> bool:
        """The spans that let an audit sample are those that make a trace exact."""
        return self.audit == "sampled"


def forecast(
    storage: Storage, job: Job, splits: Sequence[Split], files: Path, scratch: Path, credentials: dict[str, str]
) -> list[Forecast]:
    """One for each stage, ending early at a stage whose program fails. `files` is the unpacked bundle."""
    first_of_file = {split.file.url: index for index, split in reversed(list(enumerate(splits)))}
    chosen = sorted(first_of_file.values())
    # A join's mapper treats each of its inputs in its own way, and those usually differ in length.
    chosen = sorted({chosen[step * (len(chosen) - 1) // (SAMPLED_FILES - 1)] for step in range(SAMPLED_FILES)})
    orders = [Order(job, task_name("map", index), 0, splits[index]).given(credentials) for index in chosen]
    trials = [
        _Trial(order, "map", _Start(storage, job.recipe, splits[index]), files, scratch)
        for order, index in zip(orders, chosen, strict=True)
    ]
    forecasts = []
    for stage in dict.fromkeys((*job.recipe.map_stages, job.recipe.last_stage)):
        if stage != "map":
            trials = _next_trials(stage, trials)
        found = [trial.forecast() for trial in trials]
        worst = max(found, key=lambda each: (_ORDER_OF_WORSENING.index(each.audit), each.units))
        forecasts.append(msgspec.structs.replace(worst, units=sum(each.units for each in found)))
        if not all(trial.result for trial in trials):
            break
    else:
        if misfit := _misfit(job, trials, scratch):
            forecasts[-1] = msgspec.structs.replace(forecasts[-1], audit="failed", why=misfit, differences=None)
    return forecasts


def _misfit(job: Job, last: Sequence["_Trial"], scratch: Path) -> str:
    """Why publishing would refuse the rows that the last stage printed. Empty if it would not."""
    try:
        for segment in (segment for trial in last if trial.result for segment in trial.result.segments()):
            with tempfile.TemporaryFile(dir=scratch) as part:
                list(output_format(job.recipe.output_format).write(part_rows(LOCAL, segment), part))
    except UsageError as error:
        return str(error)
    return ""


def _next_trials(stage: Stage, earlier: Sequence["_Trial"]) -> list["_Trial"]:
    results = [trial.result for trial in earlier if trial.result]
    if stage == "combine":
        orders = [trial.order for trial in earlier]
    else:
        partitions = list(zip(*(result.segments() for result in results), strict=True))
        fullest = max(partitions, key=lambda segments: sum(segment.blob.size for segment in segments))
        task = task_name(stage, partitions.index(fullest))
        orders = [msgspec.structs.replace(earlier[0].order, task=task, split=None, segments=fullest)]
    files, scratch = earlier[0].files, earlier[0].scratch
    return [
        _Trial(order, stage, stage_input(LOCAL, order, stage, mapped, scratch), files, scratch)
        for order, mapped in zip(orders, results, strict=False)
    ]


class _Start(SplitInput):
    """A split's first batch of records."""

    def streams(self) -> Iterator[Iterator[Batch]]:
        yield islice(next(super().streams()), 1)


@dataclass
class _Trial:
    order: Order
    stage: Stage
    source: StageInput
    files: Path
    scratch: Path
    result: Result | None = None

    @property
    def _replayer(self) -> Replayer:
        return Replayer(self.order, self.stage, self.files, self.scratch, _LIMITS)

    def forecast(self) -> Forecast:
        if reason := confine.why_not():
            return Forecast(self.stage, "unverifiable", reason)
        try:
            return self._forecast()
        except ProgramError as error:
            if confine.tells_of_refusal(str(error).partition(STDERR_HEADING)[2]):
                return Forecast(self.stage, "unverifiable", f"{_NEEDS_MORE}\n{error}")
            return Forecast(self.stage, "failed", f"{error}\n{_RAN_CONFINED}")

    def _forecast(self) -> Forecast:
        job, run, unit = self.order.job, self._replayer.new_run(), "record" if self.stage == "map" else "group"
        result = self.result = self._replayer.whole(self.source, run)
        units, ended = result.receipt.units, time.monotonic()
        exact = self._spans_hold(result)
        time.sleep(max(0, ended + CLOCK_GAP_SECONDS - time.monotonic()))
        again = self._replayer.whole(self.source)
        if not same_rows(job, result, again):
            differences = compare_multisets(job, result, again, self.scratch)
            if differences.is_empty:
                return Forecast(self.stage, "whole", "Its lines come in an order that varies from run to run.", units)
            why = (
                "Two runs print different lines, so it depends on something besides its input, such as the clock. "
                "Pass that value in with -cmdenv, or set replay=False (amr run --replay off) to scan its files only."
            )
            return Forecast(self.stage, "unverifiable", why, units, differences)
        if not units:
            return Forecast(self.stage, "whole", "The sample gave it no input, so nothing better can be promised.")
        if exact:
            return Forecast(self.stage, "sampled", f"Each {unit} printed the same alone, in any order.", units)
        why = run.why_one_span or f"what it prints for a {unit} depends on other {unit}s{self._group_advice()}"
        return Forecast(self.stage, "whole", f"{why[0].upper()}{why[1:]}.", units)

    def _spans_hold(self, result: Result) -> bool:
        scratch = Path(tempfile.mkdtemp(dir=self.scratch))
        examination = Examination(
            LOCAL, self.order, result, self.source, secrets.token_hex(16), Policy().sample_size, scratch
        )
        return examination.replay_sample(self._replayer) is not None

    def _group_advice(self) -> str:
        """A join or a secondary sort keeps state only among keys that begin alike. Find how many fields that takes."""
        job, change = self.order.job, msgspec.structs.replace
        if self.stage != "reduce" or job.recipe.keys.group_fields:
            return ""
        for fields in range(min(job.recipe.mapper.key_fields - 1, 3), 0, -1):
            recipe = change(job.recipe, keys=change(job.recipe.keys, group_fields=fields))
            order = change(self.order, job=change(job, recipe=recipe))
            trial = replace(self, order=order, source=stage_input(LOCAL, order, "reduce", None, self.scratch))
            if trial._spans_hold(trial._replayer.whole(trial.source)):
                return f". With -D amr.reduce.group.fields={fields} it would be sampled, and its traces exact"
        return ""
