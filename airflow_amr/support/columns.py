"""Columns of integers that may be too long for memory, read a block at a time."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from airflow_amr.support.byte_strings import Ints

BLOCK_LENGTH = 1 << 16
_IN_MEMORY_BYTES, _COLUMN_IN_MEMORY_BYTES = 1 << 26, 1 << 24


class Column(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def block(self, index: int) -> Ints: ...

    @abstractmethod
    def firsts(self) -> Ints:
        """The first value of each block."""

    def blocks(self) -> Iterator[Ints]:
        return (self.block(index) for index in range(-(-len(self) // BLOCK_LENGTH)))

    def read(self) -> Ints:
        return np.concatenate([np.empty(0, np.int64), *self.blocks()])

    def __getitem__(self, position: int) -> int:
        index, within = divmod(position % len(self), BLOCK_LENGTH)
        return int(self.block(index)[within])

    def take(self, positions: Ints) -> Ints:
        """The values at positions that do not descend."""
        values = np.empty(len(positions), np.int64)
        for index, run in blocks_in(positions, BLOCK_LENGTH):
            values[run] = self.block(index)[positions[run] - index * BLOCK_LENGTH]
        return values

    def search(self, values: Ints, side: Literal["left", "right"]) -> Ints:
        """`numpy.searchsorted`, where neither the column nor the values descend."""
        positions = np.zeros(len(values), np.int64)
        starts = np.searchsorted(values, self.firsts(), "left" if side == "right" else "right")
        for index, run in _filled(np.append(starts, len(values))):
            positions[run] = index * BLOCK_LENGTH + _ranks(self.block(index), values[run], side)
        return positions

    def ascends(self) -> bool:
        """Whether no value is negative or less than the one before."""
        last = 0
        for block in self.blocks():
            if block[0] < last or (block[1:] < block[:-1]).any():
                return False
            last = block[-1]
        return True


class ScratchColumn(Column):
    """Keeps the steps between neighbours, which mostly fit in a byte: in memory, and past a limit in a file."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.SpooledTemporaryFile(_COLUMN_IN_MEMORY_BYTES, dir=str(folder))  # noqa: SIM115
        self._places: list[tuple[int, np.dtype[Any]]] = []
        self._firsts: list[int] = []
        self._last, self._length = np.empty(0, np.int64), 0

    def __del__(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return self._length

    def append(self, values: NDArray[Any] | list[int]) -> None:
        while len(values):
            if not (used := self._length % BLOCK_LENGTH):
                self._put_away(self._last)
                self._last = np.empty(BLOCK_LENGTH, np.int64)
                self._firsts.append(values[0])
            count = min(BLOCK_LENGTH - used, len(values))
            self._last[used : used + count], values = values[:count], values[count:]
            self._length += count

    def _put_away(self, block: Ints) -> None:
        if len(block):
            steps = block[1:] - block[:-1]
            self._places.append((self._file.seek(0, os.SEEK_END), kind := narrowest(steps)))
            self._file.write(steps.astype(kind).data)

    def block(self, index: int) -> Ints:
        if index == len(self._places):
            return self._last[: self._length - index * BLOCK_LENGTH]
        (offset, kind), block = self._places[index], np.empty(BLOCK_LENGTH, np.int64)
        self._file.seek(offset)
        block[0], block[1:] = self._firsts[index], np.frombuffer(self._file.read(block[1:].size * kind.itemsize), kind)
        return np.cumsum(block, out=block)

    def firsts(self) -> Ints:
        return np.array(self._firsts, np.int64)


class FileColumn(Column):
    """Little-endian 64-bit integers in a local file."""

    def __init__(self, path: Path) -> None:
        self._path, self._length = path, path.stat().st_size // 8

    def __len__(self) -> int:
        return self._length

    def block(self, index: int) -> Ints:
        return np.fromfile(self._path, "<i8", BLOCK_LENGTH, offset=index * BLOCK_LENGTH * 8)

    def firsts(self) -> Ints:
        return np.array([block[0] for block in self.blocks()], np.int64)


def narrowest(values: Ints) -> np.dtype[Any]:
    """The least signed type that holds them."""
    return np.min_scalar_type(min(int(values.min()), ~int(values.max()), -1)).newbyteorder("<")


def _ranks(block: Ints, values: Ints, side: Literal["left", "right"]) -> Ints:
    if 4 * len(values) < len(block) or side == "left":
        return np.searchsorted(block, values, side)
    # A stable sort merges the two, in a third of the time that so many searches take.
    merged = np.argsort(np.concatenate([block, values]), kind="stable")
    return np.flatnonzero(merged >= len(block)) - np.arange(len(values))


def run_starts(values: NDArray[Any]) -> Ints:
    """Where each run of equal values begins."""
    begins = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=begins[1:])
    return np.flatnonzero(begins)


def runs_of(values: Ints) -> Iterator[tuple[int, slice]]:
    """Each run of equal values, with where it stands. For values that form few runs."""
    for start, stop in pairwise([*run_starts(values).tolist(), len(values)]):
        yield int(values[start]), slice(start, stop)


def blocks_in(values: Ints, size: int) -> Iterator[tuple[int, slice]]:
    """`runs_of(values // size)`, for values that do not descend, without looking at each."""
    if not len(values):
        return
    first, last = int(values[0]) // size, int(values[-1]) // size
    for index, run in _filled(np.searchsorted(values, np.arange(first, last + 2) * size)):
        yield first + index, run


def _filled(edges: Ints) -> Iterator[tuple[int, slice]]:
    return ((index, slice(edges[index], edges[index + 1])) for index in np.flatnonzero(np.diff(edges)).tolist())


def scratch_zeros(folder: Path, length: int, dtype: DTypeLike) -> NDArray[Any]:
    """An array for random access, backed by a file if it is large."""
    if length * np.dtype(dtype).itemsize <= _IN_MEMORY_BYTES:
        return np.zeros(length, dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=length)
