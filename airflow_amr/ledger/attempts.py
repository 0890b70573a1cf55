"""Attempts, with their receipts and verdicts, and the runs of their trials."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger import chain
from airflow_amr.ledger.tables import attempts, trial_runs
from airflow_amr.ledger.tables import chain as entries
from airflow_amr.model.conviction import TrialRun
from airflow_amr.model.plan import Attempt
from airflow_amr.model.receipt import Receipt
from airflow_amr.model.value import Blob
from airflow_amr.model.verdict import Differences, Verdict
from airflow_amr.support.signing import unseal

_receipts, _verdicts = entries.alias("receipts"), entries.alias("verdicts")
_WITH_ENVELOPES = (
    sa.select(
        *(each for each in attempts.c if each is not attempts.c.partitions),
        _receipts.c.envelope.label("receipt"),
        _verdicts.c.envelope.label("verdict"),
    )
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
    reason: str,
    differences: Differences | None,
    seconds: float,
) -> Attempt:
    # A file may have been found damaged while it was being audited. Only a proof that it was wrong outweighs that.
    stays_damaged = sa.false() if verdict.outcome == "wrong" else attempts.c.state == "damaged"
    return update(
        db,
        job_id,
        attempt,
        state=sa.case((stays_damaged, attempts.c.state), else_=verdict.outcome),
        reason=sa.case((stays_damaged, attempts.c.reason), else_=reason),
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


def partitions(db: Connection, job_id: str, attempt: Attempt) -> tuple[Blob, ...]:
    """The segments of a map whose receipt has only the digest of their list. Empty once its job has ended."""
    stored = db.execute(sa.select(attempts.c.partitions).where(_is(job_id, attempt))).scalar_one()
    return msgspec.json.decode(stored or b"[]", type=tuple[Blob, ...])


def last_entry(db: Connection) -> int:
    """The highest position in the chain that an attempt refers to."""
    highest = sa.select(sa.func.max(attempts.c.receipt_entry), sa.func.max(attempts.c.verdict_entry))
    return max(int(position or 0) for position in db.execute(highest).one())


def differences(db: Connection, job_id: str, attempt: Attempt) -> Differences | None:
    stored = db.execute(sa.select(attempts.c.differences).where(_is(job_id, attempt))).scalar_one()
    return msgspec.json.decode(stored, type=Differences) if stored else None


def _attempt(row: Any) -> Attempt:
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


def add_trial_run(
    db: Connection, job_id: str, attempt: str, place: int, run: TrialRun, sealed_receipt: bytes | None
) -> None:
    row = {name: getattr(run, name) for name in TrialRun.__struct_fields__}
    entry = chain.append(db, sealed_receipt) if sealed_receipt else None
    db.execute(
        trial_runs.insert(), row | {"job_id": job_id, "attempt": attempt, "place": place, "receipt_entry": entry}
    )


def trials_of_job(db: Connection, job_id: str) -> dict[str, list[TrialRun]]:
    """By the name of the attempt that is on trial."""
    found = defaultdict(list)
    for row in db.execute(sa.select(trial_runs).filter_by(job_id=job_id).order_by(trial_runs.c.place)):
        found[row.attempt].append(TrialRun(row.side, row.worker, row.result, row.receipt, row.reason))
    return dict(found)


def trial_receipts(db: Connection, job_id: str, attempt: str) -> dict[int, bytes]:
    """The sealed receipts, by their runs' places in the trial."""
    query = sa.select(trial_runs.c.place, entries.c.envelope).join(
        entries, entries.c.position == trial_runs.c.receipt_entry
    )
    return dict(db.execute(query.where(trial_runs.c.job_id == job_id, trial_runs.c.attempt == attempt)).all())
