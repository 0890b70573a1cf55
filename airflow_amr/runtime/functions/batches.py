"""Calls a function on Arrow tables of records or of whole key groups, and puts what it returns in its input's order.

Columns are encoded as fields.py encodes single values. Strings and numbers stay in Arrow throughout.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_amr.model.errors import ProgramError
from airflow_amr.model.recipe import Program
from airflow_amr.runtime.functions import fields
from airflow_amr.runtime.functions.protocol import SOURCE_ROW, FunctionConfig, Output, input_schema
from airflow_amr.runtime.shuffle.keys import split_pairs
from airflow_amr.storage.formats.typed_rows import as_lines, as_rows, as_text, escape_all, unescape_all
from airflow_amr.support.byte_strings import (
    Binaries,
    Ints,
    Lines,
    binaries,
    bytes_of,
    differs_from_previous,
    in_order,
    offsets_of,
    running_total,
    scalar,
    split_at_lf,
    take,
    to_arrow,
    to_numpy,
)

Function = Callable[[pa.Table], Any]

_Pieces = list[Binaries | bytes]
_NUMBERS = {ord(fields.INT): pa.int64(), ord(fields.FLOAT): pa.float64()}


def run_mapper(function: Function, config: FunctionConfig, chunks: Iterable[bytes], output: Output) -> None:
    schema = input_schema(config)
    for lines in map(split_at_lf, chunks):
        if schema:
            rows = parquet_rows(lines, schema)
            columns = dict(zip(rows.schema.names, rows.columns, strict=True))
            if SOURCE_ROW in columns:
                raise ProgramError(
                    f"cannot take a column named {SOURCE_ROW}. Name the other columns with "
                    "`-D amr.input.columns=NAME,NAME`"
                )
        elif config.key_separator:
            keys, values = _key_value_pairs(lines, config.key_separator)
            columns = {"key": _as_strings(keys), "value": _as_strings(values)}
        else:
            columns = {"line": _as_strings(pc.binary_slice(lines, 0, -1))}
        _call(function, columns, np.arange(len(lines) + 1), config, output)


def run_reducer(function: Function, config: FunctionConfig, chunks: Iterable[bytes], output: Output) -> None:
    for keys, starts, runs in _whole_groups(chunks, config.pair_separator):
        for first, stop in _without_repeats(keys):
            these = runs[starts[first] : starts[stop]]
            copies = to_numpy(these["copies"])
            bounds = running_total(copies)[starts[first : stop + 1] - starts[first]]
            columns = _repeated(columns_of("key", keys[first:stop], config.typed_keys), np.diff(bounds))
            columns |= _repeated(columns_of("value", these["value"], config.typed_input), copies)
            _call(function, columns, bounds, config, output)


def _repeated(columns: dict[str, pa.Array], copies: Ints) -> dict[str, pa.Array]:
    rows = np.arange(len(copies)).repeat(copies)
    return columns if len(rows) == len(copies) else {name: take(column, rows) for name, column in columns.items()}


def _key_value_pairs(lines: Lines, separator: bytes) -> tuple[Binaries, Binaries]:
    keys, values = split_pairs(lines, Program(output_separator=separator))
    return keys, pc.binary_slice(values, 0, -1)


def _whole_groups(chunks: Iterable[bytes], separator: bytes) -> Iterator[tuple[Binaries, Ints, pa.RecordBatch]]:
    """Each group's key, the runs at which the groups begin and the last ends, and each run's value and copies.

    A run is one line over and over, which is then parsed only once.
    """
    held: list[pa.RecordBatch] = []
    last = None
    for lines in map(split_at_lf, chunks):
        firsts = np.flatnonzero(differs_from_previous(lines))
        keys, values = _key_value_pairs(lines if len(firsts) == len(lines) else take(lines, firsts), separator)
        runs = pa.RecordBatch.from_arrays([values, to_arrow(np.diff(firsts, append=len(lines)))], ["value", "copies"])
        starts = np.flatnonzero(differs_from_previous(keys, None if last is None else last[0].as_py()))
        if len(starts):
            carried, end = sum(map(len, held)), starts[-1]
            ended, bounds = take(keys, starts[:-1]), starts + carried
            if last is not None:
                ended, bounds = pa.concat_arrays([last, ended]), np.append(0, bounds)
            if len(ended):
                yield ended, bounds, pa.concat_batches([*held, runs[:end]])
            held, last, runs = [], take(keys, starts[-1:]), runs[end:]
        held.append(runs)
    if last is not None:
        yield last, np.array([0, sum(map(len, held))]), pa.concat_batches(held)


def _without_repeats(keys: Binaries) -> Iterator[tuple[int, int]]:
    """Runs in which no key comes twice. A replay repeats groups, and `group_by("key")` would add them together."""
    count = len(keys)
    stops = np.full(count, count)
    if not in_order(keys):
        codes = to_numpy(pc.dictionary_encode(keys).indices)
        order = np.argsort(codes, kind="stable")
        repeated = np.flatnonzero(np.diff(codes[order]) == 0)
        stops[order[repeated]] = order[repeated + 1]
        stops = np.minimum.accumulate(stops[::-1])[::-1]
    first = 0
    while first < count:
        yield first, int(stops[first])
        first = int(stops[first])


def _call(
    function: Function, columns: dict[str, pa.Array], starts: Ints, config: FunctionConfig, output: Output
) -> None:
    """`starts` are the rows at which the units begin and the last ends."""
    sizes = np.diff(starts)
    rows = pa.table(columns | {SOURCE_ROW: to_arrow(starts[:-1].repeat(sizes))})
    made, sources = _checked(function(rows), len(rows))
    units = sources if len(sizes) == len(rows) else np.searchsorted(starts, sources, "right") - 1
    if (units[1:] < units[:-1]).any():
        made = made.take(to_arrow(np.argsort(units, kind="stable")))
    printed = lines_of(made.combine_chunks().to_batches()[0], config) if len(made) else split_at_lf(b"")
    rows_before = running_total(np.bincount(units, minlength=len(sizes)))[:-1]
    output.write(bytes_of(printed), offsets_of(printed)[rows_before].repeat(sizes))


def _checked(result: Any, count: int) -> tuple[pa.Table, Ints]:
    if not isinstance(result, pa.Table | pa.RecordBatch | Mapping):
        raise ProgramError(f"returned a {type(result).__name__}. Return an Arrow table, or a dict of columns")
    table = pa.table(result)
    if table.column_names.count(SOURCE_ROW) != 1 or table.num_columns < 2:
        raise ProgramError(
            f"returned the columns {', '.join(table.column_names)}. Return a key, any values, and {SOURCE_ROW}: "
            "the input row that each row came from"
        )
    column = table[SOURCE_ROW].combine_chunks()
    if not len(column):
        return table, np.arange(0)
    if pa.types.is_integer(column.type) and not column.null_count:
        sources = to_numpy(column).astype(np.int64, copy=False)
        if sources.min() >= 0 and sources.max() < count:
            return table.drop_columns(SOURCE_ROW), sources
    raise ProgramError(f"returned a {SOURCE_ROW} that is not the number of one of its {count:,} input rows, from 0")


def lines_of(table: pa.RecordBatch, config: FunctionConfig) -> Lines:
    """The first column is the key and the others are the value. A struct as the key is a tuple."""
    if config.output == "parquet" and set(config.columns) == set(table.schema.names):
        return as_lines(table.select(config.columns))
    key, *values = table.columns
    keys = key.flatten() if pa.types.is_struct(key.type) else [key]
    if config.output == "parquet":
        return as_lines(pa.record_batch(keys + values, names=[str(index) for index in range(len(keys + values))]))
    if config.output == "text":
        separator = config.part_separator
        pieces = _plain(keys, separator) + ([separator, *_plain(values, separator)] if values else [])
    else:
        pieces = _typed(keys, is_key=True) if config.typed_keys else _plain(keys, b"\t")
        pieces.append(config.pair_separator)
        pieces += _typed(values or [pa.nulls(len(key))]) if config.output == "function" else _plain(values, b"\t")
    return _concatenate([*pieces, b"\n"])


def _concatenate(pieces: _Pieces) -> Binaries:
    """The join's cost is by the piece, so constants that touch become one."""
    joined: _Pieces = []
    for piece in pieces:
        if isinstance(piece, bytes) and joined and isinstance(joined[-1], bytes):
            joined[-1] += piece
        else:
            joined.append(piece)
    parts = (scalar(piece) if isinstance(piece, bytes) else piece for piece in joined)
    return pc.binary_join_element_wise(*parts, scalar(b""))


