"""Calls a generator for each record or key group, with mrjob's signatures."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from airflow_amr.model.errors import ProgramError
from airflow_amr.model.recipe import Program
from airflow_amr.runtime.functions.fields import INT, from_typed, parquet_field, plain, typed
from airflow_amr.runtime.functions.streams import Output, input_schema
from airflow_amr.runtime.functions.wiring import Wiring
from airflow_amr.runtime.ordering import differs_from_previous
from airflow_amr.runtime.pairs import split_pairs
from airflow_amr.storage.lines import Lines, bytes_of, split_at_lf, take
from airflow_amr.storage.tables import as_rows

Function = Callable[[Any, Any], Iterable[Any] | None]
_PAIR_TYPES = tuple, list
_HELD_ROWS, _HELD_CHARACTERS = 1 << 16, 1 << 22


class Printer:
    """Gathers the lines of a function's pairs, and how many came before each line of its input."""

    def __init__(self, wiring: Wiring, output: Output) -> None:
        self._line_of, self._output = line_writer(wiring), output
        self._rows: list[str] = []
        self._marks: list[int] = []
        self._size = 0

    def call(self, function: Function, key: Any, value: Any) -> None:
        rows, line_of = self._rows, self._line_of
        self._marks.append(len(rows))
        for pair in function(key, value) or ():
            if not isinstance(pair, _PAIR_TYPES) or len(pair) != 2:
                raise ProgramError(f"gave a {type(pair).__name__} that is not a pair. Write `yield key, value`")
            rows.append(line := line_of(pair[0], pair[1]))
            self._size += len(line) + 16
            if self._size > _HELD_CHARACTERS:
                self.flush()

    def pass_lines(self, count: int) -> None:
        """More lines of the same group have been read."""
        self._marks += [len(self._rows)] * count
        if len(self._marks) > _HELD_ROWS:
            self.flush()

    def flush(self) -> None:
        text, marks = "".join(self._rows), np.array(self._marks, np.int64)
        self._rows.clear()
        self._marks.clear()
        self._size = 0
        self._output.write(split_at_lf(text.encode(errors="surrogateescape")), marks)


def run_mapper(function: Function, wiring: Wiring, chunks: Iterable[Lines], output: Output) -> None:
    printer, schema, separator = Printer(wiring, output), input_schema(wiring), os.fsdecode(wiring.key_separator)
    try:
        for lines in chunks:
            if separator:
                for key, _, value in (line.partition(separator) for line in _texts(lines)):
                    printer.call(function, key, value)
            else:
                for record in as_rows(lines, schema).to_pylist() if schema else _texts(lines):
                    printer.call(function, None, record)
            printer.flush()
    finally:
        printer.flush()  # the marks name the record that a failure came at


def run_reducer(function: Function, wiring: Wiring, chunks: Iterable[Lines], output: Output) -> None:
    printer = Printer(wiring, output)

    def values_in(runs: Iterator[tuple[bytes, list[Any]]]) -> Iterator[list[Any]]:
        for index, (_, values) in enumerate(runs):
            printer.pass_lines(len(values) - (index == 0))
            yield values

    try:
        for key, runs in groupby(_runs(wiring, chunks), itemgetter(0)):
            text, values = key.decode(errors="surrogateescape"), values_in(runs)
            printer.call(function, from_typed(text) if wiring.typed_keys else text, chain.from_iterable(values))
            deque(values, 0)
    finally:
        printer.flush()


def _runs(wiring: Wiring, chunks: Iterable[Lines]) -> Iterator[tuple[bytes, list[Any]]]:
    """Each key with those of its values that lie in one chunk, so that a hot key takes no more memory than another."""
    for lines in chunks:
        keys, texts = split_pairs(lines, Program(output_separator=wiring.pair_separator))
        values = _typed_values(texts) if wiring.typed_input else _texts(texts)
        starts = np.flatnonzero(differs_from_previous(keys))
        bounds = pairwise([*starts.tolist(), len(lines)])
        for key, (start, stop) in zip(take(keys, starts).to_pylist(), bounds, strict=True):
            yield key, values[start:stop]


def _typed_values(lines: Lines) -> list[Any]:
    numbers = bytes(bytes_of(lines)).split(f"{INT}\n".encode())[:-1]
    return list(map(int, numbers) if len(numbers) == len(lines) else map(from_typed, _texts(lines)))


def _texts(lines: Lines) -> list[str]:
    return str(bytes_of(lines), "utf-8", "surrogateescape").split("\n")[:-1]


def line_writer(wiring: Wiring) -> Callable[[Any, Any], str]:
    between, separator = wiring.pair_separator.decode(), os.fsdecode(wiring.part_separator)
    write_value = typed if wiring.output == "function" else plain

    def for_text(key: Any, value: Any) -> str:
        if key is None or value is None:
            return plain(value if key is None else key, separator) + "\n"
        return f"{plain(key, separator)}{separator}{plain(value, separator)}\n"

    def for_function(key: Any, value: Any) -> str:
        if type(value) is int and type(key) is str and key.isascii() and key.isprintable():  # the commonest by far
            return f"{key}{between}{value}{INT}\n"
        return f"{typed(key, True)}{between}{typed(value)}\n"

    if wiring.output == "text":
        return for_text
    if wiring.output == "parquet":
        return lambda key, value: "\t".join(map(parquet_field, _cells(key, value, wiring.columns))) + "\n"
    if wiring.typed_keys:
        return for_function
    return lambda key, value: f"{plain(key)}{between}{write_value(value)}\n"


def _cells(key: Any, value: Any, columns: tuple[str, ...]) -> list[Any]:
    """A pair as one row of Parquet. None is a null where the schema has room for it, and is otherwise left out."""
    if not columns:
        return [key, value]
    keys = list(key) if isinstance(key, tuple) else [] if key is None else [key]
    if isinstance(value, dict):
        if missing := [name for name in columns[len(keys) :] if name not in value]:
            if len(keys) + 1 != len(columns):
                raise ProgramError(f"gave a dict with no {missing[0]!r}, which amr.output.schema names")
        else:
            return keys + [value[name] for name in columns[len(keys) :]]
    values = list(value) if isinstance(value, tuple) else [] if value is None and len(keys) == len(columns) else [value]
    cells = [None, *values] if key is None and len(values) < len(columns) else keys + values
    if len(cells) != len(columns):
        raise ProgramError(f"gave {len(keys + values)} fields for the {len(columns)} columns of amr.output.schema")
    return cells
