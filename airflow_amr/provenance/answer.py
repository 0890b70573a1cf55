"""What a trace returns, and how to search and export it. Records are counted at once, and read only on demand."""

import base64
import os
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_amr.model.errors import DamagedError, InputChangedError, UsageError
from airflow_amr.model.manifest import Owner
from airflow_amr.provenance.files import PagedFile, PageRecords
from airflow_amr.provenance.published import PublishedJob
from airflow_amr.provenance.ranges import Candidates, Ranges
from airflow_amr.runtime.inputs import check_unchanged
from airflow_amr.storage.filesystems import LOCAL, split_origin
from airflow_amr.storage.formats import input_format
from airflow_amr.storage.formats.codecs import codec_of
from airflow_amr.storage.formats.text import TextInput
from airflow_amr.support.byte_strings import bytes_of, join, scalar, to_arrow, to_numpy

Side = Literal["input", "output"]
_TESTED_NEARBY = (
    "The trace passed through a large job, where it tested only how each record or group affects those near it. If a "
    "program carries a value further than that, the answer misses the lines that it affects. To test whole tasks, add "
    "`--complete`."
)
_AS_RECORDED = (
    "The answer is as recorded: it is what the job noted while it ran, and has not been confirmed by running the "
    "programs again. It may miss records if a program carries values from one record or group to another."
)


class FileId(NamedTuple):
    """A file, named without a path."""

    job: str
    """A job's id, or the digest of the dataset that it published."""
    side: Side
    number: int
    """Among the job's input files or its parts, from 0."""


class JobInfo(NamedTuple):
    id: str
    name: str
    owner: Owner
    dataset: str
    output: str
    replaced: bool

    @classmethod
    def of(cls, job: PublishedJob) -> "JobInfo":
        return cls(job.id, job.manifest.name, job.manifest.owner, job.dataset.digest, job.output, job.replaced)


class Record(NamedTuple):
    file: str
    line: int
    """From 1."""
    offset: int | None
    """The record's id in its format: for text, its first byte. None where `data` is."""
    data: bytes | None
    """Without its line end. None if the file no longer holds what the job read or wrote."""
    exact: bool
    id: FileId

    @property
    def text(self) -> str | None:
        """Bytes that are not UTF-8 show as U+FFFD."""
        return None if self.data is None else self.data.decode(errors="replace")

    def as_json(self) -> dict[str, Any]:
        text = self.text
        shown = {"file": self.file, "line": self.line, "offset": self.offset, "text": text, "exact": self.exact}
        if text is not None and self.data and text.encode() != self.data:
            shown["base64"] = base64.b64encode(self.data).decode()
        return shown


class Note(NamedTuple):
    kind: Literal["inexact", "changed", "replaced", "gone", "unaudited", "withheld"]
    message: str


class Context(NamedTuple):
    """A header line or a side file. Any of a job's output may depend on it, so it is listed and not traced."""

    kind: Literal["header", "side file"]
    job: str
    name: str
    """A header's file, or a side file's name in the working directory."""
    record: Record | None = None
    url: str = ""
    """Where a side file came from."""
    dataset: str = ""
    """The digest of the published output that a side file belongs to, if it does."""


@dataclass(frozen=True)
class File:
    job: PublishedJob
    side: Side
    number: int

    @property
    def id(self) -> FileId:
        return FileId(self.job.id, self.side, self.number)

    @property
    def paged(self) -> PagedFile:
        return self.job.inputs[self.number].paged if self.side == "input" else self.job.parts[self.number]

    @property
    def url(self) -> str:
        return self.paged.url

    @property
    def lines(self) -> int:
        return len(self.paged)

    def records(self, page: PageRecords, candidates: Candidates) -> Iterator[Record]:
        url, file_id, nothing = self.url, self.id, [None] * len(page.numbers)
        ids = nothing if page.ids is None else page.ids.tolist()
        texts = nothing if page.texts is None else page.texts.to_pylist()
        columns = zip(
            (page.numbers + 1).tolist(), ids, texts, candidates.sure.holds(page.numbers).tolist(), strict=True
        )
        return (Record(url, line, offset, data, exact, file_id) for line, offset, data, exact in columns)


