"""Works out, from what replays printed, which of a span's rows belong to which of its units. It runs nothing."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.storage.lines import Binaries, Ints, Lines, ranges, running_total, take, to_numpy


class Halves(NamedTuple):
    is_right: NDArray[np.bool_]
    """For each of the span's rows."""
    twin: Ints | None
    """If rows were matched by content: for each that both halves printed, the first row like it, and otherwise -1."""


def codes_of(values: Binaries) -> Ints:
    """Numbers that are equal where the values are, and count up from 0 in order of first appearance."""
    return to_numpy(pc.dictionary_encode(values).indices).astype(np.int64)


def first_of_each(codes: Ints) -> Ints:
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def add_up(whole: Lines, left: Lines, right: Lines, *, by_content: bool) -> Halves | None:
    """How the halves' rows make up the whole, if they do."""
    if len(left) + len(right) != len(whole):
        return None
    if not by_content and whole[: len(left)].equals(left) and whole[len(left) :].equals(right):
        return Halves(np.arange(len(whole)) >= len(left), None)
    codes, of_left, of_right = np.split(
        codes_of(pa.concat_arrays([whole, left, right])), [len(whole), len(whole) + len(left)]
    )
    counts = np.bincount(codes)
    in_left, in_right = (np.bincount(each, minlength=len(counts)) for each in (of_left, of_right))
    if not len(in_left) == len(in_right) == len(counts) or (in_left + in_right != counts).any():
        return None
    order, rank = np.argsort(codes, kind="stable"), np.empty_like(codes)
    rank[order] = np.arange(len(codes)) - running_total(counts)[codes[order]]
    in_both = (in_left > 0) & (in_right > 0)
    return Halves(rank >= in_left[codes], np.where(in_both[codes], first_of_each(codes)[codes], -1))


def between_dividers(runs: tuple[Lines, Lines], dividers: tuple[Lines, Lines], units: int) -> tuple[Ints, Lines] | None:
    """How many rows each unit printed, and all those rows, from two runs in which a divider followed every unit.

    The two dividers print equally many rows, but not the same ones. So the runs differ just where a divider spoke,
    even if other units print rows like its own.
    """
    if len(runs[0]) != len(runs[1]):
        return None
    marks, within = (np.flatnonzero(to_numpy(pc.not_equal(*pair))) for pair in (runs, dividers))
    if len(marks) != units * len(within):
        return None
    stops = marks[:: len(within)] - within[0]
    starts = np.append(0, stops + len(dividers[0]))
    counts = stops - starts[:-1]
    if starts[-1] != len(runs[0]) or counts.min() < 0:
        return None
    return counts, take(runs[0], ranges(starts[:-1], counts))
