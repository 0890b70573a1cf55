"""What to audit, what to run, and when to stop. This takes values and returns values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_amr.model.attempt import Attempt
from airflow_amr.model.drill import Drill
from airflow_amr.model.errors import (
    AmrError,
    AuditError,
    InternalError,
    OutageError,
    ProgramAtFaultError,
    ProgramError,
    UsageError,
)
from airflow_amr.model.job import task_stage
from airflow_amr.model.value import Stage
from airflow_amr.model.verdict import Policy
from airflow_amr.model.wording import plural

MAX_ATTEMPTS = 4
_ALL_STAGES: frozenset[Stage] = frozenset(("map", "combine", "reduce"))
_ERRORS = {"program": ProgramError, "usage": UsageError, "internal": InternalError, "damaged": AuditError}


class Audit(NamedTuple):
    attempt: Attempt
    whole: frozenset[Stage]
    stateful: frozenset[Stage]


class Run(NamedTuple):
    task: str
    input: str
    had_it: frozenset[str]
    """Workers to keep off if any other is left."""
    on: str = ""


@dataclass
class Decision:
    audits: list[Audit] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    accepted: dict[str, Attempt] = field(default_factory=dict)
    maps: tuple[int, ...] = ()
    """The number of each map's accepted attempt, once all have one."""
    barred: frozenset[str] = frozenset()
    failure: AmrError | None = None


@dataclass
class Situation:
    attempts: Mapping[str, Sequence[Attempt]]
    """For every task, maps first."""
    reduce_inputs: Callable[[tuple[int, ...]], Mapping[str, str]]
    policy: Policy | None
    auditing: bool
    """Whether an attempt needs a verdict before it is accepted."""
    quarantined: frozenset[str]
    max_failures: int
    drill: Drill | None = None
    """A drill for which no task has yet been run again."""


def decide(situation: Situation) -> Decision:
    return _Decider(situation).decide()


