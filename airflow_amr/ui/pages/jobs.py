"""One job, with all of its attempts."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from airflow_amr.slice.queries import attempts
from airflow_amr.ui import task_states
from airflow_amr.ui.briefing import brief
from airflow_amr.ui.lineage import lineage, surroundings
from airflow_amr.ui.visit import VisitDep

router = APIRouter()

ATTEMPTS_ON_A_PAGE = 50


@router.get("/jobs/{job_id}")
def job(
    visit: VisitDep,
    job_id: str,
    slice: str = "",
    troubled: bool = False,
    skip: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> Response:
    job = visit.job(slice, job_id, "verdicts")
    stalled = bool(task_states.stalled([job.row]))
    with job.amr.ledger.reading() as db:
        briefing = brief(db, slice, job.row, messages=visit.may("messages", job), stalled=stalled)
        around = surroundings(db, job.row)
        listed = (attempts.troubled if troubled else attempts.page)(db, job_id, ATTEMPTS_ON_A_PAGE + 1, skip)
    return visit.show(
        "job",
        briefing=briefing,
        lineage=lineage([(slice, around)], lambda dag_id, name: visit.rights.has("verdicts", dag_id, name)),
        attempts=listed[:ATTEMPTS_ON_A_PAGE],
        troubled=troubled,
        may_read_records=visit.may("records", job),
        previous=max(skip - ATTEMPTS_ON_A_PAGE, 0) if skip else None,
        next=skip + ATTEMPTS_ON_A_PAGE if listed[ATTEMPTS_ON_A_PAGE:] else None,
    )
