"""Compares two whole outputs of a stage, in order or as multisets of rows, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from airflow_amr.audit.tally import Tally
from airflow_amr.model.job import Job
from airflow_amr.model.receipt import Result
from airflow_amr.model.recipe import Program, Recipe
from airflow_amr.model.verdict import Differences
from airflow_amr.replay.rows import KEY_END, entry_rows, part_rows
from airflow_amr.runtime.pairs import Pairs, split_pairs
from airflow_amr.runtime.sort import Sorter
from airflow_amr.storage.blobs import CHUNK_BYTES, blob_of
from airflow_amr.storage.entries import in_larger_batches, read_entries, rows_of, values_of
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.storage.lines import Lines, binaries, bytes_of, join, split_at_lf, take


def _rows(job: Job, result: Result) -> Iterator[Lines]:
    """Shuffled rows begin with their partition, since a row in the wrong one is a wrong row."""
    if not job.shuffles(result.receipt.stage):
        yield from part_rows(LOCAL, result.segments()[0])
        return
    for partition, segment in enumerate(result.segments()):
        for entries in in_larger_batches(read_entries(LOCAL, segment), CHUNK_BYTES):
            rows = entry_rows(entries)
            yield join(binaries(np.zeros(len(rows) + 1, np.int64), b""), b"%d%b" % (partition, KEY_END), rows)


def same_rows(job: Job, one: Result, other: Result) -> bool:
    if one.receipt.output == other.receipt.output:
        return True
    return blob_of(map(bytes_of, _rows(job, one))) == blob_of(map(bytes_of, _rows(job, other)))


def compare_multisets(job: Job, auditors: Result, other: Result, scratch: Path) -> Differences:
    sorter = Sorter(Recipe(Program(), sort_bytes=job.recipe.sort_bytes), scratch)
    for result, tag in ((auditors, b"a\n"), (other, b"o\n")):
        for rows in _rows(job, result):
            sorter.add(Pairs(split_pairs(rows, Program(key_fields=0)).keys, split_at_lf(tag * len(rows))))
    tally = Tally(job.shuffles(auditors.receipt.stage), job.recipe.part_separator)
    for entries in next(sorter.partitions()):
        rows = take(entries["key"], np.repeat(np.arange(len(entries)), rows_of(entries)))
        is_auditors = np.frombuffer(bytes_of(values_of(entries)), np.uint8)[::2] == ord("a")
        tally.add(rows, np.where(is_auditors, 1, -1))
    return tally.finish()
