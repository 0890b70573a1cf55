"""`-reducer aggregate`: the functions of Hadoop's `aggregate` package, each computed over many groups at once.

Each key is `Function:id`, and its line is the id and the function of its values.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.model.errors import ProgramError
from airflow_amr.runtime.builtins import FIELD_MARK
from airflow_amr.runtime.program.marks import MarkWriter
from airflow_amr.runtime.shuffle.java import as_valid_utf8, format_doubles, format_numbers
from airflow_amr.support.byte_strings import (
    Binaries,
    Ints,
    Lines,
    Separators,
    binaries,
    bytes_of,
    concatenate,
    cut_out,
    differs_from_previous,
    offsets_of,
    select,
    split_at_lf,
    take,
    to_numpy,
)
from airflow_amr.support.columns import run_starts


class _Summary(NamedTuple):
    reports: Binaries
    """One for each group."""
    last_values: Binaries
    """As few values as can stand for the last group, which the next batch may go on with."""


_Aggregator: TypeAlias = Callable[[Ints, Binaries], _Summary]
"""Takes each value's group, which ascend from 0 without gaps, and the values."""


def _fold_longs(operation: np.ufunc, groups: Ints, values: Binaries) -> _Summary:
    return _reported(format_numbers(operation.reduceat(_longs(values), run_starts(groups))))


def _sum_doubles(groups: Ints, values: Binaries) -> _Summary:
    pattern = r"\A[\x00- ]*(?P<number>[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|NaN|Infinity))[dDfF]?[\x00- ]*\z"
    # bincount adds from left to right, so a sum does not depend on where a batch ends.
    return _reported(format_doubles(np.bincount(groups, _numbers(values, pattern, pa.float64(), "a number"))))


def _fold_strings(operation: np.ufunc, groups: Ints, values: Binaries) -> _Summary:
    distinct = as_valid_utf8(values).dictionary_encode()
    # Java orders by UTF-16, in which U+E000 to U+FFFF come after the characters that take four bytes in UTF-8.
    codes = np.frombuffer(bytes_of(distinct.dictionary), np.uint8)
    comparable = binaries(offsets_of(distinct.dictionary), np.where(codes >> 1 == 0xEE >> 1, codes + 8, codes))
    order = to_numpy(pc.sort_indices(comparable))
    ranks = np.argsort(order)[to_numpy(distinct.indices)]
    return _reported(take(distinct.dictionary, order[operation.reduceat(ranks, run_starts(groups))]))


def _count_distinct(groups: Ints, values: Binaries) -> _Summary:
    owners, items, _ = _tally(groups, values, np.ones(len(groups), np.int64))
    return _Summary(format_numbers(np.bincount(owners)), items[np.searchsorted(owners, owners[-1]) :])


