"""A function's input in chunks, and its output with the marks that say which unit made what."""

import os
from array import array
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from airflow_amr.runtime.functions.wiring import Wiring
from airflow_amr.runtime.marks import MarkWriter

if TYPE_CHECKING:
    from airflow_amr.storage.lines import Bytes, Ints

CHUNK_BYTES = 1 << 20


def chunks(source: IO[bytes]) -> Iterator[bytes]:
    """Whole lines. Where a chunk ends depends on the input alone, so a whole replay sees the same batches."""
    while data := source.read(CHUNK_BYTES) + source.readline():
        yield data


def input_schema(wiring: Wiring) -> bytes | None:
    if not wiring.schemas:
        return None
    url = os.environ["mapreduce_map_input_file"].removeprefix("file:")  # noqa: SIM112
    return wiring.schemas.get("") or wiring.schemas[url]


class Output:
    """A reducer's marks are one line late, as most scripts' are, because that is the reading that is tried first."""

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
