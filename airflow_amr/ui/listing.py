"""Records as the browser lists them: under the file that holds them, with the job that wrote it."""

from collections.abc import Iterable
from itertools import groupby

from sqlalchemy import Connection

from airflow_amr.ledger import datasets
from airflow_amr.model.value import Value
from airflow_amr.provenance.answer import Side
from airflow_amr.slice.queries import jobs
from airflow_amr.slice.queries.jobs import JobRow
from airflow_amr.tracing import File, Record
from airflow_amr.ui.wording import text_of

LISTED_BYTES = 1000


class Line(Value):
    line: int
    offset: int | None
    text: str | None
    """None if the file no longer holds what the job read or wrote."""
    bytes_cut: int
    exact: bool


class Listing(Value):
    job_id: str
    side: Side
    file: int
    url: str
    first_input: bool
    maker: JobRow | None
    lines: list[Line]


def listings(
    db: Connection, files: Iterable[File], records: Iterable[Record], longest: int = LISTED_BYTES
) -> list[Listing]:
    """The tracer gives out a file only if the user may also see the job that wrote it."""
    by_id, found = {file.id: file for file in files}, []
    for file_id, same_file in groupby(records, lambda record: record.id):
        file = by_id[file_id]
        digest = file.job.inputs[file.number].file.dataset if file.side == "input" else file.job.dataset.digest
        dataset = datasets.get(db, digest)
        maker = jobs.by_id(db, [dataset.job_id])[dataset.job_id] if dataset else None
        lines = [_line(each, longest) for each in same_file]
        found.append(Listing(file.job.id, file.side, file.number, file.url, not digest, maker, lines))
    return found


def _line(record: Record, longest: int) -> Line:
    data = record.data
    text = None if data is None else text_of(data[:longest])
    return Line(record.line, record.offset, text, max(len(data or b"") - longest, 0), record.exact)