def _histogram(groups: Ints, values: Binaries) -> _Summary:
    """A value is `item` or `item<TAB>count`. The report describes the counts of the distinct items."""
    counted = select(to_numpy(pc.match_substring(values, b"\t")), values, concatenate(values, b"\t1"))
    names, weights = pc.extract_regex(counted, r"(?s)\A(?P<item>.*)\t(?P<count>.*)\z").flatten()
    owners, items, counts = _tally(groups, names, _longs(weights))
    last = np.searchsorted(owners, owners[-1])

    ordered, starts, sizes = counts[np.lexsort((counts, owners))], run_starts(owners), np.bincount(owners)
    means = np.add.reduceat(ordered, starts) / sizes
    deviations = np.sqrt(np.bincount(owners, (ordered - means[owners]) ** 2) / sizes)
    wholes = (sizes, ordered[starts], ordered[starts + sizes // 2], ordered[starts + sizes - 1])
    columns = [*map(format_numbers, wholes), format_doubles(means), format_doubles(deviations)]
    return _Summary(
        concatenate(*columns, separator=b"\t"), concatenate(items[last:], b"\t", format_numbers(counts[last:]))
    )


def _tally(groups: Ints, values: Binaries, weights: Ints) -> tuple[Ints, Binaries, Ints]:
    """Each group's distinct values, group after group: the group, the value, and its total weight."""
    distinct = as_valid_utf8(values).dictionary_encode()
    pairs, places = np.unique(groups * len(values) + to_numpy(distinct.indices), return_inverse=True)
    totals = np.zeros(len(pairs), np.int64)
    np.add.at(totals, places, weights)
    return pairs // len(values), take(distinct.dictionary, pairs % len(values)), totals


def _reported(reports: Binaries) -> _Summary:
    return _Summary(reports, reports[-1:])


def _longs(values: Binaries) -> Ints:
    return _numbers(values, r"\A\+?(?P<number>-?\d+)\z", pa.int64(), "a whole number of 64 bits with no spaces")


def _numbers(values: Binaries, pattern: str, kind: pa.DataType, expected: str) -> NDArray[Any]:
    found = pc.extract_regex(values, pattern)
    if not found.null_count:
        try:
            return to_numpy(found.field(0).cast(kind))
        except pa.ArrowInvalid:
            pass
    raise ProgramError(f"a value is not {expected}")


AGGREGATORS: dict[str, _Aggregator] = {
    "LongValueSum": partial(_fold_longs, np.add),
    "LongValueMax": partial(_fold_longs, np.maximum),
    "LongValueMin": partial(_fold_longs, np.minimum),
    "DoubleValueSum": _sum_doubles,
    "StringValueMax": partial(_fold_strings, np.maximum),
    "StringValueMin": partial(_fold_strings, np.minimum),
    "UniqValueCount": _count_distinct,
    "ValueHistogram": _histogram,
}

_BY_NAME = {name.lower().encode(): name for name in AGGREGATORS}


def aggregate(source: IO[bytes], sink: IO[bytes], marks: MarkWriter, batch_bytes: int = 1 << 21) -> None:
    """Like most reducers, this prints a group once it has read the first line of the next."""
    held, last_line = split_at_lf(b""), b""
    # Reading at least as much as is held keeps the time linear for a group with many distinct values.
    while data := source.read(max(batch_bytes, len(bytes_of(held)))) + source.readline():
        carried = len(held)
        groups, output, held = _summarise(split_at_lf(b"".join([bytes_of(held), data])))
        sink.write(bytes_of(output[:-1]))
        offsets, last_line = offsets_of(output), output[-1].as_py()
        marks.lines_read(offsets[np.append(0, groups[:-1])[carried:]], int(offsets[-2]))
    sink.write(last_line)
    marks.lines_read(np.zeros(1, np.int64), len(last_line))
    marks.close()


def _summarise(lines: Lines) -> tuple[Ints, Lines, Lines]:
    """Each line's group, each group's output, and input lines that can stand for the last group."""
    separators = Separators(lines, FIELD_MARK)
    key_ends = separators.nth(1)
    keys = cut_out(lines, separators.starts, key_ends)
    values = cut_out(lines, key_ends + len(FIELD_MARK), separators.ends - 1)
    begins_group = differs_from_previous(keys, None)
    groups, starts = np.cumsum(begins_group) - 1, np.append(np.flatnonzero(begins_group), len(lines))
    functions, ids = _split_keys(take(keys, starts[:-1]))

    # Sorted keys keep each function's groups together, so this loops a few times in a task.
    reports, changes = [], np.flatnonzero(differs_from_previous(functions, None)).tolist()
    for first, end in zip(changes, [*changes[1:], len(functions)], strict=True):
        name, rows = _BY_NAME.get(functions[first].as_py().lower()), slice(starts[first], starts[end])
        if name is None:
            raise ProgramError(f"a key names none of the functions {', '.join(AGGREGATORS)}")
        try:
            summary = AGGREGATORS[name](groups[rows] - first, values[rows])
        except ProgramError as error:
            raise ProgramError(f"for {name}, {error}") from None
        reports.append(summary.reports)
    output = concatenate(as_valid_utf8(ids), FIELD_MARK, pa.concat_arrays(reports), b"\n")
    return groups, output, concatenate(keys[-1].as_py() + FIELD_MARK, summary.last_values, b"\n")


def _split_keys(keys: Binaries) -> tuple[Binaries, Binaries]:
    if not to_numpy(pc.match_substring(keys, b":")).all():
        raise ProgramError("a key is not of the form Function:id")
    colons = Separators(keys, b":")
    return cut_out(keys, colons.starts, colons.nth(1)), cut_out(keys, colons.nth(1) + 1, colons.ends)


if __name__ == "__main__":
    try:
        aggregate(sys.stdin.buffer, sys.stdout.buffer, MarkWriter())
    except ProgramError as error:
        sys.exit(f"aggregate: {error}. Check what the mapper prints.")
