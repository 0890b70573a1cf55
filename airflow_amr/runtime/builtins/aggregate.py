"""`-reducer aggregate`: each key is `Function:id`, and its line is the id and the function of its values."""

import sys
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_amr.model.errors import ProgramError
from airflow_amr.runtime.builtins import FIELD_MARK
from airflow_amr.runtime.builtins.aggregators import AGGREGATORS
from airflow_amr.runtime.fields import Separators, concatenate, cut_out
from airflow_amr.runtime.java_text import as_valid_utf8
from airflow_amr.runtime.marks import MarkWriter
from airflow_amr.runtime.ordering import differs_from_previous
from airflow_amr.storage.lines import Binaries, Ints, Lines, bytes_of, offsets_of, split_at_lf, take, to_numpy

_BY_NAME = {name.lower().encode(): name for name in AGGREGATORS}


def aggregate(source: IO[bytes], sink: IO[bytes], marks: MarkWriter, batch_bytes: int = 1 << 21) -> None:
    """Like most reducers, this prints a group once it has read the first line of the next."""
    held, last_line = split_at_lf(b""), b""
    # Reading at least as much as is held keeps the time linear for a group with many distinct values.
    while data := source.read(max(batch_bytes, len(bytes_of(held)))) + source.readline():
        carried = len(held)
        groups, output, held = _summarise(split_at_lf(b"".join([bytes_of(held), data])))
        sink.write(bytes_of(output[:-1]))
        offsets, last_line = offsets_of(output), output[-1].as_py()
        marks.lines_read(offsets[np.append(0, groups[:-1])[carried:]], int(offsets[-2]))
    sink.write(last_line)
    marks.lines_read(np.zeros(1, np.int64), len(last_line))
    marks.close()


def _summarise(lines: Lines) -> tuple[Ints, Lines, Lines]:
    """Each line's group, each group's output, and input lines that can stand for the last group."""
    separators = Separators(lines, FIELD_MARK)
    key_ends = separators.nth(1)
    keys = cut_out(lines, separators.starts, key_ends)
    values = cut_out(lines, key_ends + len(FIELD_MARK), separators.ends - 1)
    begins_group = differs_from_previous(keys, None)
    groups, starts = np.cumsum(begins_group) - 1, np.append(np.flatnonzero(begins_group), len(lines))
    functions, ids = _split_keys(take(keys, starts[:-1]))

    # Sorted keys keep each function's groups together, so this loops a few times in a task.
    reports, changes = [], np.flatnonzero(differs_from_previous(functions, None)).tolist()
    for first, end in zip(changes, [*changes[1:], len(functions)], strict=True):
        name, rows = _BY_NAME.get(functions[first].as_py().lower()), slice(starts[first], starts[end])
        if name is None:
            raise ProgramError(f"a key names none of the functions {', '.join(AGGREGATORS)}")
        try:
            summary = AGGREGATORS[name](groups[rows] - first, values[rows])
        except ProgramError as error:
            raise ProgramError(f"for {name}, {error}") from None
        reports.append(summary.reports)
    output = concatenate(as_valid_utf8(ids), FIELD_MARK, pa.concat_arrays(reports), b"\n")
    return groups, output, concatenate(keys[-1].as_py() + FIELD_MARK, summary.last_values, b"\n")


def _split_keys(keys: Binaries) -> tuple[Binaries, Binaries]:
    if not to_numpy(pc.match_substring(keys, b":")).all():
        raise ProgramError("a key is not of the form Function:id")
    colons = Separators(keys, b":")
    return cut_out(keys, colons.starts, colons.nth(1)), cut_out(keys, colons.nth(1) + 1, colons.ends)


if __name__ == "__main__":
    try:
        aggregate(sys.stdin.buffer, sys.stdout.buffer, MarkWriter())
    except ProgramError as error:
        sys.exit(f"aggregate: {error}. Check what the mapper prints.")
