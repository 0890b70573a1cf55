"""Keys and values as text: typed on their way to another function, and plain on their way to a command or a part file.

Typed, a string is itself, so it sorts and partitions as a script's would. Anything else ends in a byte that names its
type, so that a number still begins with its digits. A tuple's members are separated by tabs, as key fields are.
"""

import json
import os
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from airflow_amr.model.errors import ProgramError
from airflow_amr.runtime.functions.protocol import FunctionConfig
from airflow_amr.support.escapes import NULL, escape, unescape

INT, FLOAT, JSON, TUPLE = "\x01", "\x02", "\x03", "\x04"
_CONSTANTS = (type(None), bool, str, int, float)
_AS_TEXT = (datetime, date, time, Decimal)
_REBUILD: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "bytes": bytes.fromhex,
    "Decimal": Decimal,
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda parts: timedelta(*parts),
}
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_from_json = json.JSONDecoder(object_pairs_hook=lambda pairs: _REBUILD[pairs[0][0]](pairs[0][1])).decode


def typed(value: Any, is_key: bool = False) -> str:
    kind = type(value)
    if kind is str:
        return escape(value, "\t")
    if kind is int:
        return f"{value}{INT}"
    if isinstance(value, tuple) and len(value) > 1:
        return "\t".join([typed_field(member, is_key) for member in value]) + TUPLE
    return typed_field(value, is_key, "\t")


def typed_field(value: Any, is_key: bool = False, keep: str = "") -> str:
    value = _tagged(value, is_key)
    if type(value) is str:
        return escape(value, keep)
    if type(value) is int:
        return f"{value}{INT}"
    if type(value) is float:
        return f"{value + 0.0 if is_key else value}{FLOAT}"  # -0.0 and 0.0 are one key
    return _to_json(value) + JSON


def from_typed(text: str) -> Any:
    tag = text[-1:]
    if tag == INT:
        return int(text[:-1])
    if tag == TUPLE:
        return tuple(map(from_typed, text[:-1].split("\t")))
    if tag == FLOAT:
        return float(text[:-1])
    return _from_json(text[:-1]) if tag == JSON else unescape(text)


def _tagged(value: Any, is_key: bool) -> Any:
    """The value in JSON's terms, where each object names a type. Equal keys come out alike."""
    if type(value) in _CONSTANTS:
        return value
    match value:
        case list():
            return [_tagged(member, is_key) for member in value]
        case tuple():
            return {"tuple": [_tagged(member, is_key) for member in value]}
        case dict():
            items = [[_tagged(name, is_key), _tagged(member, is_key)] for name, member in value.items()]
            return {"dict": sorted(items, key=repr) if is_key else items}
        case set() | frozenset():
            members = sorted((_tagged(member, is_key) for member in value), key=repr)
            return {"set" if isinstance(value, set) else "frozenset": members}
        case bytes():
            return {"bytes": value.hex()}
        case timedelta():
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
    for kind in _AS_TEXT:
        if isinstance(value, kind):
            return {kind.__name__: str(value)}
    return _constant(value)


def _constant(value: Any) -> Any:
    """The plain number or string that one of numpy's, or of a subclass, stands for."""
    numpy = sys.modules.get("numpy")  # which is loaded if the function has made one of its numbers
    if numpy and isinstance(value, numpy.number | numpy.bool_) and type(value.item()) in _CONSTANTS:
        return value.item()
    match value:
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return float(value)
    raise ProgramError(
        f"gave a {type(value).__qualname__}, which cannot be stored. Use strings, bytes, numbers, booleans, None, "
        "dates and times, or tuples, lists, sets and dicts of them"
    )


def plain(value: Any, separator: str = "\t") -> str:
    """For a script or a person to read. A tuple is several fields."""
    if type(value) is int:
        return str(value)
    if isinstance(value, tuple):
        text = separator.join(fields := [plain_field(member) for member in value])
        if any(separator in field for field in fields):
            raise unfit_for_text("a tuple whose member holds the field separator")
    else:
        text = plain_field(value)
    if "\n" in text or "\r" in text:
        raise unfit_for_text("text with a line break")
    return text


def unfit_for_text(what: str) -> ProgramError:
    return ProgramError(
        f"gave {what}, which a line of text cannot keep. Replace that character, put the text in a list or a dict, "
        "which is written as JSON, or use `-outputformat parquet`"
    )


def plain_field(value: Any) -> str:
    if type(value) is str:
        return value
    value = _in_json(value)
    if value is None or isinstance(value, str):
        return value or ""
    return repr(value) if type(value) in (int, float) else json.dumps(value, ensure_ascii=False)


def _parquet_field(value: Any) -> str:
    return NULL if value is None else escape(plain_field(value))


def _in_json(value: Any) -> Any:
    if type(value) in _CONSTANTS:
        return value
    match value:
        case list() | tuple():
            return [_in_json(member) for member in value]
        case set() | frozenset():
            return sorted(map(_in_json, value), key=repr)
        case dict():
            return {plain_field(name): _in_json(member) for name, member in value.items()}
        case bytes():
            return value.decode(errors="surrogateescape")
    return str(value) if isinstance(value, (*_AS_TEXT, timedelta)) else _constant(value)


def line_writer(config: FunctionConfig) -> Callable[[Any, Any], str]:
    """Turns a generator's pair into the line that the next stage, or the output format, expects."""
    between, separator = config.pair_separator.decode(), os.fsdecode(config.part_separator)
    write_value = typed if config.output == "function" else plain

    def for_text(key: Any, value: Any) -> str:
        if key is None or value is None:
            return plain(value if key is None else key, separator) + "\n"
        return f"{plain(key, separator)}{separator}{plain(value, separator)}\n"

    def for_function(key: Any, value: Any) -> str:
        if type(value) is int and type(key) is str and key.isascii() and key.isprintable():  # the commonest by far
            return f"{key}{between}{value}{INT}\n"
        return f"{typed(key, True)}{between}{typed(value)}\n"

    if config.output == "text":
        return for_text
    if config.output == "parquet":
        return lambda key, value: "\t".join(map(_parquet_field, _cells(key, value, config.columns))) + "\n"
    if config.typed_keys:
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
