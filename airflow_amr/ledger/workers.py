"""Workers' standing across jobs."""

import time
from typing import Literal

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import worker_events, workers

Standing = Literal["trusted", "suspect", "quarantined"]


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
