"""A stage's output in one form that can be compared, whether it was just printed or has been stored.

A row of a part file is its line. A row of shuffled output is `key CR value LF`: no row can hold a CR of its own.
"""

from collections.abc import Iterator

import pyarrow as pa

from airflow_amr.model.errors import MalformedError, UsageError
from airflow_amr.model.job import Job, Segment
from airflow_amr.model.value import Stage
from airflow_amr.runtime.pairs import Pairs, as_part_lines, split_pairs
from airflow_amr.storage.blobs import segment_chunks
from airflow_amr.storage.entries import render
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.lines import Lines, bytes_of, join, split_at_lf, whole_lines

KEY_END = b"\r"


def as_rows(printed: Lines, job: Job, stage: Stage) -> Lines:
    program = job.recipe.program(stage)
    if not job.shuffles(stage):
        return as_part_lines(printed, program, job.recipe.part_separator)
    return pair_rows(split_pairs(printed, program))


def pair_rows(pairs: Pairs) -> Lines:
    return join(pairs.keys, KEY_END, pairs.values)


def entry_rows(entries: pa.RecordBatch) -> Lines:
    return split_at_lf(bytes_of(render(entries, KEY_END)))


def part_rows(storage: Storage, segment: Segment) -> Iterator[Lines]:
    try:
        for data in whole_lines(segment_chunks(storage, segment), "a part file"):
            if not data.endswith(b"\n"):
                raise MalformedError("a part file has a line that does not end in LF")
            yield split_at_lf(data)
    except UsageError as error:
        raise MalformedError("a part file has a line over the length limit") from error
