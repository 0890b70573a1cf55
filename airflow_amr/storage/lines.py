"""Lines in bulk, cut by Hadoop's rule: LF, CRLF and a lone CR each end one."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.model.errors import UsageError

Ints: TypeAlias = NDArray[np.int64]
Bytes: TypeAlias = bytes | bytearray | memoryview
Binaries: TypeAlias = pa.LargeBinaryArray
Lines: TypeAlias = pa.LargeBinaryArray
"""Each element ends in LF, so the array's data is exactly what a program reads."""

LF, CR = 10, 13
MAX_LINE_BYTES = 256 << 20


def binaries(offsets: Ints, data: Any) -> Binaries:
    """View `data` as elements that begin at `offsets`, whose last is the end. Nothing is copied."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def offsets_of(array: Binaries) -> Ints:
    """Where each element begins within `bytes_of(array)`, then where the last one ends."""
    offsets = _raw_offsets(array)
    return offsets - offsets[0] if offsets[0] else offsets


def bytes_of(array: Binaries) -> memoryview:
    offsets = _raw_offsets(array)
    return memoryview(array.buffers()[2] or b"").cast("B")[offsets[0] : offsets[-1]]


def _raw_offsets(array: Binaries) -> Ints:
    if not len(array):
        return np.zeros(1, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)


def to_arrow(numbers: NDArray[Any]) -> pa.Array:
    """Like `pa.array`, which would import pandas, where that is installed, in every task's process."""
    numbers = np.ascontiguousarray(numbers)
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, pa.py_buffer(numbers)])


def to_numpy(array: pa.Array) -> NDArray[Any]:
    """Like `Array.to_numpy`, for numbers and booleans without nulls, and without importing pandas."""
    if array.type == pa.bool_():
        return np.from_dlpack(array.cast(pa.uint8())).view(np.bool_)
    return np.from_dlpack(array)


def scalar(data: bytes) -> pa.Scalar:
    return binaries(np.array([0, len(data)]), data)[0]


def take(array: pa.Array, indices: NDArray[Any]) -> pa.Array:
    return array.take(to_arrow(indices))


def concatenated(arrays: Iterable[Binaries]) -> Binaries:
    return pa.concat_arrays([binaries(np.zeros(1, np.int64), b""), *arrays])


def join(left: Binaries, separator: bytes, right: Binaries) -> Binaries:
    return pc.binary_join_element_wise(left, right, scalar(separator))


def running_total(sizes: NDArray[Any]) -> Ints:
    """0, then the cumulative sums: the offsets of things that have these sizes."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """The concatenation of `range(start, start + length)` for each pair."""
    offsets = running_total(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def find_byte(codes: NDArray[np.uint8], code: int) -> Ints:
    is_code = codes == code
    # Where no two lie within the same eight bytes, an eighth as many bits are quicker to search.
    bits = np.packbits(is_code, bitorder="little")
    if (bits & (bits - 1)).any():
        return np.flatnonzero(is_code)
    places = np.flatnonzero(bits != 0)
    return places * 8 + np.bitwise_count(bits[places] - 1)


def repeated_value(data: Bytes, count: int) -> bytes | None:
    """The line of which `data` is `count` copies, if it is. Jobs that count things print the same value throughout."""
    line = bytes(data[: len(data) // count])
    is_one_line = line.find(b"\n") == len(line) - 1 >= 0
    return line if is_one_line and data[-len(line) :] == line and line * count == bytes(data) else None


def split_at_lf(data: Bytes) -> Lines:
    """Cut bytes in which only LF ends a line. Anything after the last LF is left out."""
    ends = find_byte(np.frombuffer(data, np.uint8), LF)
    offsets = np.zeros(len(ends) + 1, np.int64)
    np.add(ends, 1, out=offsets[1:])
    return binaries(offsets, data)


def cut_lines(data: bytes) -> tuple[Lines, Ints]:
    """The lines of `data`, and where each began in it, then its length. An unterminated last line counts."""
    size = len(data)
    if data and data[-1] not in (LF, CR):
        data += b"\n"
    if b"\r" in data:
        codes = np.frombuffer(data, np.uint8)
        is_lf = codes == LF
        is_end = is_lf | ((codes == CR) & ~np.append(is_lf[1:], False))
        offsets = np.append(0, np.flatnonzero(is_end) + 1)
        lines = split_at_lf(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
    else:
        lines = split_at_lf(data)
        offsets = offsets_of(lines)
    return lines, offsets if size == len(data) else np.minimum(offsets, size)


def whole_lines(chunks: Iterable[bytes], source: str) -> Iterator[bytes]:
    """Regroup `chunks` so that no line, and no CRLF, is divided between two."""
    held: list[Bytes] = []
    held_size = 0
    for chunk in chunks:
        end = chunk.rfind(b"\n") + 1
        # A CR that ends the chunk may be half of a CRLF.
        end = max(end, chunk.rfind(b"\r", end, -1) + 1)
        if end:
            yield b"".join([*held, memoryview(chunk)[:end]])
            held, held_size = [], 0
        held.append(chunk[end:])
        held_size += len(chunk) - end
        if held_size > MAX_LINE_BYTES:
            raise UsageError(
                f"A line of {source} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
                "Check that it is text with line ends, or break the line up."
            )
    if held_size:
        yield b"".join(held)
