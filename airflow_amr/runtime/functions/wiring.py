"""What planning tells the program that runs a function: two side files for each stage."""

import functools
import pickle
from collections.abc import Callable
from typing import Any, Literal

from airflow_amr.model.value import Value
from airflow_amr.runtime.builtins import FIELD_MARK

VERSION = 1
SOURCE_ROW = "source_row"


class Wiring(Value):
    version: int
    batch: bool
    typed_keys: bool
    """Keys keep their types only if no command sees them, since every stage must sort them alike."""
    typed_input: bool
    """Whether the values that it reads were written by a function."""
    output: Literal["function", "command", "text", "parquet"]
    """What reads its output: the next stage, or the output format."""
    part_separator: bytes = b"\t"
    columns: tuple[str, ...] = ()
    """Those of the Parquet output's schema, if one is given."""
    key_separator: bytes = b""
    """Follows the key in a mapper's input, if the format gives one."""
    schemas: dict[str, bytes] = {}
    """For each Parquet input file, by its URL; or under "" if all are alike."""

    @property
    def pair_separator(self) -> bytes:
        """Parts key from value in the shuffle. A key's own fields are parted by tabs."""
        return b"\x1f" if self.typed_keys else FIELD_MARK


def file_names(role: str) -> tuple[str, str]:
    """Of the wiring and of the function's snapshot."""
    return f"_amr_{role}.json", f"_amr_{role}.pickle"


class SnapshotReader(pickle.Unpickler):
    """Reads a job's own code, which is trusted, and never a record. See planning/functions_snapshot.py."""

    def persistent_load(self, saved: Any) -> Any:
        return saved[0](saved[1:]) if isinstance(saved, list) else saved


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def pass_through(key: Any, values: Any) -> Any:
    """Stands in for the identity reducer after a function, whose keys and values still have to become text."""
    return ((key, value) for value in values)
