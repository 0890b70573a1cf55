"""A published stage, set up to be replayed on any of its units: all of its input, and all the rows that it printed."""

import mmap
import tempfile

import numpy as np

from airflow_amr.model.errors import UsageError
from airflow_amr.provenance.programs import Programs, Units
from airflow_amr.provenance.published import TaskStage
from airflow_amr.provenance.runs import Runs
from airflow_amr.replay.rows import entry_rows, part_rows
from airflow_amr.storage.blobs import blob_of
from airflow_amr.storage.columns import run_starts
from airflow_amr.storage.entries import numbers_of, read_entries
from airflow_amr.storage.filesystems import LOCAL, naming_full_disk
from airflow_amr.storage.lines import (
    Ints,
    Lines,
    binaries,
    bytes_of,
    concatenated,
    join,
    offsets_of,
    running_total,
    scalar,
    take,
)

MAX_OUTPUT_BYTES = 1 << 30


class Specimen:
    def __init__(self, programs: Programs, stage: TaskStage) -> None:
        """Raises an AmrError that says what is missing."""
        self._programs, self._stage = programs, stage
        if sum(blob.size for blob in programs.claimed(stage).receipt.output) > MAX_OUTPUT_BYTES:
            raise UsageError(f"a task printed more than {MAX_OUTPUT_BYTES >> 30} GiB, which is too much to hold")
        self.units = self._read_units()
        self.emission_numbers: Ints | None = None
        """Of a shuffled map's rows, as they are stored."""
        self.rows = self._shuffled_rows() if programs.job.shuffles(stage.finding.stage) else self._part_rows()
        """In the order printed."""

    def replay(self, units: Ints) -> Lines:
        return self._programs.replay(self._stage, self.units, units).rows

    def recorded_bounds(self) -> Ints:
        """The rows that were printed before each unit, then in all."""
        trail = self._stage.trail
        if "source" not in trail:
            return trail["bounds"].read()
        return np.cumsum(np.bincount(trail["source"].read() + 1, minlength=len(self.units.data) + 1))

    def _read_units(self) -> Units:
        source, scratch = self._programs.input(self._stage), self._programs.scratch
        columns = [np.empty((3, 0), np.int64)]
        with naming_full_disk(str(scratch)), tempfile.TemporaryFile(dir=scratch) as file:
            for feed in (batch.feed() for batches in source.streams() for batch in batches):
                file.write(bytes_of(feed.pieces))
                columns.append(np.array([feed.units, feed.lines, np.diff(offsets_of(feed.pieces))]))
            self._programs.check_input(self._stage, source.digest)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""
        numbers, lines, sizes = np.concatenate(columns, axis=1)
        edges = np.append(run_starts(numbers), len(numbers)) if len(numbers) else np.zeros(1, np.int64)
        return Units(binaries(running_total(sizes)[edges], mapped), np.diff(running_total(lines)[edges]))

    def _part_rows(self) -> Lines:
        job, task = self._stage.job, self._stage.attempt.task
        part = job.parts[job.part_of[task]] if task in job.part_of else None
        pages = (found.texts for found in part.read(Runs.between(0, len(part)))) if part else ()
        rows = concatenated(join(texts, b"\n", scalar(b"")) for texts in pages if texts is not None)
        if (blob_of([bytes_of(rows)]),) == self._programs.claimed(self._stage).receipt.output:
            return rows
        # It was replaced, or its format is not lines.
        return concatenated(part_rows(LOCAL, self._programs.replay_whole(self._stage).segments()[0]))

    def _shuffled_rows(self) -> Lines:
        stage, rows, numbers = self._stage, [], [np.empty(0, np.int64)]
        for segment in self._programs.shuffled(stage).segments():
            for entries in list(read_entries(stage.job.storage, segment)):  # none is used before the digest is checked
                rows.append(entry_rows(entries))
                numbers.append(numbers_of(entries).astype(np.int64))
        if "source" not in stage.trail:
            return concatenated(rows)
        # The auditor's trail gives the order. The file's own numbers are the worker's word.
        source = stage.trail["source"].read()
        order = np.argsort(source) if stage.is_wide else np.lexsort((np.concatenate(numbers), source))
        self.emission_numbers = np.argsort(order)
        return take(concatenated(rows), order)
