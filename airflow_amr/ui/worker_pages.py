"""Workers' standing, history and affected datasets, and their release."""

from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Response
from fastapi.responses import RedirectResponse

from airflow_amr.history import attempt_queries, job_queries, standing
from airflow_amr.history.job_queries import WorkerActivity
from airflow_amr.ledger import datasets, workers
from airflow_amr.slice import Slice
from airflow_amr.ui import rendering
from airflow_amr.ui.access import Viewer, ViewerDep, check_form, form_token
from airflow_amr.ui.rendering import NOT_AN_ADMINISTRATOR

router = APIRouter()

_LISTED = 50
_WORST_FIRST = ("quarantined", "suspect", "trusted")
_WITHHELD = {"actor": None, "reason": None}
_UNKNOWN = "There is no such worker, or you may not see any DAG that uses its connection."


@router.get("/workers")
def all_workers(viewer: ViewerDep) -> Response:
    visible = viewer.visible_dags()
    found = viewer.ask(
        lambda name, _, db: (workers.standings(db), job_queries.by_worker(db, visible[name])), list(visible)
    )
    listed = sorted(
        (_WORST_FIRST.index(standings.get(worker, "trusted")), name, worker, active.get(worker, WorkerActivity()))
        for name, (standings, active) in found.items()
        for worker in {*standings, *active}
    )
    return viewer.show(
        "workers",
        workers=[
            {"slice": name, "name": worker, "standing": _WORST_FIRST[rank], "activity": active}
            for rank, name, worker, active in listed
        ],
    )


@router.get("/worker")
def worker(viewer: ViewerDep, name: str, slice: str = "") -> Response:
    amr, dag_ids = _open(viewer, slice), viewer.visible_dags([slice]).get(slice)
    if dag_ids is None:
        raise HTTPException(404, _UNKNOWN)
    administrator = viewer.rights.administers(slice)
    with amr.ledger.reading() as db:
        events = workers.events(db, name)[::-1][:_LISTED]
        affected = datasets.affected_by(db, name) if any(each.standing == "quarantined" for each in events) else []
        active = job_queries.by_worker(db, dag_ids, name)
        findings = attempt_queries.findings_on(db, name, dag_ids, _LISTED)
        may_see = job_queries.ids_in(db, dag_ids) if affected else set()
        own = [each for each in affected if each.dataset.job_id in may_see]
        shown = sorted(own, key=lambda each: (each.dataset.replaced is not None, -each.dataset.published))[:_LISTED]
        named = {*(each.job_id for each in events), *dict(findings), *(each.dataset.job_id for each in shown)}
        rows = {job_id: row for job_id, row in job_queries.by_id(db, named).items() if row.dag_id in dag_ids}
    if not (events or name in active):
        raise HTTPException(404, _UNKNOWN)
    return viewer.show(
        "worker",
        slice=slice,
        name=name,
        standing=events[0].standing if events else "trusted",
        activity=active.get(name, WorkerActivity()),
        findings=[{"job": rows[job_id], "attempt": attempt} for job_id, attempt in findings],
        history=[
            {"time": each.time, "standing": each.standing, "job": rows.get(each.job_id)}
            # A reason is free text, which may name anyone's DAG or path.
            | ({"actor": each.actor, "reason": each.reason} if administrator or each.job_id in rows else _WITHHELD)
            for each in events
        ],
        affected=[
            {
                "job": rows[each.dataset.job_id],
                "direct": each.direct,
                "published": each.dataset.published,
                "replaced": each.dataset.replaced,
            }
            for each in shown
        ],
        affected_count=len(own),
        affected_elsewhere=len(affected) - len(own),
        token=form_token(viewer.rights.user) if administrator and not rendering.wants_json(viewer.request) else None,
    )


@router.post("/worker/release")
def release(
    viewer: ViewerDep,
    name: str,
    slice: str = "",
    reason: Annotated[str, Form(max_length=2000)] = "",
    token: Annotated[str, Form()] = "",
) -> Response:
    if not viewer.rights.administers(slice):
        raise HTTPException(403, NOT_AN_ADMINISTRATOR)
    check_form(viewer.request, viewer.rights.user, token)
    standing.release(_open(viewer, slice), name, viewer.rights.user.get_name(), reason)
    if rendering.wants_json(viewer.request):
        return viewer.show("worker", slice=slice, name=name, standing="trusted")
    return RedirectResponse(rendering.links_of(viewer.request).worker(slice, name), 303)


def _open(viewer: Viewer, slice_name: str) -> Slice:
    if amr := viewer.ask_one(slice_name, lambda amr, _: amr):
        return amr
    raise HTTPException(404, _UNKNOWN)
