"""Finds jobs, and adds up what their audits cost and found. No plan is decoded, so large jobs stay quick."""

from collections.abc import Collection
from typing import Any, Literal

import msgspec
import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import attempts, jobs
from airflow_amr.model.plan import JobState
from airflow_amr.model.value import Value
from airflow_amr.model.verdict import Policy, Trust

DAY = 86_400
FINDINGS = ("wrong", "damaged", "unverifiable")
"""The verdicts other than a pass."""

Kind = Literal["", "unpublished", "findings", "running", "published", "unaudited", "drills"]


class JobRow(Value):
    id: str
    name: str
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    audit_task_id: str
    output: str
    engine: str
    trust: Trust
    drill: bool
    maps: int
    reduces: int
    state: JobState
    policy: Policy | None
    dataset: str
    submitted: float
    finished: float | None


class Selection(Value):
    dag_ids: Collection[str]
    """Jobs of `amr run` have the empty one."""
    since: float = 0
    kind: Kind = ""
    run_id: str = ""
    worker: str = ""
    text: str = ""
    """A part of the job's name or output."""

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        kinds: dict[Kind, sa.ColumnElement[bool]] = {
            "": sa.true(),
            "unpublished": jobs.c.state.in_(("blocked", "failed")),
            "findings": _has_attempt(attempts.c.state.in_(FINDINGS)),
            "running": jobs.c.state.in_(("running", "staged")),
            "published": jobs.c.state == "published",
            "unaudited": jobs.c.policy.is_(None),
            "drills": jobs.c.drill,
        }
        conditions = [jobs.c.dag_id.in_(self.dag_ids), jobs.c.submitted >= self.since, kinds[self.kind]]
        if self.run_id:
            conditions.append(jobs.c.run_id == self.run_id)
        if self.worker:
            conditions.append(jobs.c.id.in_(sa.select(attempts.c.job_id).where(attempts.c.worker == self.worker)))
        if self.text:
            conditions.append(sa.or_(*(jobs.c[name].icontains(self.text, autoescape=True) for name in _SEARCHED)))
        return conditions


_SEARCHED = ("name", "output")
_ROWS = sa.select(*(jobs.c[name] for name in JobRow.__struct_fields__))


