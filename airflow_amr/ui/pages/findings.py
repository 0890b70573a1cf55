"""One attempt: its verdict, the records on which worker and auditor differ, and the evidence."""

from collections.abc import Iterator
from contextlib import closing
from typing import IO

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import replace
from sqlalchemy import Connection

from airflow_amr.ledger import attempts as ledger_attempts
from airflow_amr.ledger import trials
from airflow_amr.model.attempt import Attempt
from airflow_amr.model.trial import trial_words
from airflow_amr.model.verdict import TRUST_WORDS, Differences
from airflow_amr.slice.outages import storage_outages
from airflow_amr.slice.queries import attempts
from airflow_amr.ui.visit import VisitDep
from airflow_amr.ui.wording import text_of

router = APIRouter()
_WITHHELD = "the task's log says why."


@router.get("/jobs/{job_id}/attempts/{name}")
def attempt(visit: VisitDep, job_id: str, name: str, slice: str = "") -> Response:
    job = visit.job(slice, job_id, "verdicts")
    messages, records = visit.may("messages", job), visit.may("records", job)
    with job.amr.ledger.reading() as db:
        found = _find(db, job_id, name)
        at_task = attempts.of_tasks(db, job_id, [found.task])
        differences = ledger_attempts.differences(db, job_id, found) if records else None
        runs = trials.of_job(db, job_id).get(name, [])
    verdict = found.verdict
    return visit.show(
        "attempt",
        slice=slice,
        job=job.row,
        attempt=next(each for each in at_task if each.number == found.number),
        reason=found.reason if messages else None,
        passed_stages=[
            {"stage": each.stage, "words": each.words(verdict.policy)}
            for each in (verdict.stages if verdict else ())
            if verdict and each.outcome == "passed" and found.state == verdict.outcome
        ],
        trust=TRUST_WORDS[job.row.trust],
        stderr=found.stderr if records else None,  # no task log has this
        differences=differences and _side_by_side(differences),
        trial=trial_words(runs if messages else [replace(run, reason=_WITHHELD) for run in runs]) if runs else "",
        malformed=bool(verdict and verdict.stages[-1].malformed),
        has_evidence=bool(found.evidence),
        may_read_records=records,
        attempts=at_task,
    )


@router.get("/jobs/{job_id}/attempts/{name}/evidence")
def evidence(visit: VisitDep, job_id: str, name: str, slice: str = "") -> Response:
    job = visit.job(slice, job_id, "records")
    with job.amr.ledger.reading() as db:
        found = _find(db, job_id, name)
    with storage_outages():
        if not (found.evidence and job.amr.storage.exists(found.evidence)):
            raise HTTPException(404, "This attempt has no evidence, or it is no longer where the ledger says.")
        stream = job.amr.storage.open_read(found.evidence)
    headers = {"content-disposition": f'attachment; filename="{job.row.id}-{found.name}.tar"'}
    return StreamingResponse(_chunks(stream), headers=headers, media_type="application/x-tar")


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    with closing(stream):
        yield from iter(lambda: stream.read(1 << 20), b"")


def _find(db: Connection, job_id: str, name: str) -> Attempt:
    task = name.partition(".")[0]
    if found := next((each for each in ledger_attempts.of_task(db, job_id, task) if each.name == name), None):
        return found
    raise HTTPException(404, "This job has no such attempt.")


def _side_by_side(differences: Differences) -> dict[str, object]:
    rows = [
        *(("altered", auditors, workers) for auditors, workers in differences.altered),
        *(("dropped", row, None) for row in differences.dropped),
        *(("invented", None, row) for row in differences.invented),
    ]
    return {
        "counts": {
            "altered": differences.altered_count,
            "dropped": differences.dropped_count,
            "invented": differences.invented_count,
        },
        "rows": [
            {
                "kind": kind,
                "auditor": None if ours is None else text_of(ours),
                "worker": None if theirs is None else text_of(theirs),
            }
            for kind, ours, theirs in rows
        ],
    }
