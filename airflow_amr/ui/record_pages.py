"""The pages that list and search a job's records, and trace a line. No job code is ever run here."""

import shlex
import time
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from sqlalchemy import Connection

from airflow_amr.history import job_queries
from airflow_amr.history.job_queries import JobRow
from airflow_amr.ledger import datasets
from airflow_amr.model.value import Value
from airflow_amr.provenance.answer import File, FileId, Note, Record, Side, lines_of, search
from airflow_amr.provenance.ranges import Ranges
from airflow_amr.storage.filesystems import storage_outages
from airflow_amr.storage.formats.codecs import codec_of
from airflow_amr.tracing import Tracer
from airflow_amr.ui.access import OpenJob, Viewer, ViewerDep
from airflow_amr.ui.rendering import text_of

router = APIRouter()

LINES_ON_A_PAGE = 100
SEARCH_SECONDS, SEARCH_STEP_BYTES = 0.12, 4 << 20
_LISTED_BYTES, _WHOLE_RECORD_BYTES = 1000, 1 << 17

Index = Annotated[int, Query(ge=0, lt=2**53)]
LineNumber = Annotated[int, Query(ge=1, lt=2**53)]


@router.get("/jobs/{job_id}/records")
def records(
    viewer: ViewerDep,
    job_id: str,
    slice: str = "",
    side: Side = "output",
    file: Index = 0,
    line: LineNumber = 1,
    q: Annotated[str, Query(max_length=500)] = "",
) -> Response:
    job = viewer.job(slice, job_id, "records")
    with storage_outages():
        files = _tracer(viewer, job).files(job_id, side)
        onward = [each for each in files if each.number >= file]
        if files and not onward:
            raise HTTPException(404, "The job has no such file, or you may not see the job that wrote it.")
        found, notes, resume = (_search(onward, line, q) if q else _page(onward, line)) if onward else ([], [], None)
    with job.amr.ledger.reading() as db:
        listed = _listings(db, files, found)
    return viewer.show(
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
    lines = lines_of(file, Ranges.between(line - 1, min(stop, file.lines)))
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
        matches = search(files[at], text, regex=False, ignore_case=True, from_line=line, limit=limit, max_bytes=step)
        found += matches.lines
        notes |= dict.fromkeys(matches.lines.notes)
        at, line = (at, matches.resume_at) if matches.resume_at else (at + 1, 1)
        if at == len(files):
            return found, list(notes), None
        if len(found) == LINES_ON_A_PAGE or time.monotonic() > deadline:
            return found, list(notes), (files[at].number, line)


@router.get("/jobs/{job_id}/trace")
def trace(
    viewer: ViewerDep,
    job_id: str,
    line: LineNumber,
    slice: str = "",
    side: Side = "output",
    file: Index = 0,
    way: Literal["back", "first", "forward", "all"] = "back",
    skip: Index = 0,
) -> Response:
    job = viewer.job(slice, job_id, "records")
    forward, one_step = way in ("forward", "all"), way in ("back", "forward")
    with storage_outages():
        tracer, start = _tracer(viewer, job), FileId(job_id, side, file)
        answer = tracer.trace(start, line, forward=forward, one_step=one_step)
        whole_file = tracer.lines(start)
        origin, found = list(whole_file.records(line - 1, 1)), list(answer.records(skip, LINES_ON_A_PAGE))
        headers = [each.record for each in answer.context if each.record]
    files = [each.file for each in (*whole_file.by_file, *answer.by_file, *answer.headers)]
    with job.amr.ledger.reading() as db:
        (traced,) = _listings(db, files, origin, _WHOLE_RECORD_BYTES)
        listed, header_listings = _listings(db, files, found), _listings(db, files, headers[:LINES_ON_A_PAGE])
    inexact = not all(each.candidates.exact for each in answer.by_file)
    command = ["amr", "trace", f"{traced.url}:{line}", "--job", job_id]
    command += ["--forward"] * forward + ["--one-step"] * one_step
    return viewer.show(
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
        superset=inexact,
        refine=shlex.join(command) if inexact or answer.unconfirmed else None,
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


def _tracer(viewer: Viewer, job: OpenJob) -> Tracer:
    """Every job that a trace comes to is checked against its own DAG."""
    return Tracer(
        job.amr, refine_seconds=0, allow=lambda each: viewer.rights.has("records", each.owner.dag_id, job.slice_name)
    )


class Line(Value):
    line: int
    offset: int | None
    text: str | None
    """None if the file no longer holds what the job read or wrote."""
    bytes_cut: int
    exact: bool


class Listing(Value):
    """Records under the file that holds them, with the job that wrote it."""

    job_id: str
    side: Side
    file: int
    url: str
    first_input: bool
    maker: JobRow | None
    lines: list[Line]


def _listings(
    db: Connection, files: Iterable[File], records: Iterable[Record], longest: int = _LISTED_BYTES
) -> list[Listing]:
    """The tracer gives out a file only if the user may also see the job that wrote it."""
    by_id, found = {file.id: file for file in files}, []
    for file_id, same_file in groupby(records, lambda record: record.id):
        file = by_id[file_id]
        digest = file.job.inputs[file.number].file.dataset if file.side == "input" else file.job.dataset.digest
        dataset = datasets.get(db, digest)
        maker = job_queries.by_id(db, [dataset.job_id])[dataset.job_id] if dataset else None
        lines = [_line(each, longest) for each in same_file]
        found.append(Listing(file.job.id, file.side, file.number, file.url, not digest, maker, lines))
    return found


def _line(record: Record, longest: int) -> Line:
    data = record.data
    text = None if data is None else text_of(data[:longest])
    return Line(record.line, record.offset, text, max(len(data or b"") - longest, 0), record.exact)
