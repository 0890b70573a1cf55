"""The runs of trials."""

from collections import defaultdict

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger import chain
from airflow_amr.ledger.tables import chain as entries
from airflow_amr.ledger.tables import trial_runs
from airflow_amr.model.trial import TrialRun


def add(db: Connection, job_id: str, attempt: str, place: int, run: TrialRun, sealed_receipt: bytes | None) -> None:
    row = {name: getattr(run, name) for name in TrialRun.__struct_fields__}
    entry = chain.append(db, sealed_receipt) if sealed_receipt else None
    db.execute(
        trial_runs.insert(), row | {"job_id": job_id, "attempt": attempt, "place": place, "receipt_entry": entry}
    )


def of_job(db: Connection, job_id: str) -> dict[str, list[TrialRun]]:
    """By the name of the attempt that is on trial."""
    found = defaultdict(list)
    for row in db.execute(sa.select(trial_runs).filter_by(job_id=job_id).order_by(trial_runs.c.place)):
        found[row.attempt].append(TrialRun(row.side, row.worker, row.result, row.receipt, row.reason))
    return dict(found)


def receipts(db: Connection, job_id: str, attempt: str) -> dict[int, bytes]:
    """The sealed receipts, by their runs' places in the trial."""
    query = sa.select(trial_runs.c.place, entries.c.envelope).join(
        entries, entries.c.position == trial_runs.c.receipt_entry
    )
    return dict(db.execute(query.where(trial_runs.c.job_id == job_id, trial_runs.c.attempt == attempt)).all())
