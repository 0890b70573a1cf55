"""Where a trace starts: from a file and some of its lines, to the records of the jobs that wrote or read it."""

import math
from dataclasses import dataclass

import numpy as np

from airflow_amr.model.errors import InputChangedError, UsageError
from airflow_amr.provenance.answer import File, JobInfo, Note
from airflow_amr.provenance.browse import search
from airflow_amr.provenance.catalog import Catalog
from airflow_amr.provenance.published import PublishedJob
from airflow_amr.provenance.runs import Reach, Runs
from airflow_amr.provenance.walk import Allow, Walk
from airflow_amr.runtime.inputs import check_unchanged
from airflow_amr.storage.links import real_url


class WithheldError(UsageError):
    def __init__(self) -> None:
        super().__init__("You may not see this job's records.")


def check_traceable(job: PublishedJob) -> None:
    if not job.audited:
        raise UsageError(f"{job.output} is unaudited, so it has no provenance. Run its job again with the audit on.")


@dataclass(frozen=True)
class Question:
    lines: list[range]
    offsets: list[range]
    pattern: str | None

    def ask_of_file(self, walk: Walk, file: File) -> None:
        """By the job's own numbering, whatever has become of the file since."""
        walk.start(file, Reach.exactly(self._chosen(walk, file)))

    def ask_at(self, walk: Walk, catalog: Catalog, url: str, allow: Allow) -> None:
        """By the file as it is now."""
        held, whole = catalog.holding(url), catalog.at(real_url(url))
        job = held[0] if held else whole
        if job and not allow(JobInfo.of(job)):
            raise WithheldError
        if job and (job.audited or walk.backward or whole):
            check_traceable(job)
            if whole and (self.lines or self.offsets):
                raise UsageError(f"{url} is a folder. Name one of its parts, as in {url}/part-00000:1.")
            for part in [held[1]] if held else range(len(job.parts)):
                self._ask_of_part(walk, File(job, "output", part))
        elif not walk.backward:
            self._ask_of_readers(walk, url, job.dataset.digest if job else "")
        elif catalog.storage.exists(url):
            raise UsageError(
                f"{url} is not a part of a published output, so it has no provenance. "
                "To find what its lines fed, trace it forward (--forward)."
            )
        else:
            raise UsageError(f"{url} does not exist. Check the path. Lines are given as FILE:3,7-9, or by --match.")

    def _ask_of_part(self, walk: Walk, part: File) -> None:
        numbers = self._chosen(walk, part)
        if not _as_it_was(part, numbers):
            raise UsageError(_changed(part))
        walk.start(part, Reach.exactly(numbers))

    def _ask_of_readers(self, walk: Walk, url: str, dataset: str) -> None:
        readers = [File(job, "input", number) for job, number in walk.readers(dataset, url, any_version=True)]
        if not (readers or walk.trace.notes):
            raise UsageError(
                f"No published job of this slice has read {url}. Check the path, and that AMR_HOME is the job's."
            )
        for file in readers:
            try:
                check_unchanged(file.job.storage, file.job.inputs[file.number].file)
                numbers = self._chosen(walk, file)
            except InputChangedError:
                numbers = self._chosen_if_still_there(walk, file)
            walk.enter(file.job, file.number, Reach.exactly(numbers))

    def _chosen_if_still_there(self, walk: Walk, file: File) -> Runs:
        try:
            if _as_it_was(file, numbers := self._chosen(walk, file)):
                return numbers
        except UsageError:
            pass
        advice = f" To trace its lines as that job numbered them, add --job {file.job.id}."
        walk.cut_short(Note("changed", _changed(file) + advice))
        return Runs.between(0, 0)

    def _chosen(self, walk: Walk, file: File) -> Runs:
        if not (self.lines or self.offsets or self.pattern is not None):
            raise UsageError(f"Say which lines of {file.url} to trace: FILE:LINE, FILE@OFFSET, or a pattern (--match).")
        for lines in self.lines:
            if lines and not 1 <= lines[0] <= lines[-1] <= file.lines:
                missing = lines[0] if lines[0] < 1 else lines[-1]
                raise UsageError(f"{file.url} has no line {missing:,}. It has {file.lines:,}, counted from 1.")
        edges = [(lines[0] - 1, lines[-1]) for lines in self.lines if lines]
        for offset in (offset for offsets in self.offsets for offset in offsets):
            number = file.paged.number_at(offset) if 0 <= offset < 2**63 else None
            if number is None:
                raise UsageError(f"{file.url} has no line at offset {offset:,}, or has changed there.")
            edges.append((number, number + 1))
        chosen = [Runs.covering(*np.array(edges, np.int64).reshape(-1, 2).T)]
        if self.pattern is not None:
            found, _ = search(
                file, self.pattern, regex=True, ignore_case=False, from_line=1, limit=math.inf, max_bytes=math.inf
            )
            chosen.append(found.hits[0].reach.possible)
            for note in found.notes:
                walk.cut_short(note)
        return Runs.union(chosen)


def _as_it_was(file: File, numbers: Runs) -> bool:
    return all(found.texts is not None for found in file.paged.read(numbers))


def _changed(file: File) -> str:
    verb = "read" if file.side == "input" else "wrote"
    return f"{file.url} has changed or gone since job {file.job.id} {verb} it, so those lines are not the job's."
