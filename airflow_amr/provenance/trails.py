"""Reads the trails that `capture` describes: between a stage's units and rows, and between groups and map output."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from airflow_amr.model.errors import DamagedError
from airflow_amr.model.value import Blob, digest_of
from airflow_amr.provenance.packed import ENDING, PackedFile
from airflow_amr.provenance.runs import Runs
from airflow_amr.storage import columns
from airflow_amr.storage.columns import Column, runs_of
from airflow_amr.storage.filesystems import LOCAL, Storage
from airflow_amr.storage.lines import Ints, running_total

Trail = dict[str, Column]
_READ_WHOLE_BYTES = 1 << 18
_END_ENTRIES, _END_ROWS = 4, 8


class HeldFile(PackedFile):
    """A packed file that is in memory."""

    def __init__(self, url: str, data: bytes) -> None:
        self._data = data
        super().__init__(LOCAL, url, len(data))

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


def open_trail(storage: Storage, folder: str, blob: Blob) -> Trail:
    """A large file is checked block by block as it is read. Any other is read whole, and held to its digest."""
    url = f"{folder}/{blob.digest}"
    try:
        with storage.open_read(url) as stream:
            if blob.size > _READ_WHOLE_BYTES:
                stream.seek(blob.size - len(ENDING))
                if stream.read(len(ENDING)) == ENDING:
                    return PackedFile(storage, url, blob.size).columns
                stream.seek(0)
            data = stream.read(blob.size)
    except FileNotFoundError:
        raise DamagedError(f"{url} is missing", url) from None
    if digest_of(data) != blob.digest:
        raise DamagedError(f"{url} does not match its digest", url)
    return HeldFile(url, data).columns


def values_at(column: Column, positions: Runs) -> Runs:
    """Negative values stand for none."""
    found = (column.take(chunk) for chunk in positions.chunks())
    return Runs.union(Runs.of(values[values >= 0]) for values in found)


def positions_of(column: Column, values: Runs) -> Runs:
    low, high = values.starts[0], values.stops[-1]
    found, start = [np.empty(0, np.int64)], 0
    for block in column.blocks():
        near = np.flatnonzero((block >= low) & (block < high))
        found.append(near[values.holds(block[near])] + start)
        start += len(block)
    return Runs.of(np.concatenate(found))


def units_that_printed(bounds: Column, rows: Runs) -> Runs:
    """Rows that were printed before any unit was read have no source."""
    found = (bounds.search(chunk, "right") - 1 for chunk in rows.chunks())
    return Runs.union(Runs.of(units[units >= 0]) for units in found)


def rows_printed_by(bounds: Column, units: Runs) -> Runs:
    return Runs.covering(bounds.take(units.starts), bounds.take(units.stops))


class Merge:
    """The input of a combiner or reducer. A row's address is its place in all the merged segments, end to end."""

    def __init__(self, trail: Trail, origins: int) -> None:
        self._trail, self._origins = trail, origins

    @cached_property
    def _checkpoints(self) -> Ints:
        """The address of each origin's next row, at the start of each block of entries and at the end."""
        sums = self._trail["checkpoint"].read().reshape(-1, self._origins)
        return sums + running_total(sums[-1])[:-1]

    @cached_property
    def edges(self) -> Ints:
        """The address of each origin's first row, then the number of rows."""
        return np.append(0, self._checkpoints[-1])

    def _entries(self, block: int) -> tuple[Ints, Ints]:
        """The addresses at which a block's entries start and stop."""
        origins, rows = self._trail["origin"].block(block), self._trail["rows"].block(block)
        order = np.argsort(origins.astype(np.min_scalar_type(self._origins)), kind="stable")
        first, after = self._checkpoints[block : block + 2]
        starts = np.empty_like(rows)
        starts[order] = running_total(rows[order])[:-1]
        starts += (first - running_total(after - first)[:-1])[origins]
        return starts, starts + rows

    def rows_in(self, groups: Runs) -> Runs:
        column = self._trail["group"]
        entries = Runs.covering(column.search(groups.starts, "left"), column.search(groups.stops, "left"))
        if len(entries) == len(column):
            return Runs.between(0, self.edges[-1])
        return Runs.union(Runs.covering(*extents) for extents in self._extents(entries))

    def ends_of(self, groups: Runs) -> Runs:
        """The rows of these groups, but of a large one only a few dozen, from its start and its end."""
        column, numbers = self._trail["group"], groups.numbers()
        entries = _ends(column.search(numbers, "left"), column.search(numbers, "right"), _END_ENTRIES)
        return Runs.union(_ends(*extents, _END_ROWS) for extents in self._extents(entries))

    def _extents(self, entries: Runs) -> Iterator[tuple[Ints, Ints]]:
        for chunk in entries.chunks():
            for block, run in runs_of(chunk // columns.BLOCK_LENGTH):
                (starts, stops), chosen = self._entries(block), chunk[run] % columns.BLOCK_LENGTH
                yield starts[chosen], stops[chosen]

    def groups_of(self, addresses: Runs) -> Runs:
        blocks = np.flatnonzero(addresses.touches(self._checkpoints[:-1], self._checkpoints[1:]).any(axis=1))
        return Runs.union(
            Runs.of(self._trail["group"].block(block)[addresses.touches(*self._entries(block))])
            for block in blocks.tolist()
        )


def _ends(starts: Ints, stops: Ints, size: int) -> Runs:
    heads, tails = np.minimum(starts + size, stops), np.maximum(stops - size, starts)
    return Runs.covering(np.append(starts, tails), np.append(heads, stops))
