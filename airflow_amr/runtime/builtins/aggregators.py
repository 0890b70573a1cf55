"""The functions of Hadoop's `aggregate` package, each over many groups at once."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.model.errors import ProgramError
from airflow_amr.runtime.fields import concatenate, select
from airflow_amr.runtime.java_text import as_valid_utf8, format_doubles, format_numbers
from airflow_amr.storage.columns import run_starts
from airflow_amr.storage.lines import Binaries, Ints, binaries, bytes_of, offsets_of, take, to_numpy


class Summary(NamedTuple):
    reports: Binaries
    """One for each group."""
    last_values: Binaries
    """As few values as can stand for the last group, which the next batch may go on with."""


Aggregator: TypeAlias = Callable[[Ints, Binaries], Summary]
"""Takes each value's group, which ascend from 0 without gaps, and the values."""


def _fold_longs(operation: np.ufunc, groups: Ints, values: Binaries) -> Summary:
    return _reported(format_numbers(operation.reduceat(_longs(values), run_starts(groups))))


def _sum_doubles(groups: Ints, values: Binaries) -> Summary:
    pattern = r"\A[\x00- ]*(?P<number>[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|NaN|Infinity))[dDfF]?[\x00- ]*\z"
    # bincount adds from left to right, so a sum does not depend on where a batch ends.
    return _reported(format_doubles(np.bincount(groups, _numbers(values, pattern, pa.float64(), "a number"))))


def _fold_strings(operation: np.ufunc, groups: Ints, values: Binaries) -> Summary:
    distinct = as_valid_utf8(values).dictionary_encode()
    # Java orders by UTF-16, in which U+E000 to U+FFFF come after the characters that take four bytes in UTF-8.
    codes = np.frombuffer(bytes_of(distinct.dictionary), np.uint8)
    comparable = binaries(offsets_of(distinct.dictionary), np.where(codes >> 1 == 0xEE >> 1, codes + 8, codes))
    order = to_numpy(pc.sort_indices(comparable))
    ranks = np.argsort(order)[to_numpy(distinct.indices)]
    return _reported(take(distinct.dictionary, order[operation.reduceat(ranks, run_starts(groups))]))


def _count_distinct(groups: Ints, values: Binaries) -> Summary:
    owners, items, _ = _tally(groups, values, np.ones(len(groups), np.int64))
    return Summary(format_numbers(np.bincount(owners)), items[np.searchsorted(owners, owners[-1]) :])


def _histogram(groups: Ints, values: Binaries) -> Summary:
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
    return Summary(
        concatenate(*columns, separator=b"\t"), concatenate(items[last:], b"\t", format_numbers(counts[last:]))
    )


def _tally(groups: Ints, values: Binaries, weights: Ints) -> tuple[Ints, Binaries, Ints]:
    """Each group's distinct values, group after group: the group, the value, and its total weight."""
    distinct = as_valid_utf8(values).dictionary_encode()
    pairs, places = np.unique(groups * len(values) + to_numpy(distinct.indices), return_inverse=True)
    totals = np.zeros(len(pairs), np.int64)
    np.add.at(totals, places, weights)
    return pairs // len(values), take(distinct.dictionary, pairs % len(values)), totals


def _reported(reports: Binaries) -> Summary:
    return Summary(reports, reports[-1:])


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


AGGREGATORS: dict[str, Aggregator] = {
    "LongValueSum": partial(_fold_longs, np.add),
    "LongValueMax": partial(_fold_longs, np.maximum),
    "LongValueMin": partial(_fold_longs, np.minimum),
    "DoubleValueSum": _sum_doubles,
    "StringValueMax": partial(_fold_strings, np.maximum),
    "StringValueMin": partial(_fold_strings, np.minimum),
    "UniqValueCount": _count_distinct,
    "ValueHistogram": _histogram,
}
