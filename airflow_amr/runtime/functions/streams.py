"""A function's input in chunks, and its output with the marks that say which unit made what."""

import os
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from airflow_amr.runtime.functions.wiring import Wiring
from airflow_amr.runtime.marks import MarkWriter
from airflow_amr.storage.lines import Ints, Lines, bytes_of, offsets_of, split_at_lf

CHUNK_BYTES = 1 << 20


def chunks(source: IO[bytes], size: int = CHUNK_BYTES) -> Iterator[Lines]:
    """Where a chunk ends depends on the input alone, so a whole replay sees the same batches."""
    while data := source.read(size) + source.readline():
        yield split_at_lf(data)


def input_schema(wiring: Wiring) -> pa.Schema | None:
    if not wiring.schemas:
        return None
    url = os.environ["mapreduce_map_input_file"].removeprefix("file:")  # noqa: SIM112
    return pa.ipc.read_schema(pa.py_buffer(wiring.schemas.get("") or wiring.schemas[url]))


class Output:
    """A reducer's marks are one line late, as most scripts' are, because that is the reading that is tried first."""

    def __init__(self, sink: IO[bytes], marks: MarkWriter, is_late: bool) -> None:
        self._sink, self._marks, self._is_late = sink, marks, is_late
        if is_late:
            marks.lines_read(np.zeros(1, np.int64), 0)

    def write(self, printed: Lines, rows_before: Ints, lines: Ints | int = 1) -> None:
        """So many of the printed rows came before each run of so many input lines."""
        self._sink.write(bytes_of(printed))
        offsets = offsets_of(printed)
        self._marks.lines_read(offsets[rows_before].repeat(lines), int(offsets[-1]))

    def end_input(self) -> None:
        if not self._is_late:
            self._marks.lines_read(np.zeros(1, np.int64), 0)

    def close(self) -> None:
        self._marks.close()
        self._sink.flush()
