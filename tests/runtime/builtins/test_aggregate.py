import io
import math
import operator
from collections import Counter
from functools import reduce
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_amr.model.errors import ProgramError
from airflow_amr.runtime.builtins import FIELD_MARK
from airflow_amr.runtime.builtins.aggregate import aggregate
from airflow_amr.runtime.program.marks import MarkWriter, read_positions
from airflow_amr.runtime.shuffle.java import format_doubles


def plain_double(number):
    if not math.isfinite(number):
        return str(number).replace("inf", "Infinity").replace("nan", "NaN")
    if number == 0 or 1e-3 <= abs(number) < 1e7:
        return repr(number)
    mantissa, _, exponent = np.format_float_scientific(number, trim="0").partition("e")
    return f"{mantissa}E{int(exponent)}"


def plain_histogram(values):
    tally = Counter()
    for value in values:
        item, _, count = value.rpartition("\t") if "\t" in value else (value, "", 1)
        tally[item] += int(count)
    counts = sorted(tally.values())
    mean = sum(counts) / len(counts)
    deviation = math.sqrt(reduce(operator.add, [(count - mean) * (count - mean) for count in counts]) / len(counts))
    wholes = len(counts), counts[0], counts[len(counts) // 2], counts[-1]
    return "\t".join([*map(str, wholes), plain_double(mean), plain_double(deviation)])


def utf16(text):
    return text.encode("utf-16-be")


longs = st.integers(-(10**12), 10**12).map(str) | st.just("+7")
words = st.text("ab\uff21😀", max_size=2)
TWINS = {
    "LongValueSum": (longs, lambda values: sum(map(int, values))),
    "longvaluemax": (longs, lambda values: max(map(int, values))),
    "LongValueMin": (longs, lambda values: min(map(int, values))),
    "DoubleValueSum": (
        st.floats(-1e9, 1e9).map(repr) | st.sampled_from([" 1.5 ", "+2", ".5", "3."]),
        lambda values: plain_double(reduce(operator.add, map(float, values), 0.0)),
    ),
    "StringValueMax": (words, lambda values: max(values, key=utf16)),
    "StringValueMin": (words, lambda values: min(values, key=utf16)),
    "UniqValueCount": (words, lambda values: len(set(values))),
    "ValueHistogram": (words | words.map(lambda word: word + "\tx\t3"), plain_histogram),
}
rows = st.one_of(
    st.tuples(st.just(name), st.sampled_from(["", "a\tb", "c:d"]), values) for name, (values, _) in TWINS.items()
)


def run(pairs, folder, batch_bytes=100):
    source = io.BytesIO(b"".join(key.encode() + FIELD_MARK + value.encode() + b"\n" for key, value in pairs))
    sink = io.BytesIO()
    aggregate(source, sink, MarkWriter(folder / "marks"), batch_bytes)
    return sink.getvalue()


@settings(max_examples=200)
@given(st.lists(rows, max_size=60), st.sampled_from([1, 100, 10_000]))
def test_equals_its_twin_wherever_batches_end(tmp_path_factory, table, batch_bytes):
    table.sort(key=lambda row: row[:2])
    expected, marks = b"", [0]
    for (name, label), group in groupby(table, lambda row: row[:2]):
        values = [row[2] for row in group]
        marks += [len(expected)] * len(values)
        expected += label.encode() + FIELD_MARK + f"{TWINS[name][1](values)}\n".encode()
    folder = tmp_path_factory.getbasetemp()
    assert run([(f"{name}:{label}", value) for name, label, value in table], folder, batch_bytes) == expected
    positions = read_positions(folder / "marks", folder)
    assert np.concatenate(list(positions.blocks())).tolist() == [*marks, len(expected)]


@settings(max_examples=200)
@given(st.lists(st.floats() | st.sampled_from([1e7, 9999999.0, 1e-3, 1e-4, 1e10, 1e21, -0.0, 100.0]), min_size=1))
def test_doubles_are_printed_as_java_prints_them(numbers):
    assert format_doubles(np.array(numbers)).to_pylist() == [plain_double(number).encode() for number in numbers]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("LongValueSum:a", " 1", "for LongValueSum, a value is not a whole number"),
        ("LongValueSum:a", "9" * 20, "not a whole number of 64 bits"),
        ("DoubleValueSum:a", "1,5", "not a number"),
        ("Average:a", "1", "none of the functions LongValueSum"),
        ("word", "1", "not of the form Function:id"),
    ],
)
def test_bad_rows_are_named_without_their_text(tmp_path, key, value, message):
    with pytest.raises(ProgramError, match=message):
        run([(key, value)], tmp_path)
