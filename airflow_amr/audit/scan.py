"""Step 2: check a stage's files against the rules of their formats, with no user code. A breach is a MalformedError.

The same pass sets aside the sample's input and output, and gathers the stage's provenance.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from airflow_amr.audit.sample import ClaimedRows, HeldSpans, Sample, UnitStore, claim, draw, replay_sample
from airflow_amr.model.errors import DamagedError, MalformedError, require
from airflow_amr.model.job import Job, Order
from airflow_amr.model.receipt import Reading, Result
from airflow_amr.provenance.index import Columns, InputIndex, sources
from airflow_amr.replay.replayer import Replayer, pair_rows, part_rows
from airflow_amr.runtime.inputs import StageInput
from airflow_amr.runtime.program.spans import read_spans, readings_of
from airflow_amr.runtime.shuffle.entries import (
    MAX_ROWS,
    in_larger_batches,
    numbers_of,
    read_entries,
    rows_of,
    values_of,
)
from airflow_amr.runtime.shuffle.keys import Pairs, partition_of, sort_keys
from airflow_amr.storage.blobs import CHUNK_BYTES
from airflow_amr.storage.filesystems import Storage
from airflow_amr.support.byte_strings import (
    Ints,
    Lines,
    bytes_of,
    differs_from_previous,
    in_order,
    ranges,
    running_total,
    take,
)
from airflow_amr.support.columns import Column, ScratchColumn, scratch_zeros


class Scan:
    def __init__(
        self,
        storage: Storage,
        order: Order,
        result: Result,
        source: StageInput,
        seed: str,
        sample_size: int,
        scratch: Path,
    ) -> None:
        """Raises MalformedError if the scan fails. With a `sample_size` of 0 no sample is drawn."""
        receipt, job = result.receipt, order.job
        self._receipt, self._scratch = receipt, scratch
        self._spans = scan_spans(storage, result, scratch)
        self.sample: Sample | None = None
        if sample_size and self._spans and receipt.units:
            self.sample = draw(seed, receipt.stage, sample_size, receipt.units, receipt.rows, self._spans.values())
        units = self.sample.units if self.sample else np.arange(0)
        origins = {"map": 0, "combine": 1, "reduce": len(order.segments)}[receipt.stage]
        self._claims, rows = claim(self._spans if self.sample else {}, units, scratch)
        # Side by side, since a job often ends with one large audit and idle cores.
        with ThreadPoolExecutor(1) as thread:
            output = thread.submit(scan_output, storage, job, result, rows, scratch)
            self._input = scan_input(source, origins, units, scratch)
        if source.digest != receipt.read:
            raise DamagedError("its receipt is for other input than the task's")
        if (count := self._input.stream_starts[-1]) != receipt.units:
            raise MalformedError(f"it claims {receipt.units:,} records or groups of input where there are {count:,}")
        self._shuffle = output.result()
        if self._shuffle and receipt.stage == "combine":
            for bounds in self._spans.values():
                if bounds.take(np.array(self._input.stream_starts)).tolist() != self._shuffle.partition_starts:
                    raise MalformedError("its combiner claims to have moved lines from one partition to another")

    def replay_sample(self, replayer: Replayer) -> HeldSpans | None:
        return replay_sample(replayer, self.sample, self._input.sampled, self._claims) if self.sample else None

    def provenance(self, held: HeldSpans | None) -> Columns:
        """The stage's provenance: by unit if its spans held, and otherwise as one span."""
        bounds = self._spans[held.reading] if held else None
        if not self._receipt.units:
            bounds = ScratchColumn(self._scratch)
            bounds.append([self._receipt.rows])
        columns = self._input.provenance.columns()
        if self._shuffle:
            columns["partition_start"] = [np.array(self._shuffle.partition_starts)]
        if self._shuffle and self._receipt.stage == "map":
            columns["source"] = sources(self._shuffle.numbers, bounds, self._scratch)
        elif bounds is not None:
            columns["bounds"] = bounds.blocks()
        return columns


_SEEN, _SAMPLED = 1, 2


def scan_spans(storage: Storage, result: Result, scratch: Path) -> dict[Reading, Column]:
    """A checked copy of each reading's bounds."""
    receipt, readings = result.receipt, {}
    for reading, segment in result.spans().items():
        require(
            reading in readings_of(receipt.stage), "it matches lines to records in a way that this stage does not have"
        )
        bounds = readings[reading] = read_spans(storage, segment, receipt.units, scratch)
        require(
            bounds.ascends() and bounds[-1] == receipt.rows,
            "the lines that it claims for each record do not add up to its output",
        )
    return readings


@dataclass
class InputScan:
    provenance: InputIndex
    sampled: UnitStore
    stream_starts: list[int]
    """The number of the first unit of each process, then the number of units."""


