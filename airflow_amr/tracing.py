"""Which input records made an output line, and which output lines an input record fed. It needs no Airflow.

for record in trace("counts/part-00000", 17):
    print(record.file, record.line, record.text)
"""

import math
import operator
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias, cast

from airflow_amr.model.errors import DamagedError, MalformedError, OutageError, UsageError
from airflow_amr.model.job import Job
from airflow_amr.model.manifest import Manifest
from airflow_amr.provenance.answer import (
    Context,
    File,
    FileId,
    JobInfo,
    Matches,
    Note,
    Record,
    Side,
    Trace,
    export,
    lines_of,
    search,
)
from airflow_amr.provenance.catalog import JobCatalog
from airflow_amr.provenance.published import PublishedJob
from airflow_amr.provenance.ranges import Ranges
from airflow_amr.provenance.replay_scheduler import ReplayScheduler
from airflow_amr.provenance.traversal import Allow, StartLines, Traversal, WithheldError, check_traceable
from airflow_amr.slice import Settings, Slice
from airflow_amr.storage.filesystems import real_url, storage_outages
from airflow_amr.support.signing import SigningKey, unseal

if TYPE_CHECKING:
    from airflow_amr.ledger.database import Ledger

__all__ = [
    "Context",
    "File",
    "FileId",
    "JobInfo",
    "Matches",
    "Note",
    "Record",
    "Settings",
    "Trace",
    "Tracer",
    "WithheldError",
    "export",
    "trace",
]

REFINE_SECONDS = 60.0
Where: TypeAlias = FileId | str | os.PathLike[str]
Numbers: TypeAlias = SupportsIndex | Iterable[int | range]