def _has_attempt(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    return sa.exists().where(attempts.c.job_id == jobs.c.id, condition).correlate(jobs)


def _rows(db: Connection, query: sa.Select[Any]) -> list[JobRow]:
    return [
        JobRow(**{**row, "policy": msgspec.json.decode(row["policy"] or b"null", type=Policy | None)})
        for row in db.execute(query).mappings()
    ]


def by_id(db: Connection, ids: Collection[str]) -> dict[str, JobRow]:
    return {row.id: row for row in _rows(db, _ROWS.where(jobs.c.id.in_(ids)))}


def dag_ids(db: Connection) -> set[str]:
    return set(db.scalars(sa.select(jobs.c.dag_id).distinct()))


def ids_in(db: Connection, dag_ids: Collection[str]) -> set[str]:
    return set(db.scalars(sa.select(jobs.c.id).where(jobs.c.dag_id.in_(dag_ids))))


def newest(db: Connection, selection: Selection, limit: int, before: float | None = None) -> list[JobRow]:
    query = _ROWS.where(*selection.conditions()).order_by(jobs.c.submitted.desc()).limit(limit)
    return _rows(db, query if before is None else query.where(jobs.c.submitted < before))


def of_run(db: Connection, dag_id: str, run_id: str) -> list[JobRow]:
    return _rows(db, _ROWS.where(jobs.c.dag_id == dag_id, jobs.c.run_id == run_id).order_by(jobs.c.submitted))


def with_findings(db: Connection, dag_id: str, run_id: str) -> set[str]:
    selection = Selection([dag_id], kind="findings", run_id=run_id)
    return set(db.scalars(sa.select(jobs.c.id).where(*selection.conditions())))


def still_blocked(db: Connection, selection: Selection, limit: int) -> list[JobRow]:
    """Blocked jobs of DAGs. A blocked job that is run again is superseded, so these all wait for someone."""
    waiting = _ROWS.where(*selection.conditions(), jobs.c.state == "blocked", jobs.c.dag_id != "")
    return _rows(db, waiting.order_by(jobs.c.submitted.desc()).limit(limit))


def message(db: Connection, job_id: str) -> str:
    """Why the job stopped. It may end with what a program wrote to stderr."""
    return str(db.scalar(sa.select(jobs.c.message).where(jobs.c.id == job_id)))


def total(column: Any, kind: type[sa.types.TypeEngine[Any]] = sa.BigInteger) -> sa.ColumnElement[Any]:
    """A sum that is never null, nor PostgreSQL's decimal."""
    return sa.cast(sa.func.coalesce(sa.func.sum(column), 0), kind)


class Activity(Value, omit_defaults=False):
    jobs: int = 0
    work_seconds: float = 0
    """Of audited jobs only."""
    audit_seconds: float = 0
    findings: int = 0
    drill_findings: int = 0

    @property
    def cost(self) -> float:
        """The auditors' time, as a share of the workers'."""
        return self.audit_seconds / self.work_seconds if self.work_seconds else 0

    def __add__(self, other: "Activity") -> "Activity":
        return Activity(*(getattr(self, name) + getattr(other, name) for name in self.__struct_fields__))


def _by(db: Connection, key: sa.ColumnElement[Any], *conditions: sa.ColumnElement[bool]) -> dict[Any, Activity]:
    """Each sum is a subquery, which reads one stretch of an index and sorts nothing."""
    own = attempts.c.job_id == jobs.c.id
    work, audit = (
        sa.select(sa.func.sum(seconds)).where(own, jobs.c.policy.is_not(None)).scalar_subquery()
        for seconds in (attempts.c.ended - attempts.c.started, attempts.c.audit_seconds)
    )
    findings = sa.select(sa.func.count()).where(own, attempts.c.state.in_(FINDINGS)).scalar_subquery()
    query = sa.select(
        key.label("bucket"),
        sa.func.count(),
        total(work, sa.Double),
        total(audit, sa.Double),
        total(sa.case((jobs.c.drill, 0), else_=findings)),
        total(sa.case((jobs.c.drill, findings), else_=0)),
    )
    rows = db.execute(query.select_from(jobs).where(*conditions).group_by("bucket"))
    return {bucket: Activity(*sums) for bucket, *sums in rows}


def by_job(db: Connection, job_ids: Collection[str]) -> dict[str, Activity]:
    return _by(db, jobs.c.id, jobs.c.id.in_(job_ids))


def by_day(db: Connection, selection: Selection) -> dict[int, Activity]:
    """By the UTC day of submission, counted from 1970."""
    return _by(db, sa.cast(sa.func.floor(jobs.c.submitted / DAY), sa.Integer), *selection.conditions())


class WorkerActivity(Value, omit_defaults=False):
    attempts: int = 0
    wrong: int = 0
    """Drills do not count."""
    last_seen: float | None = None


def by_worker(db: Connection, dag_ids: Collection[str], worker: str = "") -> dict[str, WorkerActivity]:
    """Over the jobs of these DAGs."""
    seen = sa.select(jobs.c.id).where(jobs.c.dag_id.in_(dag_ids))
    drills = sa.select(jobs.c.id).where(jobs.c.drill)
    query = sa.select(
        attempts.c.worker,
        sa.func.count(),
        sa.func.count().filter(attempts.c.state == "wrong", attempts.c.job_id.not_in(drills)),
        sa.func.max(attempts.c.ended),
    ).where(attempts.c.job_id.in_(seen), attempts.c.worker == worker if worker else attempts.c.worker != "")
    return {name: WorkerActivity(*rest) for name, *rest in db.execute(query.group_by(attempts.c.worker))}