class FileRecords(NamedTuple):
    """The part of an answer that lies in one file."""

    file: File
    candidates: Candidates


@dataclass
class Trace:
    """Records in order of file and line."""

    by_file: list[FileRecords] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    """What the reader must be told. Reading records adds a note for each file that turns out to have changed."""
    jobs: list[JobInfo] = field(default_factory=list)
    """Those that the trace crossed."""
    headers: list[FileRecords] = field(default_factory=list)
    side_files: list[Context] = field(default_factory=list)
    unconfirmed: dict[str, list[str]] = field(default_factory=dict)
    """For each reason why recorded spans could not be confirmed, the names of the jobs that it applies to."""
    tested_nearby: bool = False
    """A forward trace crossed a large job, where replays tested only the neighbours of what it used."""
    complete: bool = True
    """False if records may be missing, because a job or file on the way was changed, gone, unaudited or withheld."""

    @property
    def count(self) -> int:
        return sum(len(each.candidates) for each in self.by_file)

    @property
    def exact(self) -> bool:
        """Whether the records are all of the answer and no more."""
        return self.complete and not self.unconfirmed and all(each.candidates.exact for each in self.by_file)

    @property
    def assumptions(self) -> list[str]:
        """What an answer that is only as recorded takes on trust, and why; or what replays left untested."""
        if not self.unconfirmed:
            return [_TESTED_NEARBY] * self.tested_nearby
        reasons = ((", ".join(dict.fromkeys(names)), why) for why, names in self.unconfirmed.items())
        return [_AS_RECORDED, *(f"It was not confirmed for {names}, because {why}." for names, why in reasons)]

    @property
    def withheld(self) -> bool:
        return any(note.kind == "withheld" for note in self.notes)

    @cached_property
    def context(self) -> list[Context]:
        headers = Trace(self.headers, self.notes).records()
        return [Context("header", record.id.job, record.file, record) for record in headers] + self.side_files

    def note(self, note: Note) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def __iter__(self) -> Iterator[Record]:
        return self.records()

    def records(self, start: int = 0, limit: int | None = None) -> Iterator[Record]:
        """A page of the answer: `limit` records, after skipping `start`."""
        for (file, candidates), page in self.pages(start, limit):
            yield from file.records(page, candidates)

    def table(self, start: int = 0, limit: int | None = None) -> pa.Table:
        """The columns file, line, offset, text (binary) and exact."""
        types = [pa.large_string(), pa.int64(), pa.int64(), pa.large_binary(), pa.bool_()]
        schema, batches = pa.schema(zip(("file", "line", "offset", "text", "exact"), types, strict=True)), []
        for (file, candidates), (numbers, ids, texts) in self.pages(start, limit):
            columns = [
                pa.repeat(pa.scalar(file.url, pa.large_string()), len(numbers)),
                to_arrow(numbers + 1),
                pa.nulls(len(numbers), pa.int64()) if ids is None else to_arrow(ids),
                pa.nulls(len(numbers), pa.large_binary()) if texts is None else texts,
                to_arrow(candidates.sure.holds(numbers).view(np.uint8)).cast(pa.bool_()),
            ]
            batches.append(pa.RecordBatch.from_arrays(columns, schema=schema))
        return pa.Table.from_batches(batches, schema)

    def pages(self, start: int = 0, limit: int | None = None) -> Iterator[tuple[FileRecords, PageRecords]]:
        if start < 0 or (limit or 0) < 0:
            raise UsageError("A page's start and limit cannot be negative.")
        stop = self.count if limit is None else start + limit
        for each in self.by_file:
            each = FileRecords(each.file, Candidates(each.candidates.possible)) if self.unconfirmed else each
            if wanted := each.candidates.possible.ranked(start, stop):
                yield from ((each, page) for page in self._noting_changes(each.file, each.file.paged.read(wanted)))
            start, stop = start - len(each.candidates), stop - len(each.candidates)

    def _noting_changes(self, file: File, pages: Iterator[PageRecords]) -> Iterator[PageRecords]:
        verb = "read" if file.side == "input" else "wrote"
        message = (
            f"{file.url} has changed or gone since job {file.job.id} {verb} it. Its line numbers are the ones that the "
            "job saw, and text is shown only where the file is known to be unchanged."
        )
        try:
            if file.side == "input":
                check_unchanged(file.job.storage, file.job.inputs[file.number].file)
        except InputChangedError:
            self.note(Note("changed", message))
        try:
            for page in pages:
                if page.texts is None:
                    self.note(Note("changed", message))
                yield page
        except DamagedError as error:
            raise UsageError(
                f"The lines of {file.url} cannot be shown, because the files that job {file.job.id} stored for tracing "
                f"are damaged or gone: {error}. Run the job again."
            ) from error


