"""A stage's output, read back into memory so that it can be tampered with, and stored again as a worker would."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from airflow_amr.model.job import Job
from airflow_amr.model.receipt import Reading, Result
from airflow_amr.runtime.keys import sort_keys
from airflow_amr.runtime.merge import block_bytes
from airflow_amr.runtime.ordering import stable_order
from airflow_amr.storage.blobs import segment_chunks, write_segments
from airflow_amr.storage.columns import ScratchColumn
from airflow_amr.storage.entries import cut, encode, entries, numbers_of, read_entries, rows_of, values_of
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.storage.lines import Binaries, Ints, Lines, binaries, bytes_of, running_total, split_at_lf, take
from airflow_amr.storage.spans import encode_spans, read_spans


@dataclass(frozen=True)
class Output:
    """Rows in the order printed. Those of a part file have empty keys, and their lines as values."""

    job: Job
    result: Result
    keys: Binaries
    values: Lines
    partitions: Ints
    bounds: dict[Reading, Ints]

    @classmethod
    def read(cls, job: Job, result: Result, scratch: Path) -> "Output":
        bounds = {
            name: read_spans(LOCAL, each, result.receipt.units, scratch).read() for name, each in result.spans().items()
        }
        if not job.shuffles(result.receipt.stage) or not result.receipt.rows:
            lines = split_at_lf(b"".join(segment_chunks(LOCAL, result.segments()[0])))
            zeros = np.zeros(len(lines) + 1, np.int64)
            return cls(job, result, binaries(zeros, b""), lines, zeros[1:], bounds)
        blocks = [
            (index, block) for index, segment in enumerate(result.segments()) for block in read_entries(LOCAL, segment)
        ]
        stored = pa.concat_batches([block for _, block in blocks])
        printed = np.argsort(numbers_of(stored))
        entry = np.repeat(np.arange(len(stored)), rows_of(stored))[printed]
        partitions = np.concatenate([np.full(len(block), index) for index, block in blocks])
        return cls(job, result, take(stored["key"], entry), take(values_of(stored), printed), partitions[entry], bounds)

    def __len__(self) -> int:
        return len(self.values)

    def with_copies(self, rows: Ints, copies: int) -> "Output":
        """With so many copies of these rows, and spans that agree, so that only a replay can tell."""
        counts = np.ones(len(self), np.int64)
        counts[rows] = copies
        kept, moved = np.repeat(np.arange(len(self)), counts), running_total(counts)
        return replace(
            self,
            keys=take(self.keys, kept),
            values=take(self.values, kept),
            partitions=self.partitions[kept],
            bounds={reading: moved[bounds] for reading, bounds in self.bounds.items()},
        )

    def with_values(self, rows: Ints, values: Lines) -> "Output":
        chosen = np.arange(len(self))
        chosen[rows] = len(self) + np.arange(len(rows))
        return replace(self, values=take(pa.concat_arrays([self.values, values]), chosen))

    def stored_order(self) -> Ints:
        is_map = self.result.receipt.stage == "map" and len(self)
        order = stable_order(sort_keys(self.keys, self.job.recipe.keys)) if is_map else np.arange(len(self))
        return order[np.argsort(self.partitions[order], kind="stable")]

    def write(self, folder: Path) -> Result:
        recipe, stage = self.job.recipe, self.result.receipt.stage
        if self.job.shuffles(stage):
            order = self.stored_order()
            numbers = (order if stage == "map" else np.arange(len(self))).astype(np.uint32)
            batch = entries(take(self.keys, order), np.arange(len(self) + 1), take(self.values, order), numbers)
            edges = np.searchsorted(self.partitions[order], np.arange(recipe.reducers + 1))
            parts = (batch[edges[index] : edges[index + 1]] for index in range(recipe.reducers))
            output = write_segments(folder, (encode(cut(part, block_bytes(recipe))) for part in parts))
        else:
            output = write_segments(folder, [[bytes_of(self.values)]])
        spans = {}
        for reading, bounds in self.bounds.items():
            (column := ScratchColumn(folder)).append(bounds)
            (spans[reading],) = write_segments(folder, [encode_spans(column)])
        receipt = msgspec.structs.replace(self.result.receipt, rows=len(self), output=output, spans=spans)
        return Result(str(folder), receipt)
