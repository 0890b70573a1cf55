import enum
import math
from collections import Counter, namedtuple
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_amr.model.errors import ProgramError
from airflow_amr.runtime.functions.batches import columns_of, lines_of
from airflow_amr.runtime.functions.fields import from_typed, line_writer, plain, typed
from airflow_amr.runtime.functions.protocol import FunctionConfig

AWKWARD = st.text('a1 "\\\t\n\r\0\x01\x02\x03\x04\x1f␀␉␊␛0é')
INTEGERS, FLOATS = st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False)
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), FLOATS, AWKWARD, st.binary(), st.decimals(allow_nan=False)),
    *(st.dates(), st.times(), st.datetimes(timezones=st.sampled_from([None, UTC])), st.timedeltas()),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(LEAVES, inner) | st.sets(LEAVES, max_size=1)
    ),
    max_leaves=6,
)


@given(VALUES)
def test_a_value_crosses_the_shuffle_with_its_type(value):
    text = typed(value)
    assert repr(from_typed(text)) == repr(value).replace(", fold=1", "")
    assert not set(text) & set("\n\r\x1f")


def test_values_of_other_classes_arrive_as_the_plain_ones():
    colour, pair = enum.StrEnum("Colour", "red"), namedtuple("Pair", "a b")
    given = [np.int64(3), np.float32(0.5), np.True_, np.str_("a"), colour.red, pair(1, 2), Counter("aa"), math.nan]
    assert repr([from_typed(typed(value)) for value in given]) == "[3, 0.5, True, 'a', 'red', (1, 2), {'a': 2}, nan]"


@pytest.mark.parametrize("keys", [({"a": 1, "b": 2}, {"b": 2, "a": 1}), ({0, 8}, {8, 0}), (0.0, -0.0)])
def test_equal_keys_are_one_key(keys):
    assert typed(keys[0], is_key=True) == typed(keys[1], is_key=True)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ('say "a"\\', 'say "a"\\'),
        (("a", 1, 2.0, None, True), "a\t1\t2.0\t\ttrue"),
        ({"é": [1, ("x\n", None)]}, '{"é": [1, ["x\\n", null]]}'),
        ((date(2009, 12, 18), datetime(2009, 1, 2, 3), Decimal("1.50")), "2009-12-18\t2009-01-02 03:00:00\t1.50"),
    ],
)
def test_plain_text(value, text):
    assert plain(value) == text


@pytest.mark.parametrize(
    ("write", "value", "words"),
    [
        (plain, "secret\n", "line break"),
        (plain, ("secret\t", 1), "field separator"),
        (plain, [object()], "gave a object"),
        (typed, {"secret": range(3)}, "gave a range"),
    ],
)
def test_what_cannot_be_written_is_refused_without_being_quoted(write, value, words):
    with pytest.raises(ProgramError, match=words) as refusal:
        write(value)
    assert "secret" not in str(refusal.value)


@st.composite
def columns(draw, least):
    kinds = [AWKWARD, INTEGERS, FLOATS, st.booleans(), st.dates(), st.none() | INTEGERS, st.none() | AWKWARD]
    chosen = draw(st.lists(st.sampled_from([*kinds, st.lists(INTEGERS)]), min_size=least, max_size=3))
    return draw(st.lists(st.tuples(*chosen), min_size=1, max_size=4))


def one_or_tuple(members):
    return members[0] if len(members) == 1 else members or None


@given(columns(least=1))
def test_a_batch_function_reads_what_a_generator_wrote(rows):
    texts = pa.array([typed(one_or_tuple(row)).encode() for row in rows], pa.large_binary())
    read = columns_of("value", texts, is_typed=True)
    assert list(zip(*(column.to_pylist() for column in read.values()), strict=True)) == rows


@given(columns(least=1))
def test_a_generator_reads_what_a_batch_function_wrote(rows):
    config = FunctionConfig(1, batch=True, typed_keys=True, typed_input=True, output="function")
    table = pa.record_batch({str(index): list(column) for index, column in enumerate(zip(*rows, strict=True))})
    for line, row in zip(lines_of(table, config).to_pylist(), rows, strict=True):
        key, value = line.decode()[:-1].split("\x1f")
        assert key == line_writer(config)(row[0], None).split("\x1f")[0]
        assert repr(from_typed(value)) == repr(one_or_tuple(row[1:]))
