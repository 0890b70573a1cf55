import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_amr.model.errors import UsageError
from airflow_amr.support import byte_strings
from airflow_amr.support.byte_strings import cut_lines, find_byte, repeated_value, whole_lines

chunks = st.lists(st.lists(st.sampled_from([b"a", b"\n", b"\r", b"\0"]), max_size=6).map(b"".join))


@given(chunks)
def test_lines_end_as_in_hadoop_however_the_bytes_arrive(chunks):
    expected = [match for match in re.finditer(rb"([^\r\n]*)(\r\n|\r|\n|\Z)", b"".join(chunks)) if match[0]]
    found, start = [], 0
    for data in whole_lines(chunks, "the test"):
        cut, offsets = cut_lines(data)
        found += zip(cut.to_pylist(), (offsets[:-1] + start).tolist(), (offsets[1:] + start).tolist(), strict=True)
        start += len(data)
    assert found == [(match[1] + b"\n", *match.span()) for match in expected]


@given(st.lists(st.integers(0, 20)))
def test_a_byte_is_found_whether_it_is_rare_or_crowded(gaps):
    data = b"\n".join(bytes(gap) for gap in gaps)
    assert find_byte(np.frombuffer(data, np.uint8), 10).tolist() == [at for at, code in enumerate(data) if code == 10]


@given(st.lists(st.sampled_from([b"\n", b"1\n", b"2\n", b"11\n"]), min_size=1, max_size=5))
def test_a_value_counts_as_repeated_only_if_every_row_has_it(values):
    expected = values[0] if len(set(values)) == 1 else None
    assert repeated_value(memoryview(b"".join(values)), len(values)) == expected


def test_an_endless_line_is_refused_without_being_read_to_its_end(monkeypatch):
    monkeypatch.setattr(byte_strings, "MAX_LINE_BYTES", 1 << 20)
    with pytest.raises(UsageError, match="A line of the test is longer than the limit of 1 MiB"):
        list(whole_lines(iter(lambda: bytes(1000), None), "the test"))
