"""Whole columns in the encodings of fields.py. Strings and numbers stay in Arrow; other types go through it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_amr.model.errors import ProgramError
from airflow_amr.runtime.functions import fields
from airflow_amr.runtime.functions.wiring import Wiring
from airflow_amr.storage.lines import Binaries, Lines, binaries, bytes_of, offsets_of, scalar, take, to_numpy
from airflow_amr.storage.tables import as_lines, as_rows, as_text, escape_all, unescape_all

Pieces = list[Binaries | bytes]
_NUMBERS = {ord(fields.INT): pa.int64(), ord(fields.FLOAT): pa.float64()}


def lines_of(table: pa.RecordBatch, wiring: Wiring) -> Lines:
    """The first column is the key and the others are the value. A struct as the key is a tuple."""
    if wiring.output == "parquet" and set(wiring.columns) == set(table.schema.names):
        return as_lines(table.select(wiring.columns))
    key, *values = table.columns
    keys = key.flatten() if pa.types.is_struct(key.type) else [key]
    if wiring.output == "parquet":
        return as_lines(pa.record_batch(keys + values, names=[str(index) for index in range(len(keys + values))]))
    if wiring.output == "text":
        separator = wiring.part_separator
        pieces = _plain(keys, separator) + ([separator, *_plain(values, separator)] if values else [])
    else:
        pieces = _typed(keys, is_key=True) if wiring.typed_keys else _plain(keys, b"\t")
        pieces.append(wiring.pair_separator)
        pieces += _typed(values or [pa.nulls(len(key))]) if wiring.output == "function" else _plain(values, b"\t")
    return _concatenate([*pieces, b"\n"])


def _concatenate(pieces: Pieces) -> Binaries:
    """The join's cost is by the piece, so constants that touch become one."""
    joined: Pieces = []
    for piece in pieces:
        if isinstance(piece, bytes) and joined and isinstance(joined[-1], bytes):
            joined[-1] += piece
        else:
            joined.append(piece)
    parts = (scalar(piece) if isinstance(piece, bytes) else piece for piece in joined)
    return pc.binary_join_element_wise(*parts, scalar(b""))


def _typed(columns: Sequence[pa.Array], is_key: bool = False) -> Pieces:
    pieces: Pieces = []
    keep, end = ("\t", b"") if len(columns) == 1 else ("", fields.TUPLE.encode())
    for column in columns:
        kind = None if column.null_count else column.type
        if kind in (pa.string(), pa.large_string()):
            pieces += [b"\t", escape_all(as_text(column), keep)]
        elif kind and pa.types.is_integer(kind):
            pieces += [b"\t", _digits(column, may_be_constant=not is_key), fields.INT.encode()]
        elif kind == pa.float64() and not is_key:  # Arrow and Python spell some floats differently
            pieces += [b"\t", as_text(column), fields.FLOAT.encode()]
        else:
            pieces += [b"\t", _each(column, partial(fields.typed_field, is_key=is_key, keep=keep))]
    return [*pieces[1:], end]


def _digits(column: pa.Array, may_be_constant: bool) -> Binaries | bytes:
    numbers = to_numpy(column)
    return b"%d" % numbers[0] if may_be_constant and (numbers == numbers[0]).all() else as_text(column)


def _plain(columns: Sequence[pa.Array], separator: bytes) -> Pieces:
    pieces: Pieces = []
    for column in columns:
        kind = column.type
        if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()) or pa.types.is_integer(kind):
            texts = pc.coalesce(as_text(column), scalar(b""))
        else:
            texts = _each(column, fields.plain_field)
        data = bytes(bytes_of(texts))
        if b"\n" in data or b"\r" in data:
            raise fields.unfit_for_text("text with a line break")
        if len(columns) > 1 and separator in data and pc.match_substring(texts, separator).true_count:
            raise fields.unfit_for_text("one of several columns that holds the field separator")
        pieces += [separator, texts]
    return pieces[1:]


def _each(column: pa.Array, write: Callable[[Any], str]) -> Binaries:
    return pa.array([write(each).encode(errors="surrogateescape") for each in column.to_pylist()], pa.large_binary())


def parquet_rows(lines: Lines, schema: bytes) -> pa.RecordBatch:
    return as_rows(lines, pa.ipc.read_schema(pa.py_buffer(schema)))


def as_strings(texts: Binaries) -> pa.Array:
    """Bytes that are not UTF-8 pass through, as they do for a script that reads bytes."""
    return texts.view(pa.large_string())


def columns_of(name: str, texts: Binaries, is_typed: bool) -> dict[str, pa.Array]:
    """One column, or for tuples one for each member: `value_0`, `value_1` and so on."""
    if not is_typed:
        return {name: as_strings(texts)}
    if not (tuples := bytes(bytes_of(texts)).count(fields.TUPLE.encode())):
        return {name: _from_typed(name, texts)}
    members = pc.split_pattern(pc.binary_slice(texts, 0, -1), b"\t")
    starts = to_numpy(members.offsets)
    if tuples != len(texts) or (np.diff(starts) != starts[1]).any():
        raise ProgramError(f"takes batches, so each {name} must have as many members as every other")
    return {f"{name}_{at}": _from_typed(name, take(members.values, starts[:-1] + at)) for at in range(starts[1])}


def _from_typed(name: str, texts: Binaries) -> pa.Array:
    codes, offsets = np.frombuffer(bytes_of(texts), np.uint8), offsets_of(texts)
    is_tag = (codes - np.uint8(ord(fields.INT))) < 3
    if not (count := np.count_nonzero(is_tag)):
        return as_strings(unescape_all(texts))
    tag = codes[-1]
    try:
        if count == len(texts) and tag in _NUMBERS and (codes[offsets[1:] - 1] == tag).all():
            return as_strings(binaries(offsets - np.arange(len(offsets)), codes[~is_tag])).cast(_NUMBERS[tag])
        column = pa.array([fields.from_typed(text.decode(errors="surrogateescape")) for text in texts.to_pylist()])
    except (pa.ArrowException, OverflowError, UnicodeError):
        raise ProgramError(f"takes batches, so each {name} must be of one type that Arrow has") from None
    return column.cast(pa.large_string()) if column.type == pa.string() else column
