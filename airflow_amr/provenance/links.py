"""Between the lines of a part and the records that a later job read from it. Most often they are numbered alike."""

from collections.abc import Iterator

import numpy as np

from airflow_amr.provenance.files import PagedFile
from airflow_amr.provenance.runs import Reach, Runs
from airflow_amr.storage.lines import Ints


def carry(reach: Reach, source: PagedFile, target: PagedFile) -> Reach:
    """The records of `target` that overlap these of `source`, where both are readings of one file."""
    if source.numbering == target.numbering:
        return reach
    source_ids, target_ids = _all_ids(source), _all_ids(target)
    if source_ids is None or target_ids is None:
        return Reach(Runs.between(0, len(target)))

    def overlapping(runs: Runs) -> Runs:
        extents = Runs(source_ids[runs.starts], source_ids[runs.stops])
        return Runs.of(np.flatnonzero(extents.touches(target_ids[:-1], target_ids[1:])))

    found = reach.through(overlapping)
    # A line that was left out for its length seems to belong to the record before it.
    return Reach(found.possible) if any("max_line_bytes" in each.format.options for each in (source, target)) else found


def same_records(numbers: Runs, one: PagedFile, other: PagedFile) -> bool:
    """Whether two readings of a path, at different times, are known to have found the same at these numbers."""
    if one.same_content(other):
        return True
    if one.numbering[:2] != other.numbering[:2] or numbers.stops[-1] > len(other):
        return False
    ids = [[found.ids for found in each.read(numbers)] for each in (one, other)]
    known = [[page for page in pages if page is not None] for pages in ids]
    if list(map(len, known)) != list(map(len, ids)):
        return False
    return np.array_equal(np.concatenate(known[0]), np.concatenate(known[1]))


def _all_ids(file: PagedFile) -> Ints | None:
    """Then a value past them all. None if the file has changed."""
    pages: Iterator[Ints | None] = (found.ids for found in file.read(Runs.between(0, len(file))))
    known = []
    for ids in pages:
        if ids is None:
            return None
        known.append(ids)
    return np.concatenate([*known, [np.iinfo(np.int64).max]])
