"""What audits cost and what they found, by job, by day and by worker."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import attempts, jobs
from airflow_amr.model.value import Value
from airflow_amr.slice.queries.attempts import total
from airflow_amr.slice.queries.jobs import FINDINGS, Selection

DAY = 86_400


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
