"""Jobs, their waves, and the notices that have been sent about them."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import attempts, job_inputs, jobs, notices, waves
from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import attempt_name
from airflow_amr.model.manifest import Owner
from airflow_amr.model.plan import UNFINISHED, JobRecord, JobState, Plan, WaveRecord
from airflow_amr.model.verdict import Policy


def add(db: Connection, record: JobRecord, audit_task_id: str, files: Mapping[str, str]) -> None:
    """`files` has the real path of each input, and the digest of the dataset that holds it or ''."""
    plan, owner = record.plan, record.plan.owner
    row = {
        "id": plan.job.id,
        "name": plan.name,
        "dag_id": owner.dag_id,
        "run_id": owner.run_id,
        "task_id": owner.task_id,
        "map_index": owner.map_index,
        "audit_task_id": audit_task_id,
        "output": plan.output,
        "engine": plan.engine,
        "trust": plan.trust,
        "drill": plan.job.drill is not None,
        "maps": len(plan.splits),
        "reduces": plan.job.recipe.reducers,
        "state": record.state,
        "policy": _encode(record.policy),
        "fingerprint": record.fingerprint,
        "holder": record.holder,
        "submitted": time.time(),
        "plan": _encode(plan),
    }
    db.execute(jobs.insert(), row)
    shipped = {each.url: each.dataset for each in plan.side_inputs}
    read = [
        {
            "job_id": plan.job.id,
            "url": url,
            "dataset": dataset,
            "is_input": url in files,
            "is_side_file": url in shipped,
        }
        for url, dataset in {**shipped, **files}.items()
    ]
    if read:
        db.execute(job_inputs.insert(), read)


def _encode(value: object) -> bytes | None:
    return None if value is None else msgspec.json.encode(value)


def _records(db: Connection, *conditions: sa.ColumnElement[bool]) -> list[JobRecord]:
    return [
        JobRecord(
            msgspec.json.decode(row.plan, type=Plan),
            row.state,
            msgspec.json.decode(row.policy or b"null", type=Policy | None),
            row.fingerprint,
            row.holder,
            row.message,
            row.dataset,
        )
        for row in db.execute(sa.select(jobs).where(*conditions).order_by(jobs.c.submitted))
    ]


def get(db: Connection, job_id: str) -> JobRecord:
    if found := _records(db, jobs.c.id == job_id):
        return found[0]
    raise UsageError(f"The ledger has no job {job_id}. Check that AMR_HOME, or amr_conn_id, is the one that ran it.")


def leasing(db: Connection, output: str) -> list[JobRecord]:
    """The unfinished jobs that write to `output`, or to a folder above or below it."""
    above = [output[:end] for end in range(len(output)) if output[end] == "/"]
    below = sa.func.substr(jobs.c.output, 1, len(output) + 1) == output + "/"
    return _records(db, jobs.c.state.in_(UNFINISHED), jobs.c.output.in_([*above, output]) | below)


def lease_holders(db: Connection, output: str) -> dict[str, str]:
    """The holder of each unfinished job that writes to `output` itself."""
    unfinished = sa.select(jobs.c.id, jobs.c.holder).where(jobs.c.state.in_(UNFINISHED), jobs.c.output == output)
    return {row.id: row.holder for row in db.execute(unfinished)}


def journals(db: Connection, output: str | None = None) -> dict[str, list[str]]:
    """By output, the digests of the manifests that were about to be swapped in and are not recorded as published."""
    query = sa.select(jobs.c.output, jobs.c.dataset).where(jobs.c.dataset != "", jobs.c.state != "published")
    found: dict[str, list[str]] = {}
    for row in db.execute(query.where(jobs.c.output == output) if output else query):
        found.setdefault(row.output, []).append(row.dataset)
    return found


def journalled_outputs(db: Connection) -> list[str]:
    return list(db.execute(sa.select(jobs.c.output).where(jobs.c.dataset != "").distinct()).scalars())


def unfinished_for(db: Connection, owner: Owner) -> list[JobRecord]:
    """Those of one task instance."""
    same = [jobs.c[name] == getattr(owner, name) for name in ("dag_id", "run_id", "task_id", "map_index")]
    return _records(db, jobs.c.state.in_(UNFINISHED), *same)


def state_and_holder(db: Connection, job_id: str) -> tuple[JobState, str]:
    state, holder = db.execute(sa.select(jobs.c.state, jobs.c.holder).where(jobs.c.id == job_id)).one()
    return state, holder


def update(db: Connection, job_id: str, **values: Any) -> None:
    if "policy" in values:
        values["policy"] = _encode(values["policy"])
    db.execute(jobs.update().where(jobs.c.id == job_id).values(values))


def set_state(db: Connection, job_id: str, state: JobState, message: str) -> None:
    """Only driver/states.py calls this."""
    update(db, job_id, state=state, message=message, finished=None if state in ("running", "staged") else time.time())
    if state not in UNFINISHED:
        listed = (attempts.c.job_id == job_id, attempts.c.partitions.is_not(None))
        db.execute(attempts.update().where(*listed).values(partitions=None))


def outputs_ending_in(db: Connection, name: str) -> list[str]:
    ends_so = jobs.c.output.endswith(f"/{name}", autoescape=True)
    return list(db.scalars(sa.select(jobs.c.output).where(ends_so).distinct()))


def add_wave(db: Connection, job_id: str, wave: WaveRecord) -> None:
    db.execute(waves.insert(), {"id": wave.id, "job_id": job_id, "live": True, "record": _encode(wave)})


def waves_of(db: Connection, job_id: str) -> dict[str, WaveRecord]:
    return {
        row.id: msgspec.structs.replace(msgspec.json.decode(row.record, type=WaveRecord), live=row.live)
        for row in db.execute(sa.select(waves).where(waves.c.job_id == job_id))
    }


def live_wave_ids(db: Connection, job_id: str) -> set[str]:
    return set(db.scalars(sa.select(waves.c.id).where(waves.c.job_id == job_id, waves.c.live)))


def close_wave(db: Connection, job_id: str, wave_id: str) -> None:
    """Attempts of the wave that have not ended never will."""
    db.execute(waves.update().where(waves.c.id == wave_id).values(live=False))
    unended = (attempts.c.job_id == job_id, attempts.c.wave_id == wave_id, attempts.c.state == "running")
    db.execute(attempts.update().where(*unended).values(state="abandoned"))


def notices_sent(db: Connection, job_id: str) -> set[str]:
    """The subjects of the metrics and notifications that have been sent, so that a retry does not repeat them."""
    return set(db.execute(sa.select(notices.c.subject).where(notices.c.job_id == job_id)).scalars())


def add_notices(db: Connection, job_id: str, subjects: Iterable[str]) -> None:
    if rows := [{"job_id": job_id, "subject": subject} for subject in set(subjects) - notices_sent(db, job_id)]:
        db.execute(notices.insert(), rows)


def audit_seconds(db: Connection, job_id: str) -> dict[str, float]:
    """By attempt."""
    costs = sa.select(attempts.c.task, attempts.c.number, attempts.c.audit_seconds).where(attempts.c.job_id == job_id)
    return {attempt_name(task, number): seconds for task, number, seconds in db.execute(costs)}
