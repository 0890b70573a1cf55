"""Keeps chosen units on disk, and hands them back in any order."""

import mmap
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from airflow_amr.runtime.inputs import Feed
from airflow_amr.storage.blobs import CHUNK_BYTES
from airflow_amr.storage.columns import runs_of
from airflow_amr.storage.lines import Ints, binaries, bytes_of, offsets_of, ranges, running_total, take


class Shelf:
    def __init__(self, scratch: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._added = [np.empty((4, 0), np.int64)]

    def __del__(self) -> None:
        self._file.close()

    def add(self, feed: Feed, places: Ints | None = None) -> None:
        """A unit's pieces come back in the order of their `places`, or else as they were added."""
        self._file.write(bytes_of(feed.pieces))
        places = np.zeros_like(feed.units) if places is None else places
        self._added.append(np.array([feed.units, places, feed.lines, np.diff(offsets_of(feed.pieces))], np.int64))

    @cached_property
    def _index(self) -> tuple[Ints, Ints, Ints, Ints]:
        """The pieces in order, and their units in that order; then each piece's lines and size, as added."""
        self._file.flush()
        units, places, lines, sizes = np.concatenate(self._added, axis=1)
        order = np.lexsort((places, units))
        return order, units[order], lines, sizes

    def _extents(self, units: Ints) -> tuple[Ints, Ints]:
        shelved = self._index[1]
        return np.searchsorted(shelved, units), np.searchsorted(shelved, units, "right")

    def sizes(self, units: Ints) -> Ints:
        """The bytes that each of these units takes."""
        order, _, _, sizes = self._index
        (starts, stops), totals = self._extents(units), running_total(sizes[order])
        return totals[stops] - totals[starts]

    def feeds(self, units: Ints) -> Iterator[Feed]:
        """These units, which may repeat, numbered afresh from 0."""
        order, _, lines, sizes = self._index
        starts, stops = self._extents(units)
        pieces, numbers = order[ranges(starts, stops - starts)], np.repeat(np.arange(len(units)), stops - starts)
        if not len(pieces):
            return
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        shelved = binaries(running_total(sizes), mapped)
        for _, run in runs_of(running_total(sizes[pieces])[:-1] // CHUNK_BYTES):
            yield Feed(take(shelved, pieces[run]), lines[pieces[run]], numbers[run])
            mapped.madvise(mmap.MADV_DONTNEED)  # or a hot key would count against the auditor's memory
