"""What audits cost and what they found, by job, by day and by worker."""

from collections.abc import Collection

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
    audit_seconds: float = 0
    findings: int = 0
    drill_findings: int = 0

    @property
    def cost(self) -> float:
        """The auditors' time, as a share of the workers'."""
        return self.audit_seconds / self.work_seconds if self.work_seconds else 0

    def __add__(self, other: "Activity") -> "Activity":
        return Activity(*(getattr(self, name) + getattr(other, name) for name in self.__struct_fields__))


def by_job(db: Connection, selection: Selection) -> list[tuple[str, float, Activity]]:
    """Each selected job's id, time of submission and activity. An unaudited job's work is left out of the cost."""
    query = (
        sa.select(
            jobs.c.id,
            jobs.c.submitted,
            jobs.c.drill,
            jobs.c.policy.is_not(None),
            total(attempts.c.ended - attempts.c.started, sa.Double),
            total(attempts.c.audit_seconds, sa.Double),
            sa.func.count().filter(attempts.c.state.in_(FINDINGS)),
        )
        .outerjoin(attempts, attempts.c.job_id == jobs.c.id)
        .where(*selection.conditions())
        .group_by(jobs.c.id)
    )
    return [
        (job_id, submitted, Activity(1, work * audited, audit, findings * (not drill), findings * drill))
        for job_id, submitted, drill, audited, work, audit, findings in db.execute(query)
    ]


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
