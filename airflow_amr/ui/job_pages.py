"""The pages about jobs: the overview, the tab on a DAG run or a task, one job, and one attempt with its evidence."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import IO, Annotated, NamedTuple

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import replace
from sqlalchemy import Connection

from airflow_amr.history import attempt_queries, job_queries
from airflow_amr.history.job_queries import DAY, Activity, JobRow, Kind, Selection
from airflow_amr.ledger import attempts, workers
from airflow_amr.model.conviction import trial_words
from airflow_amr.model.plan import Attempt
from airflow_amr.model.verdict import TRUST_WORDS, Differences
from airflow_amr.slice import Slice
from airflow_amr.storage.filesystems import storage_outages
from airflow_amr.ui.access import ViewerDep
from airflow_amr.ui.job_status import JobStatus, Neighbours, held_back, job_status, lineage, neighbours, stalled_jobs
from airflow_amr.ui.rendering import text_of
from airflow_amr.ui.slices import EMBEDDED

router = APIRouter()

_OVERVIEW_ROWS = 30
_RUN_CARDS = 12
_ATTEMPTS_ON_A_PAGE = 50
_WITHHELD = "the task's log says why."
_LISTED_BLOCKED_JOBS = 5


class _SliceOverview(NamedTuple):
    newest: list[JobRow]
    by_job: dict[str, Activity]
    by_day: dict[int, Activity]
    blocked: list[JobRow]
    quarantined: frozenset[str]


@router.get("/")
def overview_page(
    viewer: ViewerDep,
    dag: str = "",
    kind: Kind = "",
    worker: str = "",
    q: str = "",
    days: Annotated[int, Query(ge=1, le=366)] = 30,
    before: float | None = None,
) -> Response:
    visible, first_day = viewer.visible_dags(), int(time.time() // DAY) - days + 1

    def find(name: str, _: Slice, db: Connection) -> _SliceOverview:
        dag_ids = [each for each in visible[name] if not dag or each == dag]
        selection = Selection(dag_ids, first_day * DAY, kind, worker=worker, text=q)
        newest = job_queries.newest(db, selection, _OVERVIEW_ROWS + 1, before)
        return _SliceOverview(
            newest,
            job_queries.by_job(db, [row.id for row in newest]),
            job_queries.by_day(db, selection),
            job_queries.still_blocked(db, Selection(visible[name], first_day * DAY), _LISTED_BLOCKED_JOBS),
            workers.quarantined(db),
        )

    found = viewer.ask(find, list(visible))
    by_day = dict.fromkeys(range(first_day, first_day + days), Activity())
    for day, its_activity in (item for each in found.values() for item in each.by_day.items()):
        by_day[min(day, first_day + days - 1)] += its_activity  # another host's clock may be ahead
    newest = sorted(((name, row) for name in found for row in found[name].newest), key=lambda each: -each[1].submitted)
    return viewer.show(
        "overview",
        filters={"dag": dag, "kind": kind, "worker": worker, "q": q, "days": days},
        dags=sorted({dag_id for dag_ids in visible.values() for dag_id in dag_ids if dag_id}),
        blocked=[{"slice": name, "job": row} for name in found for row in found[name].blocked],
        quarantined=[{"slice": name, "worker": each} for name in found for each in sorted(found[name].quarantined)],
        total=sum(by_day.values(), Activity()),
        days=[{"day": day * DAY, "activity": each} for day, each in by_day.items()],
        jobs=[
            {"slice": name, "job": row, "activity": found[name].by_job[row.id]} for name, row in newest[:_OVERVIEW_ROWS]
        ],
        paged=before is not None,
        next=newest[_OVERVIEW_ROWS - 1][1].submitted if newest[_OVERVIEW_ROWS:] else None,
    )


@router.get("/run")
def run_page(
    viewer: ViewerDep,
    dag_id: Annotated[str, Query(min_length=1)],
    run_id: Annotated[str, Query(min_length=1)],
    task_id: str = "",
    map_index: str = "",  # Airflow sends "{MAP_INDEX}" for a task that is not mapped
    skip: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    viewer.require("verdicts", dag_id, EMBEDDED)
    messages = viewer.rights.has("messages", dag_id, EMBEDDED)
    listed = viewer.ask(
        lambda _name, _amr, db: (job_queries.of_run(db, dag_id, run_id), job_queries.with_findings(db, dag_id, run_id))
    )
    with_findings = {job_id for _, ids in listed.values() for job_id in ids}
    found = sorted(
        ((name, row) for name, (rows, _) in listed.items() for row in rows), key=lambda each: each[1].submitted
    )
    own = [(name, row) for name, row in found if _belongs(row, task_id, map_index)]
    latest = {(row.task_id, row.map_index): (name, row) for name, row in own}
    stalled = stalled_jobs([row for _, row in latest.values()])
    stopped = stalled | {row.id for _, row in latest.values() if row.state in ("blocked", "failed")}
    current = sorted(
        latest.values(),
        key=lambda each: (each[1].id not in stopped, each[1].id not in with_findings, each[1].finished is not None),
    )
    shown = current[skip : skip + _RUN_CARDS]

    def details(name: str, _: Slice, db: Connection) -> dict[str, tuple[JobStatus, Neighbours]]:
        rows = [row for its_slice, row in shown if its_slice == name]
        return {
            row.id: (job_status(db, name, row, messages=messages, stalled=row.id in stalled), neighbours(db, row))
            for row in rows
        }

    detailed = viewer.ask(details, list(dict(shown)))
    cards = [detailed[name][row.id] for name, row in shown if name in detailed]
    return viewer.show(
        "run",
        dag_id=dag_id,
        run_id=run_id,
        task_id=task_id,
        count=len(current),
        stopped=len(stopped),
        published=sum(row.state == "published" for _, row in current),
        held_back=held_back(dag_id, run_id) if stopped else [],
        jobs=[status for status, _ in cards],
        lineage=lineage(
            [(status.slice, its_neighbours) for status, its_neighbours in cards],
            lambda dag_id, name: viewer.rights.has("verdicts", dag_id, name),
        ),
        earlier=[
            {"slice": name, "job": row} for name, row in own[::-1] if latest[row.task_id, row.map_index][1] is not row
        ][:_RUN_CARDS],
        may_read_records=viewer.rights.has("records", dag_id, EMBEDDED),
        previous=max(skip - _RUN_CARDS, 0) if skip else None,
        next=skip + _RUN_CARDS if skip + _RUN_CARDS < len(current) else None,
    )


def _belongs(job: JobRow, task_id: str, map_index: str) -> bool:
    if task_id == f"{job.audit_task_id}_shard":
        return True  # a shard's map index is its own number
    of_task = not task_id or task_id in (job.task_id, job.audit_task_id)
    return of_task and (not map_index.isdecimal() or job.map_index < 0 or str(job.map_index) == map_index)


@router.get("/jobs/{job_id}")
def job_page(
    viewer: ViewerDep,
    job_id: str,
    slice: str = "",
    troubled: bool = False,
    skip: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> Response:
    job = viewer.job(slice, job_id, "verdicts")
    stalled = bool(stalled_jobs([job.row]))
    with job.amr.ledger.reading() as db:
        status = job_status(db, slice, job.row, messages=viewer.may("messages", job), stalled=stalled)
        its_neighbours = neighbours(db, job.row)
        listed = (attempt_queries.unsuccessful if troubled else attempt_queries.page)(
            db, job_id, _ATTEMPTS_ON_A_PAGE + 1, skip
        )
    return viewer.show(
        "job",
        briefing=status,
        lineage=lineage([(slice, its_neighbours)], lambda dag_id, name: viewer.rights.has("verdicts", dag_id, name)),
        attempts=listed[:_ATTEMPTS_ON_A_PAGE],
        troubled=troubled,
        may_read_records=viewer.may("records", job),
        previous=max(skip - _ATTEMPTS_ON_A_PAGE, 0) if skip else None,
        next=skip + _ATTEMPTS_ON_A_PAGE if listed[_ATTEMPTS_ON_A_PAGE:] else None,
    )


@router.get("/jobs/{job_id}/attempts/{name}")
def attempt_page(viewer: ViewerDep, job_id: str, name: str, slice: str = "") -> Response:
    job = viewer.job(slice, job_id, "verdicts")
    messages, records = viewer.may("messages", job), viewer.may("records", job)
    with job.amr.ledger.reading() as db:
        found = _find(db, job_id, name)
        at_task = attempt_queries.of_tasks(db, job_id, [found.task])
        differences = attempts.differences(db, job_id, found) if records else None
        runs = attempts.trials_of_job(db, job_id).get(name, [])
    verdict = found.verdict
    return viewer.show(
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
def evidence_file(viewer: ViewerDep, job_id: str, name: str, slice: str = "") -> Response:
    job = viewer.job(slice, job_id, "records")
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
    if found := next((each for each in attempts.of_task(db, job_id, task) if each.name == name), None):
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
