"""A worker's spans under one reading: how many rows were printed before any unit was read, and then for each unit.

They are little-endian signed integers of one width, the least of 1, 2, 4 and 8 bytes that holds them all.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from airflow_amr.model.errors import require
from airflow_amr.model.job import Segment
from airflow_amr.storage.blobs import SegmentReader
from airflow_amr.storage.columns import BLOCK_LENGTH, Column, ScratchColumn, narrowest
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.lines import Bytes, Ints


def encode_spans(bounds: Column) -> Iterator[Bytes]:
    """`bounds` are the rows printed before each unit, and then in all."""
    kind = max(map(narrowest, _counts(bounds)))
    return (counts.astype(kind).data for counts in _counts(bounds))


def _counts(bounds: Column) -> Iterator[Ints]:
    last = 0
    for block in bounds.blocks():
        yield np.diff(block, prepend=last)
        last = block[-1]


def read_spans(storage: Storage, segment: Segment, units: int, scratch: Path) -> Column:
    """The bounds. Raises MalformedError unless there is a count for each of so many units."""
    width, odd = divmod(segment.blob.size, units + 1)
    require(width in (1, 2, 4, 8) and not odd, "its spans do not tile its input")
    bounds, last = ScratchColumn(scratch), 0
    with SegmentReader(storage, segment) as reader:
        while reader.remaining:
            counts = np.frombuffer(reader.read(min(reader.remaining, width * BLOCK_LENGTH)), f"<i{width}")
            bounds.append(block := np.cumsum(counts, dtype=np.int64) + last)
            last = block[-1]
    return bounds