class _Decider:
    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        everything = [attempt for history in situation.attempts.values() for attempt in history]
        self._decision = Decision(barred=frozenset(each.worker for each in everything if each.state == "wrong"))
        # Damage blames nobody, but a cheat could spoil its own files whenever it feared that its sample had failed.
        damaged = {each.worker for each in everything if each.state == "damaged"}
        self._distrusted = self._decision.barred | situation.quarantined | damaged
        self._stateful: frozenset[Stage] = frozenset(
            stage.stage
            for each in everything
            if each.verdict and each.verdict.policy == situation.policy
            for stage in each.verdict.stages
            if (stage.outcome, stage.method, stage.exact) == ("passed", "whole", False)
        )
        # A mapper's false row may be what crashed the reducer or its replay, so that is ruled out first.
        self._reducer_crashed = any(
            _failure_kind(each) in ("program", "usage", "malformed-input") or each.state == "unverifiable"
            for each in everything
            if task_stage(each.task) == "reduce"
        )
        self._auditing = situation.policy is not None and (situation.auditing or self._reducer_crashed)

    def decide(self) -> Decision:
        decision, attempts = self._decision, self._situation.attempts
        maps = [task for task in attempts if task_stage(task) == "map"]
        for task in maps:
            self._decide_task(task, "")
        self._give_the_drill_a_task("map", maps)
        inputs: Mapping[str, str] = {}
        if len(decision.accepted) == len(maps):
            decision.maps = tuple(decision.accepted[task].number for task in maps)
            inputs = self._situation.reduce_inputs(decision.maps)
        for task in list(attempts)[len(maps) :]:
            # A reducer is judged on the input that it was given, even if that has since been replaced.
            for attempt in attempts[task]:
                if attempt.input != inputs.get(task) and attempt.state == "unaudited" and self._auditing:
                    decision.audits.append(Audit(attempt, self._whole(attempt), self._stateful))
            if task in inputs:
                self._decide_task(task, inputs[task])
        self._give_the_drill_a_task("reduce", list(inputs))
        return decision

    def _give_the_drill_a_task(self, kind: Stage, tasks: Sequence[str]) -> None:
        """If chance gave the drill's workers nothing to tamper with, the fullest task is run again on one of them."""
        drill, decision = self._situation.drill, self._decision
        if not drill or (drill.target == "reduce") != (kind == "reduce"):
            return
        everything = [attempt for task in tasks for attempt in self._situation.attempts[task]]
        drilled = any(each.worker in drill.workers and (_rows(each) or each.state == "damaged") for each in everything)
        usable = [worker for worker in drill.workers if worker not in self._distrusted]
        if tasks and usable and not drilled and all(task in decision.accepted for task in tasks):
            fullest = decision.accepted.pop(max(tasks, key=lambda task: _rows(decision.accepted[task])))
            decision.runs.append(Run(fullest.task, fullest.input, frozenset(), usable[0]))

    def _decide_task(self, task: str, given: str) -> None:
        decision, everything = self._decision, self._situation.attempts[task]
        history = [each for each in everything if each.input == given and each.state != "abandoned"]
        last = history[-1] if history else None
        if last and last.state == "running":
            return
        if self._auditing and (retrials := [each for each in history if self._needs_retrial(each)]):
            decision.audits += [Audit(each, _ALL_STAGES, self._stateful) for each in retrials]
        elif last and self._auditing and self._needs_audit(last):
            decision.audits.append(Audit(last, self._whole(last), self._stateful))
        elif last and last.state in ("unaudited", "passed"):
            decision.accepted[task] = last
        elif last and last.state == "unverifiable":
            decision.failure = ProgramAtFaultError(f"Task {task} is unverifiable, and nobody is blamed. {last.reason}")
        elif self._exhausted(history):
            decision.failure = give_up(task, history)
        else:
            decision.runs.append(Run(task, given, frozenset(each.worker for each in history if each.worker)))

    def _needs_retrial(self, attempt: Attempt) -> bool:
        """Confinement may be what made the replay differ. Turning replays off never clears an attempt."""
        if (
            attempt.state != "wrong"
            or attempt.blame == "convicted"
            or not attempt.verdict
            or not self._situation.policy
        ):
            return False
        stage = attempt.verdict.stages[-1].stage
        return self._situation.policy.mode(stage) not in ("off", attempt.verdict.policy.mode(stage))

    def _needs_audit(self, attempt: Attempt) -> bool:
        if attempt.state not in ("passed", "unverifiable") or not attempt.verdict:
            return attempt.state == "unaudited"
        whole = self._whole(attempt)
        sampled = any(stage.method == "sample" and stage.stage in whole for stage in attempt.verdict.stages)
        return attempt.verdict.policy != self._situation.policy or (sampled and attempt.state == "passed")

    def _whole(self, attempt: Attempt) -> frozenset[Stage]:
        rerun = any(each.state == "wrong" for each in self._situation.attempts[attempt.task])
        fed_a_crash = self._reducer_crashed and task_stage(attempt.task) == "map"
        return _ALL_STAGES if rerun or fed_a_crash or attempt.worker in self._distrusted else self._stateful

    def _exhausted(self, history: Sequence[Attempt]) -> bool:
        limit, crashes = self._situation.max_failures, sum(_failure_kind(each) == "program" for each in history)
        # A refusal or a bug comes every time. It takes two workers to say so, as one of them could lie.
        certain = {each.worker for each in history if _failure_kind(each) in ("usage", "internal")}
        return len(certain) > 1 or crashes >= limit or len(history) >= max(MAX_ATTEMPTS, limit if crashes else 0)


def _rows(attempt: Attempt) -> int:
    return sum(stage.rows for stage in attempt.receipt.stages) if attempt.receipt else 0


def _failure_kind(attempt: Attempt) -> str | None:
    return (
        attempt.receipt.failure.kind
        if attempt.state == "failed" and attempt.receipt and attempt.receipt.failure
        else None
    )


def give_up(task: str, history: Sequence[Attempt]) -> AmrError:
    """The error for a task that none of these attempts has done, of the kind that says what to do about it."""
    workers = ", ".join(dict.fromkeys(each.worker for each in history if each.worker)) or "no worker"
    tried = f"Task {task} was tried {plural(len(history), 'time')}, on {workers}"
    last = {each.state: each for each in history} | {_failure_kind(each): each for each in history}
    if "wrong" in last:
        return ProgramAtFaultError(
            f"{tried}, and no worker's output equalled the auditor's, so nobody is blamed. {last['wrong'].reason} "
            "Either all of them are at fault, or the program behaves differently in a replay: look for what it reads "
            'from its host, and for writes or connections that it lets fail (replay="unconfined" allows those).'
        )
    for kind, error in _ERRORS.items():
        if kind in last:
            return error(f"{tried}. {last[kind].reason}")
    return OutageError(f"{tried}. The last attempt was lost: {history[-1].reason}")
