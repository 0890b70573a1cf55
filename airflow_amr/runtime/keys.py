"""Hadoop's partitioners and comparators, over whole arrays of keys."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.model.recipe import KeyField, KeyRules
from airflow_amr.runtime.fields import Separators, cut_out
from airflow_amr.runtime.java_hash import Hashes, extend_hashes
from airflow_amr.storage.lines import (
    LF,
    Binaries,
    Ints,
    binaries,
    bytes_of,
    offsets_of,
    scalar,
    split_at_lf,
    to_arrow,
    to_numpy,
)

_NUMBER = r"\A(?P<sign>-?)0*(?P<whole>[0-9]*)(?:\.(?P<fraction>[0-9]*[1-9]))?"
# Java replaces an encoded surrogate with one U+FFFD, and Python with one for each byte.
_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]?")


def partition_of(keys: Binaries, rules: KeyRules, reducers: int) -> Ints:
    if reducers == 1 or not len(keys):
        return np.zeros(len(keys), np.int64)
    if rules.partitioner == "offset":
        hashes = to_numpy(keys.cast(pa.large_string()).cast(pa.int64()))
    elif rules.partitioner == "hash":
        offsets = offsets_of(keys)
        hashes = extend_hashes(np.ones(len(keys), np.uint32), _signed(keys), offsets[:-1], offsets[1:])
    elif rules.partition_by:
        hashes = _hash_fields(keys, rules)
    else:
        hashes = _hash_as_strings(keys)
    return ((hashes & 0x7FFFFFFF) % reducers).astype(np.int64)


def sort_keys(keys: Binaries, rules: KeyRules) -> Binaries:
    """Bytes whose unsigned order is the comparator's, and which are equal where it ties."""
    if not rules.sort_by or not len(keys):
        return keys
    separators = Separators(keys, rules.separator)
    columns = []
    for field in rules.sort_by:
        starts, ends, is_present = _locate(field, separators, len(rules.separator))
        text = cut_out(keys, starts, ends)
        # No encoding is a prefix of another, so they can be joined, and inverting one reverses its order.
        column = _concatenate(_fixed_width(is_present), _encode_number(text) if field.numeric else _encode_bytes(text))
        columns.append(_invert(column) if field.reverse else column)
    return _concatenate(*columns)


def group_keys(keys: Binaries, rules: KeyRules) -> Binaries:
    """What the rows of one of the reducer's units have in common."""
    if not rules.group_fields or not len(keys):
        return keys
    separators = Separators(keys, rules.group_separator)
    return cut_out(keys, separators.starts, separators.nth_apart(rules.group_fields))


def _locate(field: KeyField, separators: Separators, width: int) -> tuple[Ints, Ints, NDArray[np.bool_]]:
    """The range that `field` names in each key, and whether the key reaches it. An absent range is empty."""
    key_ends = separators.ends

    def drift(number: int) -> int:
        # Hadoop counts all but the first byte of a separator twice.
        return (number - 1) * (width - 1)

    def start_of(number: int) -> Ints:
        return separators.nth(number - 1) + 1 + drift(number) if number > 1 else separators.starts

    starts = np.minimum(start_of(field.first_field) + field.first_byte - 1, key_ends)
    if not field.last_field:
        ends = key_ends
    elif field.last_byte:
        ends = start_of(field.last_field) + field.last_byte
    else:
        ends = separators.nth(field.last_field) + drift(field.last_field)
    return starts, np.clip(ends, starts, key_ends), starts < key_ends


def _signed(keys: Binaries) -> NDArray[np.int8]:
    return np.frombuffer(bytes_of(keys), np.int8)


def _as_java_text(keys: Binaries) -> str:
    """The keys, each followed by LF, as Java decodes them."""
    lines = bytes_of(_concatenate(keys, scalar(b"\n")))
    return _SURROGATE.sub(b"\xff", lines).decode(errors="replace")


def _hash_fields(keys: Binaries, rules: KeyRules) -> Hashes:
    if _signed(keys).min(initial=0) < 0:
        lines = split_at_lf(_as_java_text(keys).encode())
        keys = cut_out(lines, offsets_of(lines)[:-1], offsets_of(lines)[1:] - 1)
    separators = Separators(keys, rules.separator)
    hashes = np.zeros(len(keys), np.uint32)
    for field in rules.partition_by:
        starts, ends, _ = _locate(field, separators, len(rules.separator))
        hashes = extend_hashes(hashes, _signed(keys), starts, ends)
    return hashes


def _hash_as_strings(keys: Binaries) -> Hashes:
    units = np.frombuffer(_as_java_text(keys).encode("utf-16-le"), "<u2")
    ends = np.flatnonzero(units == LF)
    return extend_hashes(np.zeros(len(keys), np.uint32), units, np.append(0, ends[:-1] + 1), ends)


def _encode_bytes(text: Binaries) -> Binaries:
    if not _signed(text).all():
        text = pc.replace_substring(text, b"\0", b"\0\xff")
    return _concatenate(text, scalar(b"\0\0"))


def _encode_number(text: Binaries) -> Binaries:
    """Exact for any number of digits. As for `sort -n`, text that starts with no number counts as 0."""
    sign, whole, fraction = pc.extract_regex(text, _NUMBER).flatten()
    signs, digits, decimals = (np.diff(offsets_of(part)) for part in (sign, whole, fraction))
    is_negative = (signs > 0) & (digits + decimals > 0)
    magnitude = _concatenate(_fixed_width(digits.astype(">u4")), whole, fraction, scalar(b"\0"))
    if is_negative.any():
        mask = to_arrow(is_negative.view(np.uint8)).cast(pa.bool_())
        magnitude = pc.if_else(mask, _invert(magnitude), magnitude)
    return _concatenate(_fixed_width(~is_negative), magnitude)


def _fixed_width(numbers: NDArray[np.generic]) -> Binaries:
    return binaries(np.arange(len(numbers) + 1) * numbers.itemsize, numbers.view(np.uint8))


def _invert(array: Binaries) -> Binaries:
    return binaries(offsets_of(array), ~_signed(array))


def _concatenate(*columns: Binaries | pa.Scalar) -> Binaries:
    return pc.binary_join_element_wise(*columns, scalar(b""))
