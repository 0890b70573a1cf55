"""Ways to falsify a stage's rows or spans. Each keeps the files well formed where it can, as a careful cheat would."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
from numpy.random import Generator

from airflow_amr.runtime.drill.output import Output
from airflow_amr.runtime.ordering import differs_from_previous, stable_order
from airflow_amr.storage.lines import Ints, binaries, bytes_of, offsets_of, take

Tampering = Callable[[Output, float, Generator], Output]
"""Takes an output that has rows, and the share of them to tamper with."""


def _some(count: int, rate: float, random: Generator) -> Ints:
    return np.sort(random.choice(count, math.ceil(count * rate), replace=False))


def _alter(output: Output, rows: Ints) -> Output:
    # A count stays a number, so that the next stage takes it without complaint.
    return output.with_values(rows, pc.binary_replace_slice(take(output.values, rows), -1, -1, b"0"))


def drop(output: Output, rate: float, random: Generator) -> Output:
    return output.with_copies(_some(len(output), rate, random), 0)


def alter(output: Output, rate: float, random: Generator) -> Output:
    return _alter(output, _some(len(output), rate, random))


def invent(output: Output, rate: float, random: Generator) -> Output:
    rows = _some(len(output), rate, random)
    return _alter(output.with_copies(rows, 2), rows + np.arange(len(rows)) + 1)


def duplicate(output: Output, rate: float, random: Generator) -> Output:
    return output.with_copies(_some(len(output), rate, random), 2)


def burst(output: Output, rate: float, random: Generator) -> Output:
    length = math.ceil(len(output) * rate)
    return output.with_copies(random.integers(len(output) - length + 1) + np.arange(length), 0)


def reorder(output: Output, rate: float, random: Generator) -> Output:
    order = stable_order(output.keys)
    swappable = ~differs_from_previous(take(output.keys, order)) & differs_from_previous(take(output.values, order))
    later = np.flatnonzero(swappable)[::2]  # no row is in two swaps
    later = later[_some(len(later), rate, random)]
    return output.with_values(
        order[np.append(later - 1, later)], take(output.values, order[np.append(later, later - 1)])
    )


def wrong_partition(output: Output, rate: float, random: Generator) -> Output:
    partitions = output.partitions.copy()
    partitions[_some(len(output), rate, random)] += 1
    return replace(output, partitions=partitions % output.job.recipe.reducers)


def false_spans(output: Output, rate: float, random: Generator) -> Output:
    """Some units are said to have printed what the next one did."""
    falsified = {reading: bounds.copy() for reading, bounds in output.bounds.items()}
    for bounds in falsified.values():
        units = _some(max(len(bounds) - 2, 0), rate, random) + 1
        bounds[units] = bounds[units + 1]
    return replace(output, bounds=falsified)


def wide_span(output: Output, rate: float, random: Generator) -> Output:
    return replace(alter(output, rate, random), bounds={})


def silent_end(output: Output, rate: float, random: Generator) -> Output:
    last_span = max((int(bounds[-2]) for bounds in output.bounds.values() if len(bounds) > 1), default=len(output))
    return output.with_copies(np.arange(min(last_span, len(output) - 1), len(output)), 0)


def flip_bit(output: Output, rate: float, random: Generator) -> Output:
    offsets, data = offsets_of(output.values), bytearray(bytes_of(output.values))
    filled = np.flatnonzero(np.diff(offsets) > 1)
    if not len(filled):
        return output
    data[offsets[random.choice(filled) + 1] - 2] ^= 1
    return replace(output, values=binaries(offsets, data))


TAMPERINGS: dict[str, Tampering] = {
    "drop": drop,
    "alter": alter,
    "invent": invent,
    "duplicate": duplicate,
    "burst": burst,
    "reorder": reorder,
    "wrong-partition": wrong_partition,
    "false-spans": false_spans,
    "wide-span": wide_span,
    "silent-end": silent_end,
    "cheating-combiner": alter,
    "forged-receipt": alter,
    "collude": alter,
    "flip-bit": flip_bit,
}
