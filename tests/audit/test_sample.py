"""The sample, held to what Rule 4 needs of it."""

import math
from bisect import bisect_right
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_amr.audit.sample import HEAVY_UNIT_BYTES, draw, shuffled_twice
from airflow_amr.model.value import value_digest
from airflow_amr.model.verdict import Policy
from airflow_amr.support.columns import BLOCK_LENGTH, Column


class Bounds(Column):
    def __init__(self, rows_of_units, heading=0):
        self.values = np.cumsum([heading, *rows_of_units])

    def __len__(self):
        return len(self.values)

    def block(self, index):
        return self.values[index * BLOCK_LENGTH : (index + 1) * BLOCK_LENGTH]

    def firsts(self):
        return self.values[::BLOCK_LENGTH]


def sample_of(bounds, size, seed="seed", stage="map"):
    return draw(seed, stage, size, len(bounds) - 1, int(bounds.values[-1]), [bounds])


def test_the_papers_figure():
    assert Policy(0.9999, 0.01).sample_size == 917


@given(st.floats(0.01, 0.999999), st.floats(0.002, 0.99))
def test_the_sample_size_is_the_least_that_keeps_the_promise(accountability, rate):
    size = Policy(accountability, rate).sample_size
    assert (1 - rate) ** size <= (1 - accountability) * (1 + 1e-9)
    assert (1 - rate) ** (size - 1) > (1 - accountability) * (1 - 1e-9)


@given(
    st.lists(st.sampled_from([0, 0, 1, 2, 40]), min_size=1, max_size=80),
    st.integers(0, 3),
    st.integers(1, 6),
    st.text(),
)
def test_the_draw_equals_a_plain_twin(rows_of_units, heading, size, seed):
    bounds, units = Bounds(rows_of_units, heading), len(rows_of_units)
    random, total = np.random.default_rng(int(value_digest((seed, "map")), 16)), int(bounds.values[-1])
    rows = random.choice(total, min(size, total), replace=False)
    scattered = {0, units - 1, *random.choice(units, min(size, units), replace=False)}
    scattered |= {bisect_right(bounds.values.tolist(), row) - 1 for row in rows if row >= heading}
    start = random.integers(max(units - size, 0) + 1)
    consecutive = list(range(units))[start : start + size]
    if len(scattered | {*consecutive}) > units / 2:
        scattered, consecutive = range(units), []
    sample = sample_of(bounds, size, seed)
    assert (sample.scattered.tolist(), sample.consecutive.tolist()) == (sorted(scattered), consecutive)


def test_units_that_claim_no_rows_are_drawn_evenly():
    """Or a cheat could hide what it dropped by saying that those units printed nothing."""
    draws, size, units = 2000, 10, 100
    counts = Counter(
        unit for seed in range(draws) for unit in sample_of(Bounds([0] * units), size, str(seed)).scattered
    )
    assert (counts.pop(0), counts.pop(units - 1), len(counts)) == (draws, draws, units - 2)
    expected = draws * size / units
    assert all(abs(count - expected) < 4.5 * math.sqrt(expected) for count in counts.values())


def test_rows_that_are_heaped_on_one_unit_are_found():
    rows = [1] * 100_000
    rows[70_001] += 2000
    assert all(70_001 in sample_of(Bounds(rows), 917, str(seed)).scattered for seed in range(5))


@pytest.mark.parametrize("other", [{"seed": "another"}, {"stage": "combine"}])
def test_only_the_same_seed_and_stage_draw_the_same_sample(other):
    bounds = Bounds([1] * 1000)
    assert np.array_equal(sample_of(bounds, 20).units, sample_of(bounds, 20).units)
    assert not np.array_equal(sample_of(bounds, 20).units, sample_of(bounds, 20, **other).units)


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(0, 2**32))
def test_the_shuffle_repeats_light_units_and_never_puts_one_after_itself(heavy, seed):
    units = np.arange(len(heavy)) * 3
    order = shuffled_twice(units, np.array(heavy) * HEAVY_UNIT_BYTES, seed).tolist()
    first, second = order[: len(units)], order[len(units) :]
    light = [unit for unit, is_heavy in zip(units, heavy, strict=True) if not is_heavy]
    assert sorted(first) == units.tolist()
    assert len(units) == 1 or first != units.tolist()
    assert sorted(second) == ([] if light == first[-1:] else light)
    assert all(np.diff(order))
