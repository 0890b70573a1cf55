"""The top-level page: recent audits in all slices, and their cost and findings by day."""

import time
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection

from airflow_amr.ledger import workers
from airflow_amr.slice.queries import activity, jobs
from airflow_amr.slice.queries.activity import DAY, Activity
from airflow_amr.slice.queries.jobs import JobRow, Kind, Selection
from airflow_amr.slice.slice import Slice
from airflow_amr.ui.visit import VisitDep

router = APIRouter()

JOBS_ON_A_PAGE = 30
_LISTED_ALARMS = 5


class _Found(NamedTuple):
    newest: list[JobRow]
    by_job: dict[str, Activity]
    by_day: dict[int, Activity]
    blocked: list[JobRow]
    quarantined: frozenset[str]


@router.get("/")
def overview(
    visit: VisitDep,
    dag: str = "",
    kind: Kind = "",
    worker: str = "",
    q: str = "",
    days: Annotated[int, Query(ge=1, le=366)] = 30,
    before: float | None = None,
) -> Response:
    visible, first_day = visit.visible_dags(), int(time.time() // DAY) - days + 1

    def find(name: str, _: Slice, db: Connection) -> _Found:
        dag_ids = [each for each in visible[name] if not dag or each == dag]
        selection = Selection(dag_ids, first_day * DAY, kind, worker=worker, text=q)
        newest = jobs.newest(db, selection, JOBS_ON_A_PAGE + 1, before)
        return _Found(
            newest,
            activity.by_job(db, [row.id for row in newest]),
            activity.by_day(db, selection),
            jobs.still_blocked(db, Selection(visible[name], first_day * DAY), _LISTED_ALARMS),
            workers.quarantined(db),
        )

    found = visit.ask(find, list(visible))
    by_day = dict.fromkeys(range(first_day, first_day + days), Activity())
    for day, its_activity in (item for each in found.values() for item in each.by_day.items()):
        by_day[min(day, first_day + days - 1)] += its_activity  # another host's clock may be ahead
    newest = sorted(((name, row) for name in found for row in found[name].newest), key=lambda each: -each[1].submitted)
    return visit.show(
        "overview",
        filters={"dag": dag, "kind": kind, "worker": worker, "q": q, "days": days},
        dags=sorted({dag_id for dag_ids in visible.values() for dag_id in dag_ids if dag_id}),
        blocked=[{"slice": name, "job": row} for name in found for row in found[name].blocked],
        quarantined=[{"slice": name, "worker": each} for name in found for each in sorted(found[name].quarantined)],
        total=sum(by_day.values(), Activity()),
        days=[{"day": day * DAY, "activity": each} for day, each in by_day.items()],
        jobs=[
            {"slice": name, "job": row, "activity": found[name].by_job[row.id]} for name, row in newest[:JOBS_ON_A_PAGE]
        ],
        paged=before is not None,
        next=newest[JOBS_ON_A_PAGE - 1][1].submitted if newest[JOBS_ON_A_PAGE:] else None,
    )
