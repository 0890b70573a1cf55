"""Compares two whole outputs of a stage, in order or as multisets of rows, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from airflow_amr.model.job import Job
from airflow_amr.model.receipt import Result
from airflow_amr.model.recipe import Program, Recipe
from airflow_amr.model.verdict import Differences
from airflow_amr.replay.rows import KEY_END, entry_rows, part_rows
from airflow_amr.runtime.ordering import differs_from_previous
from airflow_amr.runtime.pairs import Pairs, split_pairs
from airflow_amr.runtime.sort import Sorter
from airflow_amr.storage.blobs import HashingWriter, blob_of
from airflow_amr.storage.entries import read_entries, rows_of, values_of
from airflow_amr.storage.lines import Binaries, Ints, Lines, binaries, bytes_of, join, split_at_lf, take

SHOWN_ROWS, SHOWN_BYTES = 20, 500


def _rows(job: Job, result: Result) -> Iterator[Lines]:
    """Shuffled rows begin with their partition, since a row in the wrong one is a wrong row."""
    if not job.shuffles(result.receipt.stage):
        yield from part_rows(result.segments()[0])
        return
    for partition, segment in enumerate(result.segments()):
        for entries in read_entries(segment):
            rows = entry_rows(entries)
            yield join(binaries(np.zeros(len(rows) + 1, np.int64), b""), b"%d%b" % (partition, KEY_END), rows)


def same_rows(job: Job, one: Result, other: Result) -> bool:
    if one.receipt.output == other.receipt.output:
        return True
    return blob_of(map(bytes_of, _rows(job, one))) == blob_of(map(bytes_of, _rows(job, other)))


class Comparison(NamedTuple):
    differences: Differences
    digest: str
    """Of the auditor's rows as a multiset."""

    @property
    def equal(self) -> bool:
        return not (self.differences.dropped_count or self.differences.invented_count)


def compare_multisets(job: Job, auditors: Result, other: Result, scratch: Path) -> Comparison:
    sorter = Sorter(Recipe(Program(), sort_bytes=job.recipe.sort_bytes), scratch)
    for result, tag in ((auditors, b"a\n"), (other, b"o\n")):
        for rows in _rows(job, result):
            sorter.add(Pairs(split_pairs(rows, Program(key_fields=0)).keys, split_at_lf(tag * len(rows))))
    multiset, tally = HashingWriter(), _Tally(job.shuffles(auditors.receipt.stage))
    for entries in next(sorter.partitions()):
        rows = take(entries["key"], np.repeat(np.arange(len(entries)), rows_of(entries)))
        is_auditors = np.frombuffer(bytes_of(values_of(entries)), np.uint8)[::2] == ord("a")
        own = take(rows, np.flatnonzero(is_auditors))
        multiset.write(bytes_of(join(own, b"", split_at_lf(b"\n" * len(own)))))
        tally.add(rows, np.where(is_auditors, 1, -1))
    return Comparison(tally.finish(), multiset.blob.digest)


class _Tally:
    """Sums +1 and -1 over each run of equal rows, and keeps the first rows whose sum is not 0."""

    def __init__(self, shuffled: bool) -> None:
        self._shuffled = shuffled
        self._shown: dict[int, list[bytes]] = {1: [], -1: []}
        self._counts = {1: 0, -1: 0}
        self._open: tuple[Binaries, Ints] | None = None

    def add(self, rows: Binaries, signs: Ints) -> None:
        starts = np.flatnonzero(differs_from_previous(rows))
        rows, sums = take(rows, starts), np.add.reduceat(signs, starts)
        if self._open and self._open[0][0] == rows[0]:
            sums[0] += self._open[1][0]
        elif self._open:
            self._close(*self._open)
        self._close(rows[:-1], sums[:-1])
        self._open = rows[-1:], sums[-1:]

    def _close(self, rows: Binaries, sums: Ints) -> None:
        for sign, shown in self._shown.items():
            unmatched = np.flatnonzero(sums * sign > 0)
            self._counts[sign] += int(sums[unmatched].sum()) * sign
            shown += map(self._readable, take(rows, unmatched[: SHOWN_ROWS - len(shown)]).to_pylist())

    def _readable(self, row: bytes) -> bytes:
        return (row.partition(KEY_END)[2].replace(KEY_END, b"\t") if self._shuffled else row)[:SHOWN_BYTES]

    def finish(self) -> Differences:
        if self._open:
            self._close(*self._open)
        return Differences(tuple(self._shown[1]), tuple(self._shown[-1]), self._counts[1], self._counts[-1])
