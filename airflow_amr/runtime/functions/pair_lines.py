"""A generator's pair as the line that the next stage, or the output format, expects."""

import os
from collections.abc import Callable
from typing import Any

from airflow_amr.model.errors import ProgramError
from airflow_amr.runtime.functions.fields import INT, parquet_field, plain, typed
from airflow_amr.runtime.functions.wiring import Wiring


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
