"""Step 3: choose what to replay. The choice depends on nothing but a secret seed and the attempt's pinned claims."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from airflow_amr.model.value import Stage, value_digest
from airflow_amr.storage.columns import Column
from airflow_amr.storage.lines import Ints

HEAVY_UNIT_BYTES = 1 << 16


class Sample(NamedTuple):
    scattered: Ints
    """Ascending, with the first and the last unit."""
    consecutive: Ints
    """Empty if `scattered` is every unit."""
    shuffle_seed: int

    @property
    def units(self) -> Ints:
        return np.union1d(self.scattered, self.consecutive)


def draw(seed: str, stage: Stage, size: int, units: int, rows: int, readings: Iterable[Column]) -> Sample:
    """`size` units, which find dropped output, and the units of `size` rows, which find invented output.

    Where that comes to most of the task, the sample is all of it.
    """
    random = np.random.default_rng(int(value_digest((seed, stage)), 16))
    drawn_rows = np.sort(random.choice(rows, min(size, rows), replace=False))
    chosen = [random.choice(units, min(size, units), replace=False), np.array([0, units - 1])]
    chosen += [bounds.search(drawn_rows, "right") - 1 for bounds in readings]
    scattered = np.unique(np.concatenate(chosen))
    start = int(random.integers(max(units - size, 0) + 1))
    sample = Sample(scattered[scattered >= 0], np.arange(start, min(start + size, units)), int(random.integers(2**63)))
    if 2 * len(sample.units) > units:
        return Sample(np.arange(units), np.arange(0), sample.shuffle_seed)
    return sample


def shuffled_twice(units: Ints, sizes: Ints, seed: int) -> Ints:
    """The units in a secret order and then in another, which shows a program that keeps state between them.

    Light units show that as well as heavy ones, so a heavy one comes only once. No unit follows itself, as a reducer
    would take the two for one group.
    """
    random = np.random.default_rng(seed)
    first, second = random.permutation(units), random.permutation(units[sizes < HEAVY_UNIT_BYTES])
    if np.array_equal(first, units):
        first = first[::-1]
    if len(second) and second[0] == first[-1]:
        second = np.roll(second, -1) if len(second) > 1 else second[:0]
    return np.concatenate([first, second])