def scan_input(source: StageInput, origins: int, sampled_units: Ints, scratch: Path) -> InputScan:
    scan = InputScan(InputIndex(origins, scratch), UnitStore(scratch), [0])
    try:
        for batches in source.streams():
            count = scan.stream_starts[-1]
            for batch in batches:
                scan.provenance.add(batch)
                units, count = batch.units, int(batch.units[-1]) + 1
                here = sampled_units[np.searchsorted(sampled_units, units[0]) : np.searchsorted(sampled_units, count)]
                if len(here):
                    starts = np.searchsorted(units, here)
                    sizes = np.searchsorted(units, here, "right") - starts
                    scan.sampled.add(batch.feed(ranges(starts, sizes) if sizes.sum() < len(units) else None))
            scan.stream_starts.append(count)
    except MalformedError as error:  # that is the fault of whoever wrote it, not of this attempt
        raise DamagedError(f"its input is not valid map output: {error}") from error
    return scan


def scan_output(
    storage: Storage, job: Job, result: Result, sampled: ClaimedRows, scratch: Path
) -> "ShuffleScan | None":
    if job.shuffles(result.receipt.stage):
        return ShuffleScan(storage, job, result, sampled, scratch)
    _scan_part(storage, result, sampled)
    return None


def _scan_part(storage: Storage, result: Result, sampled: ClaimedRows) -> None:
    count = 0
    for rows in part_rows(storage, result.segments()[0]):
        require(b"\r" not in bytes_of(rows).tobytes(), "its part file holds a CR")
        sampled.keep_from(rows, count)
        count += len(rows)
    require(count == result.receipt.rows, f"its part file has {count:,} lines, not {result.receipt.rows:,}")


class ShuffleScan:
    """A map's rows must be sorted by (partition, key, number), and a combiner's stand in the order printed."""

    def __init__(self, storage: Storage, job: Job, result: Result, sampled: ClaimedRows, scratch: Path) -> None:
        rows, self._recipe, self._sampled = result.receipt.rows, job.recipe, sampled
        require(rows <= min(MAX_ROWS, result.receipt.output_size), "it claims more lines than its files can hold")
        self.numbers = ScratchColumn(scratch)
        self.partition_starts = [0]
        self._flags = scratch_zeros(scratch, rows, np.uint8)
        for stretch in sampled.wanted():
            self._flags[stretch] = _SAMPLED
        for partition, segment in enumerate(result.segments()):
            self._last: tuple[bytes | None, int] = (None, 0)
            for entries in in_larger_batches(read_entries(storage, segment), CHUNK_BYTES):
                values, numbers = self._check_rows(entries)
                if result.receipt.stage == "map":
                    self._check_sorted(entries, numbers, partition)
                else:
                    expected = np.arange(len(self.numbers), len(self.numbers) + len(numbers))
                    require(np.array_equal(numbers, expected), "its combiner's lines are not in the order printed")
                self._keep_sampled(entries, values, numbers)
                self.numbers.append(numbers)
            self.partition_starts.append(len(self.numbers))
        every_number_seen = np.bitwise_and.reduce(self._flags, initial=_SEEN)
        require(len(self.numbers) == rows and every_number_seen, "its lines are not numbered from 0, each once")

    def _check_rows(self, entries: pa.RecordBatch) -> tuple[Lines, Ints]:
        values, numbers, keys = values_of(entries), numbers_of(entries), bytes_of(entries["key"]).tobytes()
        stray = b"\n" in keys or b"\r" in keys or b"\r" in bytes_of(values).tobytes()
        require(not stray, "a key or a value holds a line end")
        require(numbers.max() < len(self._flags), "a line's number is out of range")
        return values, numbers.astype(np.int64)

    def _check_sorted(self, entries: pa.RecordBatch, numbers: Ints, partition: int) -> None:
        rules, (last_key, last_number) = self._recipe.keys, self._last
        placed = partition_of(entries["key"], rules, self._recipe.reducers) == partition
        require(placed.all(), f"partition {partition} holds a key that belongs in another")
        keys = sort_keys(entries["key"], rules)
        require(in_order(keys, last_key), "its keys are out of order")
        fits = np.diff(numbers, prepend=last_number) > 0
        fits[running_total(rows_of(entries))[:-1]] |= differs_from_previous(keys, last_key)
        require(fits.all(), "the values of a key are not in the order printed")
        self._last = (keys[-1].as_py(), int(numbers[-1]))

    def _keep_sampled(self, entries: pa.RecordBatch, values: Lines, numbers: Ints) -> None:
        flags: NDArray[np.uint8] = self._flags[numbers]
        self._flags[numbers] = flags | _SEEN
        chosen = np.flatnonzero(flags >= _SAMPLED)
        if len(chosen):
            keys = take(entries["key"], np.searchsorted(running_total(rows_of(entries)), chosen, "right") - 1)
            self._sampled.keep(pair_rows(Pairs(keys, take(values, chosen))), numbers[chosen])