class Tracer:
    def __init__(
        self,
        amr: Settings | Slice | None = None,
        *,
        refine_seconds: float = REFINE_SECONDS,
        allow: Allow = lambda job: True,
    ) -> None:
        """`amr` is a Slice, or its settings; by default they come from AMR_HOME and the like.

        Each trace may spend `refine_seconds` on replays. With 0 no job code is run, and an answer is as recorded
        unless earlier replays have confirmed it.
        `allow` is asked about every job before anything that it read or wrote is shown or crossed.
        """
        given = amr or Settings.from_environment()
        self._opened = Slice(given, existing=True) if isinstance(given, Settings) else None
        self._slice = self._opened or cast(Slice, given)
        self._refine_seconds, self._allow, self._storage = refine_seconds, allow, self._slice.storage

    def __enter__(self) -> "Tracer":
        return self

    def __exit__(self, *_: object) -> None:
        if self._opened:
            self._opened.close()

    def _catalog(self) -> JobCatalog:
        return JobCatalog(self._storage, cache(self._ledger))

    def _ledger(self) -> "Ledger":
        from airflow_amr.driver.recovery import catch_up

        catch_up(self._slice)
        return self._slice.ledger

    def trace(
        self,
        where: Where,
        lines: Numbers = (),
        *,
        offsets: Numbers = (),
        pattern: str | None = None,
        forward: bool = False,
        one_step: bool = False,
        complete: bool = False,
    ) -> Trace:
        """Trace some lines (from 1) of a file, the lines at some offsets, or those that match a regular expression.

        A pattern may be given a whole output folder. Backward, the answer is in the first inputs; forward, it is in
        the output of every later job. With `one_step` only one job is crossed. With `complete`, replays test every
        record and group of the tasks on the way, and not just those in and near the answer.
        """
        start, catalog = StartLines(_numbers(lines), _numbers(offsets), pattern), self._catalog()
        scheduler = ReplayScheduler(
            self._refine_seconds, complete, lambda job: self._signed(job) or _recorded(catalog, job), self._credentials
        )
        with storage_outages(), scheduler:
            traversal = Traversal(catalog, scheduler, self._allow, "forward" if forward else "backward", one_step)
            try:
                if isinstance(where, FileId):
                    start.start_in_file(traversal, self._file(catalog, where))
                else:
                    start.start_at_url(traversal, catalog, self._url(os.fspath(where)), self._allow)
            except DamagedError as error:
                raise UsageError(
                    f"The files that the job stored for tracing are damaged or gone: {error}. Run the job again."
                ) from error
            return traversal.finish()

    def job(self, job: str) -> JobInfo:
        """By its id, or the digest of its dataset."""
        with storage_outages():
            return JobInfo.of(self._job(self._catalog(), job))

    def files(self, job: str, side: Side) -> list[File]:
        """A job's input files or parts, but for those that are withheld. Each has `id`, `url` and `lines`."""
        catalog = self._catalog()
        with storage_outages():
            published = self._job(catalog, job)
            files = [File(published, side, number) for number in range(_count(published, side))]
            return [file for file in files if catalog.may_show(file, self._allow)]

    def file_id(self, job: str, path: str) -> FileId:
        """The file that a job read or wrote at this path."""
        url = real_url(self._url(path))
        for file in (*self.files(job, "output"), *self.files(job, "input")):
            if real_url(file.url) == url:
                return file.id
        raise UsageError(f"Job {job} neither read nor wrote {url}. `amr lineage` lists its files.")

    def lines(self, file: FileId) -> Trace:
        """All of a file's lines, to page through with `records(start, limit)`."""
        with storage_outages():
            found = self._file(self._catalog(), file)
        return lines_of(found, Ranges.between(0, found.lines))

    def search(
        self,
        file: FileId,
        pattern: str,
        *,
        regex: bool = False,
        ignore_case: bool = False,
        from_line: int = 1,
        limit: int = 100,
        max_bytes: float = math.inf,
    ) -> Matches:
        """Lines that hold `pattern`. The search ends at `limit` matches or `max_bytes`, and says where to resume."""
        if limit < 1:
            raise UsageError("A search's limit must be at least 1.")
        with storage_outages():
            return search(
                self._file(self._catalog(), file),
                pattern,
                regex=regex,
                ignore_case=ignore_case,
                from_line=from_line,
                limit=limit,
                max_bytes=max_bytes,
            )

    def _signed(self, job: PublishedJob) -> bool:
        """Whether the slice's key signed the job's manifest. Asking this spares a trace the ledger."""
        with suppress(OSError, MalformedError, UsageError):
            return unseal(job.dataset.sealed, Manifest, [self._key.public]) == job.manifest
        return False

    @cached_property
    def _key(self) -> SigningKey:
        return self._slice.read_key()

    def _credentials(self, job: Job, audit_folder: str) -> dict[str, str]:
        if not job.recipe.credentials:
            return {}
        from airflow_amr.driver.credentials import read_credentials

        return read_credentials(self._storage, self._key, job, audit_folder)

    def _url(self, path: str) -> str:
        return self._slice.locate_typed(path)

    def _job(self, catalog: JobCatalog, name: str) -> PublishedJob:
        record = catalog.record(name)
        if not record:
            raise UsageError("No job or dataset with that id has been published here. Check the id, and AMR_HOME.")
        job = catalog.open(record)
        if not self._allow(JobInfo.of(job) if job else catalog.summary(record.job_id)):
            raise WithheldError
        if not job:
            raise UsageError(f"What job {record.job_id} wrote at {record.output} has gone, so it cannot be traced.")
        check_traceable(job)
        return job

    def _file(self, catalog: JobCatalog, name: FileId) -> File:
        job = self._job(catalog, name.job)
        if not 0 <= name.number < _count(job, name.side):
            raise UsageError(f"Job {job.id} has no {name.side} file numbered {name.number}.")
        file = File(job, name.side, name.number)
        if not catalog.may_show(file, self._allow):
            raise WithheldError
        return file


def trace(
    where: Where,
    lines: Numbers = (),
    *,
    settings: Settings | None = None,
    refine_seconds: float = REFINE_SECONDS,
    **options: Any,
) -> Trace:
    """`Tracer.trace`, for a single trace."""
    with Tracer(settings, refine_seconds=refine_seconds) as tracer:
        return tracer.trace(where, lines, **options)


def _recorded(catalog: JobCatalog, job: PublishedJob) -> bool:
    """Someone who can read an output but not the ledger still gets an answer, as recorded."""
    with suppress(OutageError, UsageError):
        return bool(catalog.record(job.dataset.digest))
    return False


def _numbers(numbers: Numbers) -> list[range]:
    if isinstance(numbers, range) and numbers.step == 1:
        return [numbers]
    if isinstance(numbers, str | bytes):
        raise UsageError("Give lines and offsets as numbers, and a regular expression as `pattern`.")
    if isinstance(numbers, Iterable):
        return [found for each in numbers for found in _numbers(each)]
    return [range(operator.index(numbers), operator.index(numbers) + 1)]


def _count(job: PublishedJob, side: Side) -> int:
    if side not in ("input", "output"):
        raise UsageError("A file's side is input or output.")
    return len(job.inputs if side == "input" else job.parts)
