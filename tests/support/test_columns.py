import numpy as np
import pytest

from airflow_amr.model.errors import MalformedError, UsageError
from airflow_amr.model.receipt import segments_in
from airflow_amr.provenance.column_file import PackedFile, pack
from airflow_amr.runtime.program.spans import encode_spans, read_spans
from airflow_amr.storage.blobs import write_segments
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.support import columns
from airflow_amr.support.columns import BLOCK_LENGTH, ScratchColumn


def packed(tmp_path, **named):
    data = b"".join(pack(named))
    (tmp_path / "packed").write_bytes(data)
    return PackedFile(LOCAL, str(tmp_path / "packed"), len(data)).columns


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


@pytest.mark.parametrize(("most", "width"), [(127, 1), (128, 2), (2**15, 4), (2**31, 8)])
def test_spans_take_the_least_width_and_come_back_whole(tmp_path, most, width):
    bounds = np.cumsum(np.append(np.random.default_rng(0).integers(3, size=BLOCK_LENGTH), [most, 0]))
    (column := ScratchColumn(tmp_path)).append(bounds)
    (segment,) = segments_in(str(tmp_path), write_segments(tmp_path, [encode_spans(column)]))
    assert segment.blob.size == width * len(bounds)
    assert np.array_equal(read_spans(LOCAL, segment, len(bounds) - 1, tmp_path).read(), bounds)
    with pytest.raises(MalformedError, match="does not say what each"):
        read_spans(LOCAL, segment, len(bounds), tmp_path)


def test_any_integers_survive_packing(tmp_path):
    values = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 1000, endpoint=True)
    assert np.array_equal(packed(tmp_path, first=[], digests=[values])["digests"].read(), values)


def test_a_descent_between_blocks_is_seen(tmp_path):
    column = ScratchColumn(tmp_path)
    column.append(np.append(np.arange(BLOCK_LENGTH), 7))
    assert not column.ascends()


def test_a_newer_format_is_refused(tmp_path):
    data = b"".join(pack({}))[:-1] + b"\3"
    (tmp_path / "packed").write_bytes(data)
    with pytest.raises(UsageError, match="newer provenance format"):
        PackedFile(LOCAL, str(tmp_path / "packed"), len(data))
