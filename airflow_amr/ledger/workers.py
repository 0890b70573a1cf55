"""Workers' standing across jobs."""

import time
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import attempts, datasets, job_inputs, jobs, worker_events, workers
from airflow_amr.model.value import Value

Standing = Literal["trusted", "suspect", "quarantined"]


class Worker(Value):
    name: str
    standing: Standing
    since: float | None
    reason: str
    attempts: int
    wrong: int


class Event(Value):
    time: float
    standing: Standing
    actor: str
    reason: str
    job_id: str


def standings(db: Connection) -> dict[str, Standing]:
    """A worker that is not listed is trusted."""
    return {row.name: row.standing for row in db.execute(sa.select(workers))}


def quarantined(db: Connection) -> frozenset[str]:
    return frozenset(name for name, standing in standings(db).items() if standing == "quarantined")


def set_standing(db: Connection, worker: str, standing: Standing, actor: str, reason: str, job_id: str = "") -> None:
    now = time.time()
    db.execute(workers.delete().where(workers.c.name == worker))
    db.execute(workers.insert(), {"name": worker, "standing": standing, "since": now})
    event = {"worker": worker, "time": now, "standing": standing, "actor": actor, "reason": reason, "job_id": job_id}
    db.execute(worker_events.insert(), event)


def everyone(db: Connection) -> list[Worker]:
    """Every worker that has run an attempt or has a standing, by name. Drills do not count."""
    wrong = sa.func.sum(sa.case((attempts.c.state == "wrong", 1), else_=0))
    tallies = _real_attempts(attempts.c.worker, sa.func.count(), wrong).group_by(attempts.c.worker)
    counts = {name: (total, int(bad)) for name, total, bad in db.execute(tallies) if name}
    changes = db.execute(sa.select(worker_events).order_by(worker_events.c.id))
    latest = {row.worker: (row.standing, row.time, row.reason) for row in changes}
    return [
        Worker(name, *latest.get(name, ("trusted", None, "")), *counts.get(name, (0, 0)))
        for name in sorted({*counts, *latest})
    ]


def events(db: Connection, worker: str) -> list[Event]:
    rows = db.execute(sa.select(worker_events).where(worker_events.c.worker == worker).order_by(worker_events.c.id))
    return [Event(row.time, row.standing, row.actor, row.reason, row.job_id) for row in rows]


def evidence(db: Connection, worker: str) -> list[str]:
    query = _real_attempts(attempts.c.evidence).where(attempts.c.worker == worker, attempts.c.evidence != "")
    return list(db.execute(query.order_by(attempts.c.ended)).scalars())


def _real_attempts(*columns: sa.ColumnElement[Any]) -> Any:
    return sa.select(*columns).select_from(attempts.join(jobs, jobs.c.id == attempts.c.job_id)).where(~jobs.c.drill)


def _accepting_jobs(worker: str) -> Any:
    accepted = attempts.c.state.in_(("passed", "unaudited"))
    return sa.select(attempts.c.job_id).where(attempts.c.worker == worker, accepted)


def touched_by(worker: str) -> sa.ColumnElement[bool]:
    """Picks the datasets of jobs that accepted an attempt of this worker's."""
    return datasets.c.job_id.in_(_accepting_jobs(worker))


def only_derived_from(worker: str) -> sa.ColumnElement[bool]:
    """Picks the other datasets that were made from those, however indirectly."""
    reached, made = _accepting_jobs(worker).cte(recursive=True), datasets.alias()
    readers = reached.join(made, made.c.job_id == reached.c.job_id).join(
        job_inputs, job_inputs.c.dataset == made.c.digest
    )
    reached = reached.union(sa.select(job_inputs.c.job_id).select_from(readers))
    return datasets.c.job_id.in_(sa.select(reached.c.job_id)) & ~touched_by(worker)
