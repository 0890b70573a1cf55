import numpy as np
import pytest

from airflow_amr.support import columns
from airflow_amr.support.columns import BLOCK_LENGTH, ScratchColumn
from tests.provenance.support import packed


@pytest.mark.parametrize("length", [0, 1, BLOCK_LENGTH, 3 * BLOCK_LENGTH + 5])
@pytest.mark.parametrize("largest", [1, 4, 1 << 20, 1 << 62])
def test_columns_take_and_search_as_numpy_does(tmp_path, length, largest):
    draw = np.random.default_rng(length + largest)
    values = np.sort(draw.integers(largest, size=length))
    scratch = ScratchColumn(tmp_path)
    for piece in np.array_split(values, 5):
        scratch.append(piece)
    positions = np.sort(draw.integers(max(length, 1), size=min(length, 500)))
    wanted = np.sort(np.concatenate([values[positions], [-1, largest], draw.integers(largest, size=50)]))
    for column in (scratch, packed(tmp_path, only=np.array_split(values, 7))["only"]):
        assert np.array_equal(column.read(), values)
        assert column.ascends()
        assert np.array_equal(column.take(positions), values[positions])
        for side in ("left", "right"):
            for sought in (wanted, values, values + 1):
                assert np.array_equal(column.search(sought, side), np.searchsorted(values, sought, side))


@pytest.mark.parametrize("step", [127, 128, -128, -129, 2**15, -(2**15) - 1, 2**31, 2**63 - 1, -(2**63)])
def test_a_step_at_the_edge_of_a_width_survives_a_spill(tmp_path, monkeypatch, step):
    monkeypatch.setattr(columns, "_COLUMN_IN_MEMORY_BYTES", 100)
    values = np.zeros(2 * BLOCK_LENGTH + 1, np.int64)
    values[5:] = step
    (column := ScratchColumn(tmp_path)).append(values)
    assert np.array_equal(column.read(), values)


def test_a_descent_between_blocks_is_seen(tmp_path):
    column = ScratchColumn(tmp_path)
    column.append(np.append(np.arange(BLOCK_LENGTH), 7))
    assert not column.ascends()
