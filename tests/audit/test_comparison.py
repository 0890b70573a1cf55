"""The comparison of whole outputs, held to a twin that uses Counters."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_amr.audit.comparison import SHOWN_BYTES, SHOWN_ROWS, compare_multisets, same_rows
from airflow_amr.model.job import Job
from airflow_amr.model.receipt import Result, StageReceipt
from airflow_amr.model.recipe import Program, Recipe
from airflow_amr.model.value import Blob
from airflow_amr.runtime.drill import StageOutput
from airflow_amr.support.byte_strings import binaries, running_total

ROWS = st.lists(
    st.tuples(st.integers(0, 1), st.sampled_from([b"", b"a", b"a\x01", b"ab", b"\xff"]), st.integers(0, 3)), max_size=40
)


def array(items):
    return binaries(running_total(np.array([len(item) for item in items], np.int64)), b"".join(items))


def job_with(sort_bytes=1 << 20):
    return Job("1-1", Recipe(Program(), reducers=2, sort_bytes=sort_bytes), Blob("0" * 64, 0), "", 0, True, {})


def stored(job, stage, rows, folder):
    if stage == "reduce":
        rows = [(0, b"", b"%b\t%d" % (key, value)) for _, key, value in rows]
    values = [(value if stage == "reduce" else b"%d" % value) + b"\n" for _, _, value in rows]
    partitions = np.array([partition for partition, _, _ in rows], np.int64)
    blank = Result("", StageReceipt(stage, "0" * 64, 0, 0, ()))
    return StageOutput(job, blank, array([key for _, key, _ in rows]), array(values), partitions, {}).write(folder)


def compared(job, stage, ours, theirs):
    with tempfile.TemporaryDirectory() as name:
        one, other = (stored(job, stage, rows, Path(name)) for rows in (ours, theirs))
        return compare_multisets(job, one, other, Path(name)), same_rows(job, one, other)


@settings(max_examples=150)
@given(ROWS, ROWS, st.sampled_from(["combine", "reduce"]), st.sampled_from([1, 1 << 20]), st.booleans())
def test_differences_equal_a_plain_twins(ours, theirs, stage, sort_bytes, only_reordered):
    theirs = ours[::-1] if only_reordered else theirs
    if stage == "reduce":
        ours, theirs = ([(0, key, value) for _, key, value in rows] for rows in (ours, theirs))
    found, same = compared(job_with(sort_bytes), stage, ours, theirs)

    missing, extra = Counter(ours) - Counter(theirs), Counter(theirs) - Counter(ours)
    keys_missing, keys_extra = (Counter(row[:2] for row in side.elements()) for side in (missing, extra))
    counts = [
        each.total() for each in (keys_missing - keys_extra, keys_missing & keys_extra, keys_extra - keys_missing)
    ]
    assert [found.dropped_count, found.altered_count, found.invented_count] == counts
    assert [len(found.dropped), len(found.altered), len(found.invented)] == [min(each, SHOWN_ROWS) for each in counts]
    assert {*found.dropped, *(right for right, _ in found.altered)} <= {b"%b\t%d" % row[1:] for row in missing}
    assert {*found.invented, *(wrong for _, wrong in found.altered)} <= {b"%b\t%d" % row[1:] for row in extra}
    assert all(right.split(b"\t")[0] == wrong.split(b"\t")[0] for right, wrong in found.altered)
    assert found.is_empty == (Counter(ours) == Counter(theirs))
    assert same == (sorted(ours, key=lambda row: row[0]) == sorted(theirs, key=lambda row: row[0]))


def test_a_hot_key_is_counted_in_full_across_batches():
    ours, theirs = [(0, b"hot", 2 * n) for n in range(500)], [(0, b"hot", 2 * n + 1) for n in range(300)]
    found = compared(job_with(1), "reduce", ours, theirs)[0]
    assert (found.dropped_count, found.altered_count, found.invented_count) == (200, 300, 0)


def test_a_long_row_is_cut_short():
    assert compared(job_with(), "reduce", [(0, b"x" * 9000, 1)], [])[0].dropped == (b"x" * SHOWN_BYTES,)
