"""A published stage, set up to be replayed on any of its units: its program, its input, and the rows it printed."""

import mmap
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from blake3 import blake3
from msgspec.structs import replace

from airflow_amr.model.errors import DamagedError, InputChangedError, MalformedError, UsageError
from airflow_amr.model.job import Job, Order, Segment, attempt_name, task_index
from airflow_amr.model.manifest import JOB_NAME, STATEMENTS_NAME, Manifest
from airflow_amr.model.receipt import Receipt, Result, segments_in
from airflow_amr.provenance.published import PublishedJob, TaskStage
from airflow_amr.provenance.runs import Runs
from airflow_amr.replay.replayer import Replayer
from airflow_amr.replay.rows import entry_rows
from airflow_amr.runtime.inputs import Feed, stage_input
from airflow_amr.runtime.process import Limits
from airflow_amr.runtime.workspace import unpack_bundle
from airflow_amr.storage.blobs import CHUNK_BYTES, blob_of, file_chunks, read_small
from airflow_amr.storage.columns import run_starts, runs_of
from airflow_amr.storage.entries import numbers_of, read_entries
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.formats import input_format
from airflow_amr.storage.lines import Ints, Lines, binaries, bytes_of, join, offsets_of, running_total, scalar, take
from airflow_amr.storage.signing import unseal

MAX_OUTPUT_BYTES = 1 << 30


class Specimen:
    def __init__(self, stage: TaskStage, scratch: Path, deadline: float) -> None:
        """Everything is checked against its digest. Raises an AmrError that says what is missing."""
        job, task, name = stage.job, stage.attempt.task, stage.finding.stage
        self._storage, results = job.storage, _results(job)
        segments = (
            [] if stage.attempt.split else [_partition(results[each[0].attempt.task][-1], task) for each in job.maps]
        )
        plain = replace(_with_variables(self._storage, job.manifest), capture=False)
        self._order = Order(plain, task, stage.attempt.number, stage.attempt.split, tuple(segments))
        self._stage, self._scratch, self._deadline = name, scratch, deadline
        self._files = unpack_bundle(
            self._storage, segments_in(job.manifest.audit_folder, (plain.bundle,))[0], scratch / "bundles"
        )
        result = next(each for each in results[task] if each.receipt.stage == name)
        self._size = sum(blob.size for blob in result.receipt.output)
        if self._size > MAX_OUTPUT_BYTES:
            raise UsageError(f"a task printed more than {MAX_OUTPUT_BYTES >> 30} GiB, which is too much to refine")
        self._shelve(self._read_split(result) if name == "map" else self._read_groups(results[task][0]))
        self.rows = _shuffled_rows(self._storage, result) if plain.shuffles(name) else self._part_rows(stage, result)
        """In the order printed."""

    def replay(self, units: Ints) -> Lines:
        """What a fresh, confined process prints for these units. Raises ProgramError, also at the deadline."""
        limits = Limits(self._deadline - time.monotonic(), max(1 << 30, 100 * self._size))
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as name:
            _, rows = Replayer(self._order, self._stage, self._files, Path(name), limits).some(self._feeds(units))
            return _joined(rows)

    def sizes(self, units: Ints) -> Ints:
        sizes: Ints = self._offsets[units + 1] - self._offsets[units]
        return sizes

    def _feeds(self, units: Ints) -> Iterator[Feed]:
        for _, run in runs_of(running_total(self.sizes(units))[:-1] // CHUNK_BYTES):
            yield Feed(take(self.units, units[run]), self._lines[units[run]], np.arange(run.start, run.stop))

    def _shelve(self, feeds: Iterable[Feed]) -> None:
        columns = [np.empty((3, 0), np.int64)]
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            for feed in feeds:
                file.write(bytes_of(feed.pieces))
                columns.append(np.array([feed.units, feed.lines, np.diff(offsets_of(feed.pieces))]))
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        numbers, lines, sizes = np.concatenate(columns, axis=1)
        edges = np.append(run_starts(numbers), len(numbers))
        self._offsets, self._lines = running_total(sizes)[edges], np.diff(running_total(lines)[edges])
        self.units = binaries(self._offsets, mapped)
        """The bytes that the program is fed for each."""

    def _read_split(self, result: Result) -> Iterator[Feed]:
        """By content, so that an input which has only been touched or copied back will do."""
        split, reader = self._order.split, input_format(self._storage, self._order.job.recipe.input_format)
        assert split
        digest, count = blake3(), 0
        with suppress(FileNotFoundError, UsageError):
            for _, lines in reader.read(split):
                digest.update(bytes_of(lines))
                yield Feed(lines, reader.line_counts(lines), np.arange(count, count + len(lines)))
                count += len(lines)
        if digest.hexdigest() != result.receipt.read:
            raise InputChangedError(f"{split.file.url} has changed or gone")

    def _read_groups(self, mapped: Result) -> Iterator[Feed]:
        for batches in stage_input(self._storage, self._order, self._stage, mapped, self._scratch).streams():
            yield from (batch.feed() for batch in batches)

    def _part_rows(self, stage: TaskStage, result: Result) -> Lines:
        part = stage.job.parts[stage.job.part_of[stage.attempt.task]]
        pages = (found.texts for found in part.read(Runs.between(0, len(part))))
        rows = _joined(join(texts, b"\n", scalar(b"")) for texts in pages if texts is not None)
        if (blob_of([bytes_of(rows)]),) != result.receipt.output:  # it was replaced, or its format is not lines
            rows = self.replay(np.arange(len(self.units)))
        if (blob_of([bytes_of(rows)]),) != result.receipt.output:
            raise DamagedError(f"neither {part.url} nor a replay gives the lines that were published")
        return rows


def _with_variables(storage: Storage, manifest: Manifest) -> Job:
    url = f"{manifest.audit_folder}/{JOB_NAME}"
    try:
        return msgspec.json.decode(b"".join(file_chunks(storage, url)), type=Job)
    except FileNotFoundError:
        raise DamagedError(f"{url} is missing", url) from None


@lru_cache(maxsize=1)
def _results(job: PublishedJob) -> dict[str, list[Result]]:
    """Each task's stages' files, from the receipts that were published with the output."""
    statements, by_attempt = job.manifest.statements, {}
    envelopes = read_small(job.storage, f"{job.dataset.metadata}/{STATEMENTS_NAME}", statements.digest, statements.size)
    for envelope in envelopes.splitlines():
        with suppress(MalformedError):  # a verdict
            receipt = unseal(envelope, Receipt, None)
            folder = f"{job.manifest.job.work}/{receipt.attempt}"
            by_attempt[receipt.attempt] = [Result(folder, stage) for stage in receipt.stages]
    return {each.task: by_attempt[attempt_name(each.task, each.number)] for each in job.manifest.attempts}


def _partition(mapped: Result, reduce_task: str) -> Segment:
    return mapped.segments()[task_index(reduce_task)]


def _shuffled_rows(storage: Storage, result: Result) -> Lines:
    rows, places, count = [], np.empty(result.receipt.rows, np.int64), 0
    for segment in result.segments():
        for entries in list(read_entries(storage, segment)):  # nothing in it is used until its digest has been checked
            rows.append(entry_rows(entries))
            places[numbers_of(entries)] = np.arange(count, count + len(rows[-1]))
            count += len(rows[-1])
    return take(_joined(rows), places)


def _joined(batches: Iterable[Lines]) -> Lines:
    return pa.concat_arrays([binaries(np.zeros(1, np.int64), b""), *batches])
