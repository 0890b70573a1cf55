import numpy as np
import pytest

from airflow_amr.model.errors import UsageError
from airflow_amr.storage.columns import BLOCK_LENGTH, FileColumn
from airflow_amr.storage.packed import PackedFile, pack


def packed(tmp_path, **columns):
    data = b"".join(pack(columns))
    (tmp_path / "packed").write_bytes(data)
    return PackedFile(str(tmp_path / "packed"), len(data)).columns


@pytest.mark.parametrize("length", [0, 1, BLOCK_LENGTH, 3 * BLOCK_LENGTH + 5])
@pytest.mark.parametrize("largest", [1, 4, 1 << 20, 1 << 62])
def test_columns_take_and_search_as_numpy_does(tmp_path, length, largest):
    draw = np.random.default_rng(length + largest)
    values = np.sort(draw.integers(largest, size=length))
    on_disk = FileColumn.empty(tmp_path)
    for piece in np.array_split(values, 5):
        on_disk.append(piece)
    positions = np.sort(draw.integers(max(length, 1), size=min(length, 500)))
    wanted = np.sort(np.concatenate([values[positions], [-1, largest], draw.integers(largest, size=50)]))
    for column in (on_disk, packed(tmp_path, only=np.array_split(values, 7))["only"]):
        assert np.array_equal(column.read(), values)
        assert column.ascends()
        assert np.array_equal(column.take(positions), values[positions])
        for side in ("left", "right"):
            assert np.array_equal(column.search(wanted, side), np.searchsorted(values, wanted, side))


def test_any_integers_survive_packing(tmp_path):
    values = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 1000, endpoint=True)
    assert np.array_equal(packed(tmp_path, first=[], digests=[values])["digests"].read(), values)


def test_a_descent_between_blocks_is_seen(tmp_path):
    column = FileColumn.empty(tmp_path)
    column.append(np.append(np.arange(BLOCK_LENGTH), 7))
    assert not column.ascends()


def test_a_newer_format_is_refused(tmp_path):
    data = b"".join(pack({}))[:-1] + b"\2"
    (tmp_path / "packed").write_bytes(data)
    with pytest.raises(UsageError, match="newer provenance format"):
        PackedFile(str(tmp_path / "packed"), len(data))
