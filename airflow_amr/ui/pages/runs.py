"""The tab on a DAG run and on a task instance."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection

from airflow_amr.slice.queries import jobs
from airflow_amr.slice.queries.jobs import JobRow
from airflow_amr.slice.slice import Slice
from airflow_amr.ui import task_states
from airflow_amr.ui.briefing import Briefing, brief
from airflow_amr.ui.lineage import Surroundings, lineage, surroundings
from airflow_amr.ui.slices import EMBEDDED
from airflow_amr.ui.visit import VisitDep

router = APIRouter()

JOBS_ON_A_PAGE = 12


@router.get("/run")
def run(
    visit: VisitDep,
    dag_id: Annotated[str, Query(min_length=1)],
    run_id: Annotated[str, Query(min_length=1)],
    task_id: str = "",
    map_index: str = "",  # Airflow sends "{MAP_INDEX}" for a task that is not mapped
    skip: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    visit.require("verdicts", dag_id, EMBEDDED)
    messages = visit.rights.has("messages", dag_id, EMBEDDED)
    listed = visit.ask(
        lambda _name, _amr, db: (jobs.of_run(db, dag_id, run_id), jobs.with_findings(db, dag_id, run_id))
    )
    with_findings = {job_id for _, ids in listed.values() for job_id in ids}
    found = sorted(
        ((name, row) for name, (rows, _) in listed.items() for row in rows), key=lambda each: each[1].submitted
    )
    own = [(name, row) for name, row in found if _belongs(row, task_id, map_index)]
    latest = {(row.task_id, row.map_index): (name, row) for name, row in own}
    stalled = task_states.stalled([row for _, row in latest.values()])
    stopped = stalled | {row.id for _, row in latest.values() if row.state in ("blocked", "failed")}
    current = sorted(
        latest.values(),
        key=lambda each: (each[1].id not in stopped, each[1].id not in with_findings, each[1].finished is not None),
    )
    shown = current[skip : skip + JOBS_ON_A_PAGE]

    def details(name: str, _: Slice, db: Connection) -> dict[str, tuple[Briefing, Surroundings]]:
        rows = [row for its_slice, row in shown if its_slice == name]
        return {
            row.id: (brief(db, name, row, messages=messages, stalled=row.id in stalled), surroundings(db, row))
            for row in rows
        }

    detailed = visit.ask(details, list(dict(shown)))
    cards = [detailed[name][row.id] for name, row in shown if name in detailed]
    return visit.show(
        "run",
        dag_id=dag_id,
        run_id=run_id,
        task_id=task_id,
        count=len(current),
        stopped=len(stopped),
        published=sum(row.state == "published" for _, row in current),
        held_back=task_states.held_back(dag_id, run_id) if stopped else [],
        jobs=[briefing for briefing, _ in cards],
        lineage=lineage(
            [(briefing.slice, around) for briefing, around in cards],
            lambda dag_id, name: visit.rights.has("verdicts", dag_id, name),
        ),
        earlier=[
            {"slice": name, "job": row} for name, row in own[::-1] if latest[row.task_id, row.map_index][1] is not row
        ][:JOBS_ON_A_PAGE],
        may_read_records=visit.rights.has("records", dag_id, EMBEDDED),
        previous=max(skip - JOBS_ON_A_PAGE, 0) if skip else None,
        next=skip + JOBS_ON_A_PAGE if skip + JOBS_ON_A_PAGE < len(current) else None,
    )


def _belongs(job: JobRow, task_id: str, map_index: str) -> bool:
    if task_id == f"{job.audit_task_id}_shard":
        return True  # a shard's map index is its own number
    of_task = not task_id or task_id in (job.task_id, job.audit_task_id)
    return of_task and (not map_index.isdecimal() or job.map_index < 0 or str(job.map_index) == map_index)
