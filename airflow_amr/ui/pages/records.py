"""RAMP's browser: page through and search a job's files, and trace a line. No job code is ever run here."""

import shlex
import time
from collections.abc import Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response

from airflow_amr.provenance import browse
from airflow_amr.provenance.answer import Side
from airflow_amr.provenance.runs import Runs
from airflow_amr.slice.outages import storage_outages
from airflow_amr.storage.formats.codecs import codec_of
from airflow_amr.tracing import File, FileId, Note, Record, Tracer
from airflow_amr.ui.listing import listings
from airflow_amr.ui.visit import OpenJob, Visit, VisitDep

router = APIRouter()

LINES_ON_A_PAGE = 100
SEARCH_SECONDS, SEARCH_STEP_BYTES = 0.12, 4 << 20
_WHOLE_RECORD_BYTES = 1 << 17

Index = Annotated[int, Query(ge=0, lt=2**53)]
LineNumber = Annotated[int, Query(ge=1, lt=2**53)]


@router.get("/jobs/{job_id}/records")
def records(
    visit: VisitDep,
    job_id: str,
    slice: str = "",
    side: Side = "output",
    file: Index = 0,
    line: LineNumber = 1,
    q: Annotated[str, Query(max_length=500)] = "",
) -> Response:
    job = visit.job(slice, job_id, "records")
    with storage_outages():
        files = _tracer(visit, job).files(job_id, side)
        onward = [each for each in files if each.number >= file]
        if files and not onward:
            raise HTTPException(404, "The job has no such file, or you lack the right to the job that wrote it.")
        found, notes, resume = (_search(onward, line, q) if q else _page(onward, line)) if onward else ([], [], None)
    with job.amr.ledger.reading() as db:
        listed = listings(db, files, found)
    return visit.show(
        "records",
        slice=slice,
        job=job.row,
        side=side,
        file=onward[0].number if onward else 0,
        line=line,
        q=q,
        files=[{"file": each.number, "url": each.url, "lines": each.lines} for each in files],
        listings=listed,
        notes=[note._asdict() for note in notes],
        previous=max(line - LINES_ON_A_PAGE, 1) if line > 1 and not q else None,
        next=resume and {"file": resume[0], "line": resume[1]},
    )


_Found = tuple[list[Record], list[Note], tuple[int, int] | None]
"""Records, notes, and the file and line to go on from."""


def _page(files: Sequence[File], line: int) -> _Found:
    file, stop = files[0], line - 1 + LINES_ON_A_PAGE
    lines = browse.lines_of(file, Runs.between(line - 1, min(stop, file.lines)))
    resume = (file.number, stop + 1) if stop < file.lines else (files[1].number, 1) if files[1:] else None
    return list(lines), lines.notes, resume


def _search(files: Sequence[File], line: int, text: str) -> _Found:
    """Stops at a page of matches or at a deadline, so that a large output cannot tie up the API server."""
    deadline, found, notes = time.monotonic() + SEARCH_SECONDS, list[Record](), dict[Note, None]()
    at = 0
    while True:
        limit = LINES_ON_A_PAGE - len(found)
        # A compressed file is entered from its start each time, so its steps must grow.
        step = SEARCH_STEP_BYTES + (64 * line if codec_of(files[at].url) else 0)
        matches = browse.search(
            files[at], text, regex=False, ignore_case=True, from_line=line, limit=limit, max_bytes=step
        )
        found += matches.lines
        notes |= dict.fromkeys(matches.lines.notes)
        at, line = (at, matches.resume_at) if matches.resume_at else (at + 1, 1)
        if at == len(files):
            return found, list(notes), None
        if len(found) == LINES_ON_A_PAGE or time.monotonic() > deadline:
            return found, list(notes), (files[at].number, line)


@router.get("/jobs/{job_id}/trace")
def trace(
    visit: VisitDep,
    job_id: str,
    line: LineNumber,
    slice: str = "",
    side: Side = "output",
    file: Index = 0,
    way: Literal["back", "first", "forward", "all"] = "back",
    skip: Index = 0,
) -> Response:
    job = visit.job(slice, job_id, "records")
    forward, one_step = way in ("forward", "all"), way in ("back", "forward")
    with storage_outages():
        tracer, start = _tracer(visit, job), FileId(job_id, side, file)
        answer = tracer.trace(start, line, forward=forward, one_step=one_step)
        whole_file = tracer.lines(start)
        origin, found = list(whole_file.records(line - 1, 1)), list(answer.records(skip, LINES_ON_A_PAGE))
        headers = [each.record for each in answer.context if each.record]
    files = [hit.file for hit in (*whole_file.hits, *answer.hits, *answer.headers)]
    with job.amr.ledger.reading() as db:
        (traced,) = listings(db, files, origin, _WHOLE_RECORD_BYTES)
        listed, header_listings = listings(db, files, found), listings(db, files, headers[:LINES_ON_A_PAGE])
    superset = not all(hit.reach.exact for hit in answer.hits)
    command = ["amr", "trace", f"{traced.url}:{line}", "--job", job_id]
    command += ["--forward"] * forward + ["--one-step"] * one_step
    return visit.show(
        "trace",
        slice=slice,
        job=job.row,
        way=way,
        origin=traced,
        count=answer.count,
        exact=answer.exact,
        complete=answer.complete,
        as_recorded=bool(answer.unconfirmed),
        assumptions=answer.assumptions[:1],
        superset=superset,
        refine=shlex.join(command) if superset or answer.unconfirmed else None,
        notes=[note._asdict() for note in dict.fromkeys(whole_file.notes + answer.notes)],
        crossed=[{"id": each.id, "name": each.name} for each in answer.jobs],
        side_files=[
            {"job_id": each.job, "name": each.name, "published": each.url if each.dataset else ""}
            for each in answer.side_files
        ],
        headers=header_listings,
        listings=listed,
        skip=skip,
        previous=max(skip - LINES_ON_A_PAGE, 0) if skip else None,
        next=skip + LINES_ON_A_PAGE if skip + LINES_ON_A_PAGE < answer.count else None,
    )


def _tracer(visit: Visit, job: OpenJob) -> Tracer:
    """Every job that a trace comes to is checked against its own DAG."""
    return Tracer(
        job.amr, refine_seconds=0, allow=lambda each: visit.rights.has("records", each.owner.dag_id, job.slice_name)
    )