class Matches(NamedTuple):
    lines: Trace
    resume_at: int | None
    """The line to search from next, or None if the search came to the end of the file."""


def lines_of(file: File, numbers: Ranges) -> Trace:
    return Trace([FileRecords(file, Candidates.exactly(numbers))])


def search(
    file: File, pattern: str, *, regex: bool, ignore_case: bool, from_line: int, limit: float, max_bytes: float
) -> Matches:
    """Stops after `limit` matches, or once `max_bytes` have been looked at. Pages that have changed match nothing."""
    match = pc.match_substring_regex if regex else pc.match_substring
    rest = lines_of(file, Ranges.between(max(from_line, 1) - 1, file.lines))
    matched, count, searched, after = [np.empty(0, np.int64)], 0, 0, file.lines
    for _, (numbers, _, texts) in rest.pages():
        if texts is not None:
            try:
                here = numbers[to_numpy(match(texts, os.fsencode(pattern), ignore_case=ignore_case))]
            except pa.ArrowInvalid as error:
                raise UsageError(f"The pattern is not a regular expression in RE2's syntax. {error}") from None
            matched.append(here[: int(min(limit - count, len(here)))])
            count += len(matched[-1])
            searched += len(bytes_of(texts))
        searched += len(numbers)
        if count >= limit or searched >= max_bytes:
            after = int((matched[-1] if count >= limit else numbers)[-1]) + 1
            break
    found = lines_of(file, Ranges.of(np.concatenate(matched)))
    found.notes = rest.notes
    return Matches(found, after + 1 if after < file.lines else None)


def export(answer: Trace, folder: str | os.PathLike[str]) -> list[Path]:
    """Each file's records and headers, uncompressed, under its own name and as much of its path as tells it apart."""
    folder = Path(folder)
    if (was_there := folder.exists()) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists and is not an empty folder. Export to a new or empty folder.")
    paths = [split_origin(each.file.url)[1] for each in answer.by_file]
    common = posixpath.commonpath([posixpath.dirname(path) for path in paths] or ["/"])
    folder.mkdir(parents=True, exist_ok=True)
    written: list[Path] = []
    try:
        for (file, candidates), path in zip(answer.by_file, paths, strict=True):
            target = folder / _text_file_name(file, posixpath.relpath(path, common))
            target.parent.mkdir(parents=True, exist_ok=True)
            written.append(target.with_name(f"{len(written)}-{target.name}") if target.exists() else target)
            headers = [header.candidates for header in answer.headers if header.file.url == file.url]
            _write_records(FileRecords(file, Candidates.union([candidates, *headers])), written[-1])
    except BaseException:
        for made in folder.iterdir():  # the folder itself may be the user's, or their working directory
            (shutil.rmtree if made.is_dir() else os.unlink)(made)
        if not was_there:
            folder.rmdir()
        raise
    return written


def _text_file_name(file: File, name: str) -> str:
    if not isinstance(input_format(LOCAL, file.paged.format), TextInput):
        return f"{name}.txt"
    codec = codec_of(name)
    return name.removesuffix(codec.suffix) if codec else name


def _write_records(records: FileRecords, target: Path) -> None:
    delimiter = os.fsencode(records.file.paged.format.options.get("delimiter") or "\n")
    with target.open("wb") as stream:
        for _, page in Trace([records]).pages():
            if page.texts is None:
                raise UsageError(
                    f"{records.file.url} has changed since its job ran, so nothing was exported. Restore the file."
                )
            stream.write(bytes_of(join(page.texts, delimiter, scalar(b""))))
