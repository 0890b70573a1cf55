"""Attempts, with their receipts and verdicts."""

from collections.abc import Iterable
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger import chain
from airflow_amr.ledger.tables import attempts
from airflow_amr.ledger.tables import chain as entries
from airflow_amr.model.attempt import Attempt
from airflow_amr.model.receipt import Receipt
from airflow_amr.model.verdict import Differences, Verdict
from airflow_amr.storage.signing import unseal

_receipts, _verdicts = entries.alias("receipts"), entries.alias("verdicts")
_WITH_ENVELOPES = (
    sa.select(attempts, _receipts.c.envelope.label("receipt"), _verdicts.c.envelope.label("verdict"))
    .outerjoin(_receipts, _receipts.c.position == attempts.c.receipt_entry)
    .outerjoin(_verdicts, _verdicts.c.position == attempts.c.verdict_entry)
    .order_by(attempts.c.task, attempts.c.number)
)


def _is(job_id: str, attempt: Attempt) -> sa.ColumnElement[bool]:
    return (attempts.c.job_id == job_id) & (attempts.c.task == attempt.task) & (attempts.c.number == attempt.number)


def add(db: Connection, job_id: str, started: Iterable[Attempt]) -> None:
    rows = [
        {
            "job_id": job_id,
            "task": each.task,
            "number": each.number,
            "wave_id": each.wave,
            "input": each.input,
            "state": each.state,
        }
        for each in started
    ]
    db.execute(attempts.insert(), rows)


def update(db: Connection, job_id: str, attempt: Attempt, **values: Any) -> Attempt:
    """Change these columns, and return the attempt as it then stands."""
    db.execute(attempts.update().where(_is(job_id, attempt)).values(values))
    return _attempt(db.execute(_WITH_ENVELOPES.where(_is(job_id, attempt))).one())


def record_verdict(
    db: Connection,
    job_id: str,
    attempt: Attempt,
    sealed: bytes,
    verdict: Verdict,
    differences: Differences | None,
    seconds: float,
) -> Attempt:
    # A file may have been found damaged while it was being audited. Only a proof that it was wrong outweighs that.
    keeps = sa.false() if verdict.outcome == "wrong" else attempts.c.state == "damaged"
    return update(
        db,
        job_id,
        attempt,
        state=sa.case((keeps, attempts.c.state), else_=verdict.outcome),
        reason=sa.case((keeps, attempts.c.reason), else_=verdict.stages[-1].reason),
        verdict_entry=chain.append(db, sealed),
        units=verdict.stages[0].units,
        replayed=verdict.stages[0].replayed,
        methods=" ".join(f"{each.stage}:{each.method}{':unordered' * each.unordered}" for each in verdict.stages),
        audit_seconds=attempts.c.audit_seconds + seconds,
        differences=msgspec.json.encode(differences) if differences else None,
    )


def of_job(db: Connection, job_id: str) -> list[Attempt]:
    return [_attempt(row) for row in db.execute(_WITH_ENVELOPES.where(attempts.c.job_id == job_id))]


def of_task(db: Connection, job_id: str, task: str) -> list[Attempt]:
    rows = db.execute(_WITH_ENVELOPES.where(attempts.c.job_id == job_id, attempts.c.task == task))
    return [_attempt(row) for row in rows]


def envelopes(db: Connection, job_id: str, attempt: Attempt) -> list[bytes]:
    """The sealed receipt, then the sealed verdict if there is one."""
    row = db.execute(_WITH_ENVELOPES.where(_is(job_id, attempt))).one()
    return [envelope for envelope in (row.receipt, row.verdict) if envelope]


def seed(db: Connection, job_id: str, attempt: Attempt) -> str:
    return str(db.execute(sa.select(attempts.c.seed).where(_is(job_id, attempt))).scalar_one())


def last_entry(db: Connection) -> int:
    """The highest position in the chain that an attempt refers to."""
    highest = sa.select(sa.func.max(attempts.c.receipt_entry), sa.func.max(attempts.c.verdict_entry))
    return max(int(position or 0) for position in db.execute(highest).one())


def differences(db: Connection, job_id: str, attempt: Attempt) -> Differences | None:
    stored = db.execute(sa.select(attempts.c.differences).where(_is(job_id, attempt))).scalar_one()
    return msgspec.json.decode(stored, type=Differences) if stored else None


def _attempt(row: sa.Row[Any]) -> Attempt:
    receipt = unseal(row.receipt, Receipt, None) if row.receipt else None
    return Attempt(
        row.task,
        row.number,
        row.wave_id,
        row.state,
        row.input,
        row.worker,
        row.receipt_digest,
        receipt,
        unseal(row.verdict, Verdict, None) if row.verdict else None,
        row.reason,
        row.ended - row.started if row.started and row.ended else 0,
        row.blame,
        row.evidence,
        row.stderr,
        msgspec.json.decode(row.counters) if row.counters else receipt.counters if receipt else {},
    )
