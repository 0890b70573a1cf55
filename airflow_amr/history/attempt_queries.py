"""A job's attempts: counted by worker, or a few at a time. Few verdicts are decoded, so large jobs stay quick."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.history.job_queries import FINDINGS, total
from airflow_amr.ledger.tables import attempts, chain, jobs
from airflow_amr.model.job import attempt_name
from airflow_amr.model.plan import AttemptState
from airflow_amr.model.value import Stage, Value
from airflow_amr.model.verdict import Verdict
from airflow_amr.support.signing import unseal

UNSUCCESSFUL = (*FINDINGS, "failed", "lost")
"""The most serious first."""


class AttemptRow(Value):
    task: str
    number: int
    state: AttemptState
    worker: str
    started: float | None
    ended: float | None
    units: int
    replayed: int
    blame: str
    methods: str

    @property
    def name(self) -> str:
        return attempt_name(self.task, self.number)


class AttemptGroup(Value):
    """A job's attempts that share a state, a worker and the methods of their audit."""

    state: AttemptState
    worker: str
    methods: str
    count: int
    maps: int
    started: float | None
    ended: float | None
    units: int
    replayed: int
    work_seconds: float
    audit_seconds: float
    verdict_entry: int | None
    """Where one of their verdicts is in the chain."""


class StageSummary(Value):
    """What the audit checked, for those of a stage's accepted attempts that it checked in the same way."""

    stage: Stage
    method: str
    words: str
    tasks: int
    unit: str
    units: int | None
    """None for a combiner, whose counts are only in its verdicts."""
    replayed: int | None


_ROWS = sa.select(*(attempts.c[name] for name in AttemptRow.__struct_fields__))


def _rows(db: Connection, query: sa.Select[Any]) -> list[AttemptRow]:
    return [AttemptRow(**row) for row in db.execute(query).mappings()]


def groups(db: Connection, job_id: str) -> list[AttemptGroup]:
    each = attempts.c
    query = sa.select(
        each.state,
        each.worker,
        each.methods,
        sa.func.count(),
        sa.func.count().filter(each.task < "r"),
        sa.func.min(each.started),
        sa.func.max(each.ended),
        total(each.units),
        total(each.replayed),
        total(each.ended - each.started, sa.Double),
        total(each.audit_seconds, sa.Double),
        sa.func.max(each.verdict_entry),
    )
    rows: Iterable[Sequence[Any]] = db.execute(query.where(each.job_id == job_id).group_by(*query.selected_columns[:3]))
    return [AttemptGroup(*row) for row in rows]


def page(db: Connection, job_id: str, limit: int, skip: int = 0) -> list[AttemptRow]:
    query = _ROWS.where(attempts.c.job_id == job_id).order_by(attempts.c.task, attempts.c.number)
    return _rows(db, query.limit(limit).offset(skip))


def of_tasks(db: Connection, job_id: str, tasks: Sequence[str]) -> list[AttemptRow]:
    query = _ROWS.where(attempts.c.job_id == job_id, attempts.c.task.in_(tasks))
    return _rows(db, query.order_by(attempts.c.task, attempts.c.number))


def unsuccessful(db: Connection, job_id: str, limit: int, skip: int = 0) -> list[AttemptRow]:
    """Those with blame first, then the most serious."""
    severity = sa.case({state: rank for rank, state in enumerate(UNSUCCESSFUL)}, value=attempts.c.state)
    query = _ROWS.where(attempts.c.job_id == job_id, attempts.c.state.in_(UNSUCCESSFUL))
    query = query.order_by(attempts.c.blame == "", severity, attempts.c.task, attempts.c.number)
    return _rows(db, query.limit(limit).offset(skip))


def blamed(db: Connection, job_id: str) -> dict[str, str]:
    """Each worker that is blamed, as `convicted` or else `suspect`."""
    query = sa.select(attempts.c.worker, sa.func.min(attempts.c.blame)).group_by(attempts.c.worker)
    wrong = (attempts.c.job_id == job_id, attempts.c.state == "wrong", attempts.c.blame != "")
    return dict(db.execute(query.where(*wrong)).all())


def reason(db: Connection, job_id: str, attempt: AttemptRow) -> str:
    """It may end with what a program wrote to stderr."""
    query = sa.select(attempts.c.reason).filter_by(job_id=job_id, task=attempt.task, number=attempt.number)
    return str(db.scalar(query))


def replaced(db: Connection, job_id: str) -> list[AttemptRow]:
    """Good attempts that a later one has replaced, as a reduce is when one of its maps is run again."""
    reruns = sa.select(attempts.c.task, attempts.c.number - 1).where(attempts.c.job_id == job_id, attempts.c.number > 0)
    earlier = reruns.subquery()
    task, number = earlier.c
    same = (attempts.c.job_id == job_id) & (attempts.c.task == task) & (attempts.c.number == number)
    rows = _rows(db, _ROWS.select_from(earlier).join(attempts, same))
    return [row for row in rows if row.state in ("passed", "unaudited")]


def stage_summaries(
    db: Connection, job_groups: Sequence[AttemptGroup], outdated: Sequence[AttemptRow]
) -> list[StageSummary]:
    """Attempts with the same methods have the same description, so only one of their verdicts is decoded."""
    alike: dict[str, list[AttemptGroup]] = defaultdict(list)
    for group in job_groups:
        if group.state == "passed":
            alike[group.methods].append(group)
    found: dict[str, StageSummary] = {}
    for methods, same in sorted(alike.items()):
        gone = [row for row in outdated if row.state == "passed" and row.methods == methods]
        tasks = sum(each.count for each in same) - len(gone)
        units = sum(each.units for each in same) - sum(row.units for row in gone)
        replayed = sum(each.replayed for each in same) - sum(row.replayed for row in gone)
        latest = max(each.verdict_entry or 0 for each in same)
        sealed = db.execute(sa.select(chain.c.envelope).where(chain.c.position == latest)).scalar_one()
        verdict = unseal(sealed, Verdict, None)
        for stage in verdict.stages if tasks else ():
            words = stage.describe_check(verdict.policy)
            so_far = found.get(words) or StageSummary(stage.stage, stage.method, words, 0, stage.unit, 0, 0)
            counts = ((so_far.units or 0) + units, (so_far.replayed or 0) + replayed)
            found[words] = StageSummary(
                stage.stage,
                stage.method,
                words,
                so_far.tasks + tasks,
                stage.unit,
                *((None, None) if stage.stage == "combine" else counts),
            )
    return sorted(found.values(), key=lambda summary: ("map", "combine", "reduce").index(summary.stage))


def findings_on(db: Connection, worker: str, dag_ids: Collection[str], limit: int) -> list[tuple[str, AttemptRow]]:
    """The worker's latest attempts that did not pass their audit in these DAGs, each with its job's id."""
    query = _ROWS.add_columns(attempts.c.job_id).join(jobs, jobs.c.id == attempts.c.job_id)
    query = query.where(attempts.c.worker == worker, attempts.c.state.in_(FINDINGS), jobs.c.dag_id.in_(dag_ids))
    rows = db.execute(query.order_by(attempts.c.ended.desc()).limit(limit))
    return [(job_id, AttemptRow(*row)) for *row, job_id in rows]
