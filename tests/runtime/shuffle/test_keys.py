"""The partitioners and the comparator, held to plain twins that handle one key at a time."""

import re
from fractions import Fraction
from itertools import combinations

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_amr.model.recipe import KeyField, KeyRules
from airflow_amr.runtime.shuffle.keys import group_keys, partition_of, sort_keys

PIECES = [b"a", b"b", b"\t", b"\t", b":", b"::", b"\0", b"\xff", b"\xe2\x82", "é".encode(), "😀".encode()]
NUMBER_PIECES = [b"0", b"1", b"9", b"10", b"-", b".", b"\t", b"\t", b"x", b"1" * 30]
separators = st.sampled_from([b"\t", b":", b"::"])
reducer_counts = st.sampled_from([1, 2, 7, 1000003])


def key_lists(pieces):
    return st.lists(st.lists(st.sampled_from(pieces), max_size=7).map(b"".join), max_size=8)


def fields(numeric):
    small = st.integers
    return st.builds(KeyField, small(1, 3), small(1, 3), small(0, 4), small(0, 3), numeric, st.booleans())


def array(keys):
    """A slice, as the runtime's arrays often are."""
    return pa.array([b"before", *keys, b"after"], pa.large_binary())[1:-1]


def java_hash(codes, start):
    for code in codes:
        start = (31 * start + code) % 2**32
    return start


def signed(data):
    return [code - 256 if code > 127 else code for code in data]


def field_of(key, field, separator):
    """None if the key does not reach the field. Lengths are measured as Hadoop measures them."""
    lengths, start = [], 0
    while (found := key.find(separator, start)) >= 0:
        lengths.append(found - start)
        start = found + 1
    lengths.append(len(key) - start)
    begins = [sum(lengths[:index]) + index * len(separator) for index in range(len(lengths))]
    if field.first_field > len(lengths) or (first := begins[field.first_field - 1] + field.first_byte - 1) >= len(key):
        return None
    if not 0 < field.last_field <= len(lengths):
        return key[first:]
    return key[first : begins[field.last_field - 1] + (field.last_byte or lengths[field.last_field - 1])]


def plain_partition(key, rules, reducers):
    if rules.partitioner == "hash":
        code = java_hash(signed(key), 1)
    elif rules.partition_by:
        key = key.decode(errors="replace").encode()
        code = java_hash(signed(b"".join(field_of(key, one, rules.separator) or b"" for one in rules.partition_by)), 0)
    else:
        code = java_hash(memoryview(key.decode(errors="replace").encode("utf-16-le")).cast("H"), 0)
    return (code & 0x7FFFFFFF) % reducers


def compare(left, right):
    return (left > right) - (left < right)


def plain_compare(left, right, rules):
    def value(key, field):
        text = field_of(key, field, rules.separator)
        if text is None or not field.numeric:
            return text is not None, text or b""
        sign, whole, fraction = re.match(rb"(-?)(\d*)(?:\.(\d*))?", text).groups(b"")
        return True, Fraction(f"{sign.decode()}0{whole.decode()}.{fraction.decode()}0")

    for field in rules.sort_by:
        if result := compare(value(left, field), value(right, field)):
            return -result if field.reverse else result
    return 0


@pytest.mark.parametrize(
    ("rules", "key", "expected"),
    [
        (KeyRules(), "", 1),
        (KeyRules(), "a", 128),
        (KeyRules(), "hello", 127791473),
        (KeyRules(), "é", 2**31 - 1017),
        (KeyRules("key-field"), "hello", 99162322),
        (KeyRules("key-field"), "é", 233),
        (KeyRules("key-field", partition_by=(KeyField(1, 1, 1),)), "é", 2147481670),
        (KeyRules("offset"), str(2**32 + 5), 5),
    ],
)
def test_hashes_are_those_that_hadoop_computes(rules, key, expected):
    assert partition_of(array([key.encode()]), rules, 2**31).tolist() == [expected]


@settings(max_examples=200)
@given(key_lists(PIECES), reducer_counts)
def test_hash_partitioner_equals_its_twin(keys, reducers):
    expected = [plain_partition(key, KeyRules(), reducers) for key in keys]
    assert partition_of(array(keys), KeyRules(), reducers).tolist() == expected


@settings(max_examples=200)
@given(key_lists(PIECES), separators, st.lists(fields(st.just(False)), max_size=3), reducer_counts)
def test_key_field_partitioner_equals_its_twin(keys, separator, chosen, reducers):
    rules = KeyRules("key-field", separator, tuple(chosen))
    assert partition_of(array(keys), rules, reducers).tolist() == [
        plain_partition(key, rules, reducers) for key in keys
    ]


@pytest.mark.slow
@pytest.mark.parametrize("rules", [KeyRules(), KeyRules("key-field", partition_by=(KeyField(2), KeyField(1, 1, 1)))])
def test_keys_longer_than_a_block_of_the_hash(rules):
    keys = [b"a\tb", b"xyz\t" * 50_000, b"", b"q" * (65_536 - 200_003 % 65_536), b"c\td"]
    assert partition_of(array(keys), rules, 9973).tolist() == [plain_partition(key, rules, 9973) for key in keys]


@settings(max_examples=200)
@given(
    key_lists(PIECES) | key_lists(NUMBER_PIECES), separators, st.lists(fields(st.booleans()), min_size=1, max_size=3)
)
def test_sort_keys_order_as_the_twin_compares(keys, separator, chosen):
    rules = KeyRules(separator=separator, sort_by=tuple(chosen))
    encoded = sort_keys(array(keys), rules).to_pylist()
    for left, right in combinations(range(len(keys)), 2):
        assert compare(encoded[left], encoded[right]) == plain_compare(keys[left], keys[right], rules)


def test_numbers_sort_by_value_and_tie_when_equal():
    ascending = [b"-100", b"-9.5", b"-9.25", b"-0.01", b"0", b"0.001", b"9", b"10", b"1" * 40]
    rules = KeyRules(sort_by=(KeyField(numeric=True),))
    encoded = sort_keys(array(ascending), rules).to_pylist()
    assert encoded == sorted(set(encoded))
    assert len(set(sort_keys(array([b"0", b"-0", b"0.00", b"-0.0"]), rules).to_pylist())) == 1


@settings(max_examples=200)
@given(key_lists(PIECES), separators, st.integers(1, 3))
def test_group_keys_are_the_leading_fields(keys, separator, count):
    expected = [separator.join(key.split(separator)[:count]) for key in keys]
    assert group_keys(array(keys), KeyRules(group_fields=count, group_separator=separator)).to_pylist() == expected


def test_default_rules_copy_nothing():
    keys = array([b"a"])
    assert sort_keys(keys, KeyRules()) is keys
    assert group_keys(keys, KeyRules()) is keys
