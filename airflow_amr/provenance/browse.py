"""Pages through and searches one file of a job."""

import os
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_amr.model.errors import UsageError
from airflow_amr.provenance.answer import File, Hit, Trace
from airflow_amr.provenance.runs import Reach, Runs
from airflow_amr.storage.lines import bytes_of, to_numpy


class Matches(NamedTuple):
    lines: Trace
    resume_at: int | None
    """The line to search from next, or None if the search came to the end of the file."""


def lines_of(file: File, numbers: Runs) -> Trace:
    return Trace([Hit(file, Reach.exactly(numbers))])


def search(
    file: File, pattern: str, *, regex: bool, ignore_case: bool, from_line: int, limit: float, max_bytes: float
) -> Matches:
    """Stops after `limit` matches, or once `max_bytes` have been looked at. Pages that have changed match nothing."""
    match = pc.match_substring_regex if regex else pc.match_substring
    rest = lines_of(file, Runs.between(max(from_line, 1) - 1, file.lines))
    matched, count, searched, after = [np.empty(0, np.int64)], 0, 0, file.lines
    for _, (numbers, _, texts) in rest.found():
        if texts is not None:
            try:
                here = numbers[to_numpy(match(texts, os.fsencode(pattern), ignore_case=ignore_case))]
            except pa.ArrowInvalid as error:
                raise UsageError(f"The pattern is not in RE2's syntax. {error}") from None
            matched.append(here[: int(min(limit - count, len(here)))])
            count += len(matched[-1])
            searched += len(bytes_of(texts))
        searched += len(numbers)
        if count >= limit or searched >= max_bytes:
            after = int((matched[-1] if count >= limit else numbers)[-1]) + 1
            break
    found = lines_of(file, Runs.of(np.concatenate(matched)))
    found.notes = rest.notes
    return Matches(found, after + 1 if after < file.lines else None)
