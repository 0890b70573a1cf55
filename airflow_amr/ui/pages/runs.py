"""The tab on a DAG run and on a task instance."""

from typing import Annotated

import sqlalchemy as sa
from airflow.models import TaskInstance
from airflow.utils.session import create_session
from fastapi import APIRouter, Query, Response

from airflow_amr.slice.queries import jobs
from airflow_amr.slice.queries.jobs import JobRow
from airflow_amr.slice.slice import Slice
from airflow_amr.ui.briefing import Briefing, brief
from airflow_amr.ui.lineage import Surroundings, lineage, surroundings
from airflow_amr.ui.slices import EMBEDDED
from airflow_amr.ui.visit import VisitDep

router = APIRouter()

JOBS_ON_A_PAGE = 12
_URGENCY = {"blocked": 0, "failed": 0, "running": 2, "staged": 2, "published": 3, "superseded": 4}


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
    current = sorted(
        latest.values(), key=lambda each: min(_URGENCY[each[1].state], 1 if each[1].id in with_findings else 9)
    )
    shown = current[skip : skip + JOBS_ON_A_PAGE]

    def details(name: str, _: Slice, db: sa.Connection) -> dict[str, tuple[Briefing, Surroundings]]:
        rows = [row for its_slice, row in shown if its_slice == name]
        return {row.id: (brief(db, name, row, messages=messages), surroundings(db, row)) for row in rows}

    detailed = visit.ask(details, list(dict(shown)))
    cards = [detailed[name][row.id] for name, row in shown if name in detailed]
    stopped = sum(row.state in ("blocked", "failed") for _, row in current)
    return visit.show(
        "run",
        dag_id=dag_id,
        run_id=run_id,
        task_id=task_id,
        count=len(current),
        stopped=stopped,
        published=sum(row.state == "published" for _, row in current),
        held_back=_held_back(dag_id, run_id) if stopped else [],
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


def _held_back(dag_id: str, run_id: str) -> list[str]:
    query = sa.select(TaskInstance.task_id).filter_by(dag_id=dag_id, run_id=run_id, state="upstream_failed")
    with create_session(scoped=False) as session:
        return sorted(session.scalars(query.distinct()))
