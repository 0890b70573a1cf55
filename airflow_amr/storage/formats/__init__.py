"""Record formats by name. Other packages add theirs through the two entry point groups below."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import Format
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.formats.base import InputFormat, OutputFormat, Records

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
