"""Both kinds of reducer get the groups, and claim the spans, that a plain loop finds, wherever the chunks are cut."""

import io
from itertools import accumulate, groupby, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_amr.runtime.functions import batches, records
from airflow_amr.runtime.functions.fields import line_writer
from airflow_amr.runtime.functions.protocol import FunctionConfig, Output
from airflow_amr.runtime.program.marks import MarkWriter, read_positions


def generator(key, values):
    if key != "silent":
        yield key, sum(values)


def vectorised(rows):
    sums = rows.group_by("key").aggregate([("value", "sum"), ("source_row", "min")]).to_pydict()
    kept = [index for index, key in enumerate(sums["key"]) if key != "silent"][::-1]
    names = {"key": "key", "value_sum": "sum", "source_row_min": "source_row"}
    return {name: [sums[column][index] for index in kept] for column, name in names.items()}


@pytest.mark.parametrize(("runner", "function"), [(records, generator), (batches, vectorised)])
@given(
    pairs=st.lists(st.tuples(st.sampled_from(["", "a", "a b", "b\tc", "silent"]), st.integers(-9, 99)), max_size=20),
    cuts=st.sets(st.integers(0, 20)),
)
def test_groups_and_marks(tmp_path_factory, runner, function, pairs, cuts):
    folder, sink = tmp_path_factory.getbasetemp(), io.BytesIO()
    lines = [line_writer(FunctionConfig(1, False, True, True, "function"))(*pair).encode() for pair in pairs]
    chunks = filter(None, (b"".join(lines[start:stop]) for start, stop in pairwise([0, *sorted(cuts), 20])))
    output = Output(sink, MarkWriter(folder / "marks"), is_late=True)

    runner.run_reducer(function, FunctionConfig(1, runner is batches, True, True, "text"), chunks, output)
    output.end_input()
    output.close()

    groups = [(key, [value for _, value in rows]) for key, rows in groupby(pairs, lambda pair: pair[0])]
    printed = ["" if key == "silent" else f"{key}\t{sum(values)}\n" for key, values in groups]
    assert sink.getvalue().decode() == "".join(printed)
    starts = np.array([0, *accumulate(len(values) for _, values in groups)])
    positions = read_positions(folder / "marks", folder).read()
    assert positions[starts + 1].tolist() == [0, *accumulate(map(len, printed))]
