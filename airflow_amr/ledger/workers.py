"""Workers' standing across jobs."""

import time
from itertools import takewhile
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import attempts, jobs, worker_events, workers
from airflow_amr.model.plan import Blame
from airflow_amr.model.value import Value

Standing = Literal["trusted", "suspect", "quarantined"]
AUDITOR = "auditor"
PASSES_TO_BE_TRUSTED = 50
"""A worker that got one task in ten wrong would pass so many with a chance of 1 in 200."""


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


def follow_blame(db: Connection, worker: str, blame: Blame, reason: str, job_id: str) -> None:
    """Change a worker's standing now that a job has blamed or cleared it. Only a person ends a quarantine."""
    now = standings(db).get(worker, "trusted")
    if blame == "convicted":
        set_standing(db, worker, "quarantined", AUDITOR, reason, job_id)
    elif blame == "suspect" and now != "quarantined":
        set_standing(db, worker, "suspect", AUDITOR, reason, job_id)
    elif not blame and now == "suspect" and not _is_still_blamed(db, worker):
        set_standing(db, worker, "trusted", AUDITOR, reason, job_id)


def _is_still_blamed(db: Connection, worker: str) -> bool:
    """By any job that has made it a suspect since it was last trusted."""
    since_trusted = takewhile(lambda event: event.standing != "trusted", reversed(events(db, worker)))
    blaming = attempts.c.job_id.in_({event.job_id for event in since_trusted})
    return bool(db.scalar(sa.select(sa.exists().where(blaming, attempts.c.worker == worker, attempts.c.blame != ""))))


def whole_passes(db: Connection, worker: str) -> int:
    """How many of its tasks have passed a whole replay, in jobs that began after its standing last changed."""
    since = sa.select(workers.c.since).where(workers.c.name == worker).scalar_subquery()
    whole = (~attempts.c.methods.contains(":sample"), ~attempts.c.methods.contains(":scan"), attempts.c.units > 0)
    passed = (attempts.c.worker == worker, attempts.c.state == "passed", jobs.c.submitted > since)
    return int(db.scalar(_real_attempts(sa.func.count()).where(*passed, *whole)))


def trust_if_proven(db: Connection, worker: str, job_id: str) -> bool:
    """Whether a suspect has just returned to trusted."""
    if proven := standings(db).get(worker) == "suspect" and whole_passes(db, worker) >= PASSES_TO_BE_TRUSTED:
        reason = f"{PASSES_TO_BE_TRUSTED} of its tasks have since been checked in full, and all were right."
        set_standing(db, worker, "trusted", AUDITOR, reason, job_id)
    return proven


def everyone(db: Connection) -> list[Worker]:
    """Every worker that has run an attempt or has a standing, by name. Drills do not count."""
    wrong = sa.func.sum(sa.case((attempts.c.state == "wrong", 1), else_=0))
    by_worker = _real_attempts(attempts.c.worker, sa.func.count(), wrong).group_by(attempts.c.worker)
    counts = {name: (total, int(bad)) for name, total, bad in db.execute(by_worker) if name}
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
