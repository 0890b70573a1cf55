"""What a function's process is given (two side files, and its input in chunks) and how it writes its output."""

import functools
import os
import pickle
from array import array
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any, Literal

from airflow_amr.model.value import Value
from airflow_amr.runtime.builtins import FIELD_MARK
from airflow_amr.runtime.program.marks import MarkWriter

if TYPE_CHECKING:
    from airflow_amr.support.byte_strings import Bytes, Ints

VERSION = 1
SOURCE_ROW = "source_row"

CHUNK_BYTES = 1 << 20


class FunctionConfig(Value):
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
        """Separates key from value in the shuffle. A key's own fields are separated by tabs."""
        return b"\x1f" if self.typed_keys else FIELD_MARK


def file_names(role: str) -> tuple[str, str]:
    """Of the config and of the function's snapshot."""
    return f"_amr_{role}.json", f"_amr_{role}.pickle"


class SnapshotReader(pickle.Unpickler):
    """Reads a job's own code, which is trusted, and never a record. See planning/functions.py."""

    def find_class(self, module: str, name: str) -> Any:
        """Stored functions of format 1 may name this module as it was once called."""
        return super().find_class(__name__ if module == "airflow_amr.runtime.functions.wiring" else module, name)

    def persistent_load(self, saved: Any) -> Any:
        return saved[0](saved[1:]) if isinstance(saved, list) else saved


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def pass_through(key: Any, values: Any) -> Any:
    """Stands in for the identity reducer after a function, whose keys and values still have to become text."""
    return ((key, value) for value in values)


def chunks(source: IO[bytes]) -> Iterator[bytes]:
    """Whole lines. Where a chunk ends depends on the input alone, so a whole replay sees the same batches."""
    while data := source.read(CHUNK_BYTES) + source.readline():
        yield data


def input_schema(config: FunctionConfig) -> bytes | None:
    if not config.schemas:
        return None
    url = os.environ["mapreduce_map_input_file"].removeprefix("file:")  # noqa: SIM112
    return config.schemas.get("") or config.schemas[url]


class Output:
    """A function's lines and their marks. A reducer's marks are one line late, as most scripts' are."""

    def __init__(self, sink: IO[bytes], marks: MarkWriter, is_late: bool) -> None:
        self._sink, self._marks, self._is_late = sink, marks, is_late
        if is_late:
            marks.lines_read(array("i", [0]), 0)

    def write(self, printed: "Bytes", before: "Ints | array[int]") -> None:
        """So many of the printed bytes came before each of the next lines of input."""
        self._sink.write(printed)
        self._marks.lines_read(before, len(printed))

    def end_input(self) -> None:
        if not self._is_late:
            self._marks.lines_read(array("i", [0]), 0)

    def close(self) -> None:
        self._marks.close()
        self._sink.flush()
