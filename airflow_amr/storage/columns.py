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

from airflow_amr.storage.lines import Ints

BLOCK_LENGTH = 1 << 16
_IN_MEMORY_BYTES = 1 << 26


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
        for index, run in runs_of(positions // BLOCK_LENGTH):
            values[run] = self.block(index)[positions[run] - index * BLOCK_LENGTH]
        return values

    def search(self, values: Ints, side: Literal["left", "right"]) -> Ints:
        """`numpy.searchsorted`, where neither the column nor the values descend."""
        positions = np.zeros(len(values), np.int64)
        for index, run in runs_of(np.searchsorted(self.firsts(), values, side) - 1):
            if index >= 0:
                positions[run] = index * BLOCK_LENGTH + np.searchsorted(self.block(index), values[run], side)
        return positions

    def ascends(self) -> bool:
        """Whether no value is negative or less than the one before."""
        last = 0
        for block in self.blocks():
            if block[0] < last or (block[1:] < block[:-1]).any():
                return False
            last = block[-1]
        return True


class FileColumn(Column):
    """Little-endian 64-bit integers in a local file, which it can append to."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND)
        self._length = os.fstat(self._descriptor).st_size // 8
        self._firsts = np.empty(0, np.int64)

    @classmethod
    def empty(cls, folder: Path) -> "FileColumn":
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            return cls(Path(file.name))

    def __del__(self) -> None:
        if hasattr(self, "_descriptor"):
            os.close(self._descriptor)

    def __len__(self) -> int:
        return self._length

    def append(self, values: NDArray[Any] | list[int]) -> None:
        with open(self._descriptor, "ab", closefd=False) as stream:
            stream.write(np.ascontiguousarray(values, "<i8").data)
        self._length += len(values)

    def block(self, index: int) -> Ints:
        return np.frombuffer(os.pread(self._descriptor, BLOCK_LENGTH * 8, index * BLOCK_LENGTH * 8), "<i8")

    def firsts(self) -> Ints:
        starts = range(0, self._length, BLOCK_LENGTH)
        if len(self._firsts) != len(starts):
            self._firsts = np.frombuffer(b"".join(os.pread(self._descriptor, 8, start * 8) for start in starts), "<i8")
        return self._firsts


def run_starts(values: NDArray[Any]) -> Ints:
    """Where each run of equal values begins."""
    begins = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=begins[1:])
    return np.flatnonzero(begins)


def runs_of(values: Ints) -> Iterator[tuple[int, slice]]:
    """Each run of equal values, with where it stands. For values that form few runs."""
    for start, stop in pairwise([*run_starts(values).tolist(), len(values)]):
        yield int(values[start]), slice(start, stop)


def scratch_zeros(folder: Path, length: int, dtype: DTypeLike) -> NDArray[Any]:
    """An array for random access, backed by a file if it is large."""
    if length * np.dtype(dtype).itemsize <= _IN_MEMORY_BYTES:
        return np.zeros(length, dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=length)
