from bisect import bisect_right

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import KeyRules
from airflow_amr.planning.dialect import parse
from airflow_amr.runtime.shuffle.keys import partition_of
from airflow_amr.storage.filesystems import LOCAL

TOTAL_ORDER = "-input a -output b -mapper cat -partitioner TotalOrderPartitioner -numReduceTasks 3"
KEYS = st.lists(st.text("ab\0é", max_size=10).map(str.encode), max_size=12)


def rules_for(folder, sample, options=""):
    if sample is not None:
        (folder / "keys").write_bytes(sample)
    command = f"{TOTAL_ORDER} -D mapreduce.totalorderpartitioner.path=keys {options}"
    return parse(LOCAL, command, files_base="/", data_base=str(folder)).recipe.keys


@given(KEYS.map(sorted), KEYS)
def test_a_key_goes_to_the_range_that_holds_it(boundaries, keys):
    rules = KeyRules("range", boundaries=tuple(boundaries))
    partitions = partition_of(pa.array(keys, pa.large_binary()), rules, len(boundaries) + 1)
    assert partitions.tolist() == [bisect_right(boundaries, key) for key in keys]


@pytest.mark.parametrize(
    ("sample", "boundaries"),
    [
        (b"\xef\xbb\xbfm\r\n\r\nc", (b"c", b"m")),
        (b"".join(b"%d\t\n" % digit for digit in range(8, 0, -1)), (b"3", b"6")),
        (b"only\n", (b"only", b"only")),
        (b"", ()),
    ],
)
def test_boundaries_are_the_samples_quantiles(tmp_path, sample, boundaries):
    assert rules_for(tmp_path, sample).boundaries == boundaries


def test_ranges_follow_the_jobs_comparator(tmp_path):
    descending = (
        "-D mapreduce.job.output.key.comparator.class=KeyFieldBasedComparator "
        "-D mapreduce.partition.keycomparator.options=-nr"
    )
    keys = pa.array([b"1000", b"100.0", b"20", b"9", b"-5"], pa.large_binary())
    assert partition_of(keys, rules_for(tmp_path, b"9\n100\n", descending), 3).tolist() == [0, 1, 1, 2, 2]


@pytest.mark.parametrize("sample", [None, b"SEQ\x06"])
def test_a_sample_that_is_missing_or_not_text_is_refused(tmp_path, sample):
    with pytest.raises(UsageError, match="a sample of the keys to a text file"):
        rules_for(tmp_path, sample)
