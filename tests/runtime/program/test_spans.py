import numpy as np
import pytest

from airflow_amr.model.errors import MalformedError
from airflow_amr.model.receipt import segments_in
from airflow_amr.runtime.program.spans import encode_spans, read_spans
from airflow_amr.storage.blobs import write_segments
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.support.columns import BLOCK_LENGTH, ScratchColumn


@pytest.mark.parametrize(("most", "width"), [(127, 1), (128, 2), (2**15, 4), (2**31, 8)])
def test_spans_take_the_least_width_and_come_back_whole(tmp_path, most, width):
    bounds = np.cumsum(np.append(np.random.default_rng(0).integers(3, size=BLOCK_LENGTH), [most, 0]))
    (column := ScratchColumn(tmp_path)).append(bounds)
    (segment,) = segments_in(str(tmp_path), write_segments(tmp_path, [encode_spans(column)]))
    assert segment.blob.size == width * len(bounds)
    assert np.array_equal(read_spans(LOCAL, segment, len(bounds) - 1, tmp_path).read(), bounds)
    with pytest.raises(MalformedError, match="does not say what each"):
        read_spans(LOCAL, segment, len(bounds), tmp_path)
