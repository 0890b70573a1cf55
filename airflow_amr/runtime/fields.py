"""Finding, cutting out and joining parts of byte strings. Positions count from the start of `bytes_of(array)`."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.storage.lines import Binaries, Ints, binaries, bytes_of, offsets_of, scalar, take, to_arrow


class Separators:
    """Every place where `separator` begins within an element, overlapping ones included."""

    def __init__(self, array: Binaries, separator: bytes) -> None:
        data, offsets = np.frombuffer(bytes_of(array), np.uint8), offsets_of(array)
        found = np.flatnonzero(data[: max(len(data) - len(separator) + 1, 0)] == separator[0])
        for index, code in enumerate(separator[1:], 1):
            found = found[data[found + index] == code]
        self.starts, self.ends = offsets[:-1], offsets[1:]
        self._width = len(separator)
        self._found = found

    def nth(self, count: int) -> Ints:
        """Where each element's `count`th separator begins, or its end if it has fewer."""
        if count == 1 and self._one_in_each():
            return self._found
        return self._within(self._first + (count - 1))

    def nth_apart(self, count: int) -> Ints:
        """Like `nth`, not counting a separator that overlaps the one before."""
        if self._width == 1:
            return self.nth(count)
        positions = self.nth(1)
        for _ in range(count - 1):
            positions = self._within(np.searchsorted(self._found, positions + self._width))
        return positions

    def _one_in_each(self) -> bool:
        """The usual case, which needs no search."""
        found, last_places = self._found, self.ends - self._width
        return len(found) == len(self.starts) and bool(((found >= self.starts) & (found <= last_places)).all())

    @cached_property
    def _first(self) -> Ints:
        return np.searchsorted(self._found, self.starts)

    def _within(self, indices: Ints) -> Ints:
        positions = np.append(self._found, self.ends[-1:]).take(indices, mode="clip")
        return np.where(positions + self._width <= self.ends, positions, self.ends)


def cut_out(array: Binaries, starts: Ints, ends: Ints) -> Binaries:
    """One range from within each element."""
    bounds = np.zeros(2 * len(array) + 1, np.int64)
    bounds[1::2], bounds[2::2] = starts, ends
    return take(binaries(bounds, bytes_of(array)), np.arange(1, len(bounds), 2))


def concatenate(*columns: Binaries | bytes, separator: bytes = b"") -> Binaries:
    parts = (scalar(column) if isinstance(column, bytes) else column for column in columns)
    return pc.binary_join_element_wise(*parts, scalar(separator))


def select(mask: NDArray[np.bool_], chosen: Binaries | pa.Scalar, otherwise: Binaries | pa.Scalar) -> Binaries:
    return pc.if_else(to_arrow(mask.view(np.uint8)).cast(pa.bool_()), chosen, otherwise)


def sizes_of(array: Binaries) -> Ints:
    return np.diff(offsets_of(array))
