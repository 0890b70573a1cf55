"""Map output: batches of entries, and the blocks that store them.

An entry is a run of rows that share a key: the key once, how many rows, their values end to end (each ends in LF), and
their emission numbers (32 bits each). A merge therefore moves entries and never looks at rows. One key may fill many
entries, which keeps each block small however hot the key is.

A block is a header (format version, entries, key bytes, value bytes, rows), three arrays with each entry's key length,
rows and value bytes, and then the keys, the values and the numbers. All integers are little-endian and 32 bits wide.
"""

import struct
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from airflow_amr.model.errors import MalformedError
from airflow_amr.model.job import Segment
from airflow_amr.storage.blobs import SegmentReader
from airflow_amr.storage.columns import runs_of
from airflow_amr.storage.lines import (
    MAX_LINE_BYTES,
    Binaries,
    Bytes,
    Ints,
    Lines,
    binaries,
    bytes_of,
    join,
    offsets_of,
    running_total,
    split_at_lf,
    take,
    to_arrow,
    to_numpy,
)

MAX_ROWS = 2**32 - 1
MAX_BLOCK_BYTES = MAX_LINE_BYTES + (32 << 20)
_HEADER, _VERSION = struct.Struct("<5I"), 1


def entries(keys: Binaries, starts: Ints, values: Lines, numbers: NDArray[np.uint32]) -> pa.RecordBatch:
    """Entries with these keys, which hold the rows from each of `starts` up to the next."""
    grouped_values = binaries(offsets_of(values)[starts], bytes_of(values))
    return _batch(keys, np.diff(starts), grouped_values, binaries(starts * 4, numbers.astype("<u4", copy=False)))


def coalesce(batch: pa.RecordBatch, starts: Ints) -> pa.RecordBatch:
    """One entry for each run of entries that begins at one of `starts`. Only the keys are copied."""
    if len(starts) == len(batch):
        return batch
    edges = np.append(starts, len(batch))
    values, numbers = (
        binaries(offsets_of(batch[name])[edges], bytes_of(batch[name])) for name in ("values", "numbers")
    )
    return _batch(take(batch["key"], starts), np.add.reduceat(rows_of(batch), starts), values, numbers)


def _batch(keys: Binaries, rows: Ints, values: Binaries, numbers: Binaries) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([keys, to_arrow(rows), values, numbers], ["key", "rows", "values", "numbers"])


def rows_of(batch: pa.RecordBatch) -> Ints:
    return to_numpy(batch["rows"])


def numbers_of(batch: pa.RecordBatch) -> NDArray[np.uint32]:
    return np.frombuffer(bytes_of(batch["numbers"]), "<u4")


def line_sizes(batch: pa.RecordBatch) -> Ints:
    """About how many bytes each entry's rows take as lines."""
    return np.diff(offsets_of(batch["key"])) * rows_of(batch) + np.diff(offsets_of(batch["values"]))


def values_of(batch: pa.RecordBatch) -> Lines:
    """One value for each row."""
    values = split_at_lf(bytes_of(batch["values"]))
    starts = running_total(rows_of(batch))
    if len(values) != starts[-1] or not np.array_equal(offsets_of(values)[starts], offsets_of(batch["values"])):
        raise MalformedError("an entry does not hold as many values as it has rows")
    return values


def render(batch: pa.RecordBatch, separator: bytes) -> Lines:
    """Each row as `key separator value LF`."""
    values, keys = values_of(batch), batch["key"]
    if len(values) != len(keys):
        keys = take(keys, np.repeat(np.arange(len(keys)), rows_of(batch)))
    return join(keys, separator, values)


def cut(batch: pa.RecordBatch, block_bytes: int) -> Iterator[pa.RecordBatch]:
    """Slices whose rows take about `block_bytes` as lines."""
    for _, run in runs_of(running_total(line_sizes(batch))[:-1] // block_bytes):
        yield batch[run]


def encode(batches: Iterable[pa.RecordBatch]) -> Iterator[Bytes]:
    """A block for each batch."""
    for batch in batches:
        keys, values, numbers = (bytes_of(batch[name]) for name in ("key", "values", "numbers"))
        yield _HEADER.pack(_VERSION, len(batch), len(keys), len(values), len(numbers) // 4)
        sizes = [np.diff(offsets_of(batch["key"])), rows_of(batch), np.diff(offsets_of(batch["values"]))]
        yield np.array(sizes, "<u4").tobytes()
        yield from (keys, values, numbers)


def read_entries(segment: Segment) -> Iterator[pa.RecordBatch]:
    """A batch for each block, then DamagedError if the segment does not match its digest."""
    with SegmentReader(segment) as reader:
        while reader.remaining:
            yield _read_block(reader)


def _read_block(reader: SegmentReader) -> pa.RecordBatch:
    version, count, key_bytes, value_bytes, row_count = _HEADER.unpack(reader.read(_HEADER.size))
    if version != _VERSION:
        raise MalformedError(f"a block of map output has format version {version}, not {_VERSION}")
    if (
        not 0 < count <= row_count <= value_bytes
        or 12 * count + key_bytes + value_bytes + 4 * row_count > MAX_BLOCK_BYTES
    ):
        raise MalformedError("a block of map output is empty or too large")
    key_sizes, rows, value_sizes = np.frombuffer(reader.read(12 * count), "<u4").astype(np.int64).reshape(3, count)
    if (key_sizes.sum(), rows.sum(), value_sizes.sum()) != (key_bytes, row_count, value_bytes) or not rows.all():
        raise MalformedError("the sizes in a block of map output do not add up")
    if (key_sizes * rows).sum() > MAX_BLOCK_BYTES:
        raise MalformedError("a block of map output expands to too many bytes")
    keys = binaries(running_total(key_sizes), reader.read(key_bytes))
    values = binaries(running_total(value_sizes), reader.read(value_bytes))
    return _batch(keys, rows, values, binaries(running_total(rows) * 4, reader.read(4 * row_count)))
