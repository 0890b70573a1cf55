import numpy as np
import pytest

from airflow_amr.model.errors import UsageError
from airflow_amr.provenance.column_file import ColumnFile, encode_columns
from airflow_amr.storage.filesystems import LOCAL
from tests.provenance.support import packed


def test_any_integers_survive_packing(tmp_path):
    values = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 1000, endpoint=True)
    assert np.array_equal(packed(tmp_path, first=[], digests=[values])["digests"].read(), values)


def test_a_newer_format_is_refused(tmp_path):
    data = b"".join(encode_columns({}))[:-1] + b"\3"
    (tmp_path / "packed").write_bytes(data)
    with pytest.raises(UsageError, match="newer provenance format"):
        ColumnFile(LOCAL, str(tmp_path / "packed"), len(data))
