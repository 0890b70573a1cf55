"""What a record format must provide, and how one is found by name.

Other packages add formats through the entry point groups `airflow_amr.input_formats` and `airflow_amr.output_formats`.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import InputFile, Split
from airflow_amr.model.recipe import Format
from airflow_amr.storage.filesystems import Storage
from airflow_amr.support.byte_strings import Ints, Lines

BATCH_BYTES = 1 << 21

__all__ = ["InputFormat", "OutputFormat", "Records", "input_format", "output_format"]

_INPUT_FORMATS = {
    "text": "airflow_amr.storage.formats.text:TextInput",
    "key-value-text": "airflow_amr.storage.formats.text:KeyValueInput",
    "n-line": "airflow_amr.storage.formats.text:NLineInput",
    "parquet": "airflow_amr.storage.formats.parquet:ParquetInput",
}
_OUTPUT_FORMATS = {
    "text": "airflow_amr.storage.formats.text:TextOutput",
    "parquet": "airflow_amr.storage.formats.parquet:ParquetOutput",
}


class Records(NamedTuple):
    """A batch that is never empty: each record's id in its file, and exactly the bytes that a mapper is fed for it."""

    ids: Ints
    lines: Lines


class InputFormat(ABC):
    storage: Storage
    """Opens a file by its URL, with the slice's credentials."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self.options = options

    @abstractmethod
    def splits(self, file: InputFile, split_size: int) -> list[Split]:
        """Divide a file among map tasks. Raises UsageError for a file that is plainly in another format."""

    @abstractmethod
    def read(self, split: Split, resume_at: int | None = None, batch_bytes: int = BATCH_BYTES) -> Iterator[Records]:
        """The split's records in order of id, from the one whose id is `resume_at` if that is given."""

    def line_counts(self, lines: Lines) -> Ints:
        """How many lines a mapper reads for each of these records."""
        return np.ones(len(lines), np.int64)

    def stored_text(self, split: Split, records: Records) -> Lines:
        """Consecutive records of a split, as a person sees them in the file rather than as a mapper does."""
        return records.lines


class OutputFormat(ABC):
    suffix: str = ""
    """Ends the name of each part file."""
    is_verbatim: bool = False
    """Whether a part file is exactly the lines that it was given."""
    reader: Format
    """The input format that reads a part file back."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self.options = options

    @abstractmethod
    def write(self, batches: Iterable[Lines], stream: IO[bytes]) -> Iterator[Records]:
        """Write one part file, yielding each batch with the ids that `reader` will give it. `stream` stays open."""


def input_format(storage: Storage, format: Format) -> InputFormat:
    reader: InputFormat = _load(format.name, _INPUT_FORMATS, "airflow_amr.input_formats")(format.options)
    reader.storage = storage
    return reader


def output_format(format: Format) -> OutputFormat:
    writer: OutputFormat = _load(format.name, _OUTPUT_FORMATS, "airflow_amr.output_formats")(format.options)
    return writer


def _load(name: str, built_in: Mapping[str, str], group: str) -> Any:
    if name in built_in:
        return pkgutil.resolve_name(built_in[name])
    # Scanning the installed packages is slow, and every task would pay for it.
    from importlib.metadata import entry_points

    installed = entry_points(group=group)
    if name not in installed.names:
        known = ", ".join(sorted({*built_in, *installed.names}))
        raise UsageError(
            f"There is no format named {name!r}. Use one of {known}, or install a package that adds it to {group}."
        )
    return installed[name].load()
