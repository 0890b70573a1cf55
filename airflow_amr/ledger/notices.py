"""What the outside world has been told about a job, so that a retry does not tell it again."""

from collections.abc import Iterable

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import attempts, notices
from airflow_amr.model.job import attempt_name


def told(db: Connection, job_id: str) -> set[str]:
    return set(db.execute(sa.select(notices.c.subject).where(notices.c.job_id == job_id)).scalars())


def add(db: Connection, job_id: str, subjects: Iterable[str]) -> None:
    if rows := [{"job_id": job_id, "subject": subject} for subject in set(subjects) - told(db, job_id)]:
        db.execute(notices.insert(), rows)


def audit_seconds(db: Connection, job_id: str) -> dict[str, float]:
    """By attempt."""
    costs = sa.select(attempts.c.task, attempts.c.number, attempts.c.audit_seconds).where(attempts.c.job_id == job_id)
    return {attempt_name(task, number): seconds for task, number, seconds in db.execute(costs)}