def _typed(columns: Sequence[pa.Array], is_key: bool = False) -> _Pieces:
    pieces: _Pieces = []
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


def _plain(columns: Sequence[pa.Array], separator: bytes) -> _Pieces:
    pieces: _Pieces = []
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


def _as_strings(texts: Binaries) -> pa.Array:
    """Bytes that are not UTF-8 pass through, as they do for a script that reads bytes."""
    return texts.view(pa.large_string())


def columns_of(name: str, texts: Binaries, is_typed: bool) -> dict[str, pa.Array]:
    """One column, or for tuples one for each member: `value_0`, `value_1` and so on."""
    if not is_typed:
        return {name: _as_strings(texts)}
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
        return _as_strings(unescape_all(texts))
    tag = codes[-1]
    try:
        if count == len(texts) and tag in _NUMBERS and (codes[offsets[1:] - 1] == tag).all():
            return _as_strings(binaries(offsets - np.arange(len(offsets)), codes[~is_tag])).cast(_NUMBERS[tag])
        column = pa.array([fields.from_typed(text.decode(errors="surrogateescape")) for text in texts.to_pylist()])
    except (pa.ArrowException, OverflowError, UnicodeError):
        raise ProgramError(f"takes batches, so each {name} must be of one type that Arrow has") from None
    return column.cast(pa.large_string()) if column.type == pa.string() else column
