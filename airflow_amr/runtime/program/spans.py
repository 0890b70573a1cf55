"""Turns a program's marks (see marks.py) into spans, and stores them.

A reading is one way to match marks to units: the eager one gives a unit what was printed after its first line was read,
and the late one allows for a reducer that prints a group only once it has read the first line of the next.

Stored spans are the number of rows printed before any unit was read, and then for each unit. They are little-endian
signed integers of one width, the least of 1, 2, 4 and 8 bytes that holds them all.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from airflow_amr.model.errors import require
from airflow_amr.model.job import Segment
from airflow_amr.model.receipt import Reading
from airflow_amr.model.value import Stage
from airflow_amr.storage.blobs import SegmentReader
from airflow_amr.storage.filesystems import Storage
from airflow_amr.support.byte_strings import Bytes, Ints
from airflow_amr.support.columns import BLOCK_LENGTH, Column, ScratchColumn, narrowest


def readings_of(stage: Stage) -> tuple[Reading, ...]:
    """The first that holds is used. Both hold for a lone group, whose first row the late one takes for a heading."""
    return ("eager",) if stage == "map" else ("eager", "late")


class SpanBuilder:
    """Collects the spans of a stage's processes. One that does not account for its output makes the stage one span."""

    def __init__(self, stage: Stage, scratch: Path) -> None:
        self._stage, self._rows = stage, 0
        self._bounds = {reading: ScratchColumn(scratch) for reading in readings_of(stage)}

    def add(self, positions: Column, unit_starts: Column, lines: int, row_ends: Column) -> None:
        """One process's marks, the lines at which its units began, and the bytes at which its rows ended."""
        printed = row_ends[-1] if len(row_ends) else 0
        accounted = len(positions) > lines and positions[-1] == printed and positions.ascends()
        # What a reducer prints at the end of input is its last group's. What a mapper prints then is no one record's.
        if not accounted or (self._stage == "map" and positions[lines] != printed):
            self.give_up()
        for reading, bounds in self._bounds.items():
            for index, starts in enumerate(unit_starts.blocks()):
                rows = row_ends.search(positions.take(starts + (reading == "late")), "right")
                if self._stage == "combine" and index == 0:
                    rows[0] = 0  # a heading would come once for each partition, so it cannot be the task's
                bounds.append(rows + self._rows)
        self._rows += len(row_ends)

    def give_up(self) -> None:
        self._bounds = {}

    def finish(self) -> dict[Reading, ScratchColumn]:
        for bounds in self._bounds.values():
            bounds.append([self._rows])
        return self._bounds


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
    require(width in (1, 2, 4, 8) and not odd, "it does not say what each of its records printed")
    bounds, last = ScratchColumn(scratch), 0
    with SegmentReader(storage, segment) as reader:
        while reader.remaining:
            counts = np.frombuffer(reader.read(min(reader.remaining, width * BLOCK_LENGTH)), f"<i{width}")
            bounds.append(block := np.cumsum(counts, dtype=np.int64) + last)
            last = block[-1]
    return bounds
