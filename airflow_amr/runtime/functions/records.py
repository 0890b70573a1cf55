"""Calls a generator for each record or key group, with mrjob's signatures.

An audit starts this several times for each task, so it imports neither numpy nor pyarrow unless the input is Parquet.
"""

import os
import re
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from airflow_amr.model.errors import ProgramError
from airflow_amr.runtime.functions.fields import INT, from_typed, line_writer
from airflow_amr.runtime.functions.protocol import CHUNK_BYTES, FunctionConfig, Output, input_schema

Function = Callable[[Any, Any], Iterable[Any] | None]
_PAIR_TYPES = tuple, list


class _Printer:
    """Gathers the lines of a function's pairs, and how many bytes came before each line of its input."""

    def __init__(self, config: FunctionConfig, output: Output) -> None:
        self._line_of, self._output = line_writer(config), output
        self._printed, self._marks = bytearray(), array("i")

    def call(self, function: Function, key: Any, value: Any) -> None:
        printed, line_of = self._printed, self._line_of
        self._marks.append(len(printed))
        for pair in function(key, value) or ():
            if not isinstance(pair, _PAIR_TYPES) or len(pair) != 2:
                raise ProgramError(f"gave a {type(pair).__name__} that is not a pair. Write `yield key, value`")
            printed += line_of(pair[0], pair[1]).encode("utf-8", "surrogateescape")
            if len(printed) > CHUNK_BYTES:
                self.flush()

    def pass_lines(self, count: int) -> None:
        """More lines of the same group have been read."""
        self._marks.extend(array("i", [len(self._printed)]) * count)
        if len(self._marks) > CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        self._output.write(self._printed, self._marks)
        del self._printed[:], self._marks[:]


def run_mapper(function: Function, config: FunctionConfig, chunks: Iterable[bytes], output: Output) -> None:
    printer, schema, separator = _Printer(config, output), input_schema(config), os.fsdecode(config.key_separator)
    try:
        for chunk in chunks:
            if separator:
                for key, _, value in (line.partition(separator) for line in _lines(chunk)):
                    printer.call(function, key, value)
            else:
                for record in _rows(chunk, schema) if schema else _lines(chunk):
                    printer.call(function, None, record)
            printer.flush()
    finally:
        printer.flush()  # the marks name the record that a failure came at


def _lines(chunk: bytes) -> list[str]:
    return chunk.decode(errors="surrogateescape").split("\n")[:-1]


def _rows(chunk: bytes, schema: bytes) -> Any:
    from airflow_amr.runtime.functions.batches import parquet_rows
    from airflow_amr.support.byte_strings import split_at_lf

    return parquet_rows(split_at_lf(chunk), schema).to_pylist()


def run_reducer(function: Function, config: FunctionConfig, chunks: Iterable[bytes], output: Output) -> None:
    printer = _Printer(config, output)

    def values_in(runs: Iterator[tuple[str, list[Any]]]) -> Iterator[list[Any]]:
        for index, (_, values) in enumerate(runs):
            if count := len(values) - (index == 0):
                printer.pass_lines(count)
            yield values

    try:
        for key, runs in groupby(_runs(config, chunks), itemgetter(0)):
            values = values_in(runs)
            printer.call(function, from_typed(key) if config.typed_keys else key, chain.from_iterable(values))
            deque(values, 0)
    finally:
        printer.flush()


def _runs(config: FunctionConfig, chunks: Iterable[bytes]) -> Iterator[tuple[str, list[Any]]]:
    """Each key with those of its values that lie in one chunk, so that a hot key takes no more memory than another."""
    separator = config.pair_separator.decode()
    lines_with_one_key = re.compile(rf"(.*?){separator}(.*(?:\n\1{separator}.*)*)\n")
    for chunk in chunks:
        for key, rest in lines_with_one_key.findall(chunk.decode(errors="surrogateescape")):
            between = f"\n{key}{separator}"
            if not config.typed_input:
                yield key, rest.split(between)
            elif rest.endswith(INT) and len(digits := rest[:-1].split(INT + between)) > rest.count("\n"):
                yield key, list(map(int, digits))
            else:
                yield key, list(map(from_typed, rest.split(between)))
