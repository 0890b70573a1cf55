"""Compares two whole outputs of a stage in bounded memory, and sorts the rows that differ into three kinds."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from airflow_amr.model.job import Job
from airflow_amr.model.receipt import Result
from airflow_amr.model.recipe import Program, Recipe
from airflow_amr.model.verdict import Differences
from airflow_amr.replay.replayer import KEY_END, entry_rows, part_rows
from airflow_amr.runtime.shuffle.entries import in_larger_batches, read_entries, rows_of, values_of
from airflow_amr.runtime.shuffle.keys import Pairs, split_pairs
from airflow_amr.runtime.shuffle.sort import Sorter
from airflow_amr.storage.blobs import CHUNK_BYTES, blob_of
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.support.byte_strings import (
    Binaries,
    Ints,
    Lines,
    binaries,
    bytes_of,
    differs_from_previous,
    join,
    split_at_lf,
    take,
)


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
    counter = DifferenceCounter(job.shuffles(auditors.receipt.stage), job.recipe.part_separator)
    for entries in next(sorter.partitions()):
        rows = take(entries["key"], np.repeat(np.arange(len(entries)), rows_of(entries)))
        is_auditors = np.frombuffer(bytes_of(values_of(entries)), np.uint8)[::2] == ord("a")
        counter.add(rows, np.where(is_auditors, 1, -1))
    return counter.finish()


SHOWN_ROWS, SHOWN_BYTES = 20, 500


def terminated(rows: Binaries) -> Binaries:
    return join(rows, b"", split_at_lf(b"\n" * len(rows)))


class DifferenceCounter:
    """Takes rows in order, each with +1 if it is the auditor's and -1 if not. Equal rows cancel out.

    Of what is left, a missing row and an extra one that share a key are one altered row.
    """

    def __init__(self, shuffled: bool, part_separator: bytes) -> None:
        self._shuffled = shuffled
        self._key_rule = (
            Program(output_separator=KEY_END, key_fields=2)
            if shuffled
            else Program(output_separator=part_separator or b"\t", key_fields=int(bool(part_separator)))
        )
        self._last_row: tuple[Binaries, Ints] | None = None
        self._last_key: tuple[Binaries, Ints] | None = None
        self._dropped: list[bytes] = []
        self._altered: list[tuple[bytes, bytes]] = []
        self._invented: list[bytes] = []
        self._counts = np.zeros(3, np.int64)

    def add(self, rows: Binaries, signs: Ints) -> None:
        rows, signs = _after(self._last_row, rows, signs)
        starts = np.flatnonzero(differs_from_previous(rows))
        rows, sums = take(rows, starts), np.add.reduceat(signs, starts)
        self._last_row = rows[-1:], sums[-1:]
        self._add_unmatched(rows[:-1], sums[:-1])

    def finish(self) -> Differences:
        if self._last_row:
            self._add_unmatched(*self._last_row)
        if self._last_key:
            self._close_keys(*self._last_key, np.zeros(1, np.int64))
        dropped, altered, invented = self._counts.tolist()
        return Differences(
            tuple(self._dropped[:SHOWN_ROWS]),
            tuple(self._altered[:SHOWN_ROWS]),
            tuple(self._invented[:SHOWN_ROWS]),
            dropped,
            altered,
            invented,
        )

    def _add_unmatched(self, rows: Binaries, sums: Ints) -> None:
        if not len(unmatched := np.flatnonzero(sums)):
            return
        rows, sums = _after(self._last_key, take(rows, unmatched), sums[unmatched])
        keys = split_pairs(split_at_lf(bytes_of(terminated(rows))), self._key_rule).keys
        starts = np.flatnonzero(differs_from_previous(keys))
        last = int(starts[-1])
        if last:
            self._close_keys(rows[:last], sums[:last], starts[:-1])
        self._last_key = _abridged(rows[last:], sums[last:])

    def _close_keys(self, rows: Binaries, sums: Ints, starts: Ints) -> None:
        missing, extra = (np.add.reduceat(np.maximum(sums * sign, 0), starts) for sign in (1, -1))
        altered, edges = np.minimum(missing, extra), np.append(starts, len(rows))
        kinds = np.array([missing - altered, altered, extra - altered])
        self._counts += kinds.sum(axis=1)
        room = [max(SHOWN_ROWS - len(shown), 0) for shown in (self._dropped, self._altered, self._invented)]
        wanted = [np.flatnonzero(kind)[:most] for kind, most in zip(kinds, room, strict=True)]
        for key in np.unique(np.concatenate(wanted)):
            run = slice(edges[key], edges[key + 1])
            theirs, others = (self._examples(rows[run], sums[run] * sign) for sign in (1, -1))
            self._altered += zip(theirs, others, strict=False)
            self._dropped += theirs[max(len(theirs) - kinds[0, key], 0) :]
            self._invented += others[max(len(others) - kinds[2, key], 0) :]

    def _examples(self, rows: Binaries, counts: Ints) -> list[bytes]:
        chosen = np.flatnonzero(counts > 0)[:SHOWN_ROWS]
        chosen = np.repeat(chosen, np.minimum(counts[chosen], SHOWN_ROWS))[:SHOWN_ROWS]
        return [self._readable(row) for row in take(rows, chosen).to_pylist()]

    def _readable(self, row: bytes) -> bytes:
        return (row.partition(KEY_END)[2].replace(KEY_END, b"\t") if self._shuffled else row)[:SHOWN_BYTES]


def _after(held: tuple[Binaries, Ints] | None, rows: Binaries, sums: Ints) -> tuple[Binaries, Ints]:
    return (pa.concat_arrays([held[0], rows]), np.append(held[1], sums)) if held else (rows, sums)


def _abridged(rows: Binaries, sums: Ints) -> tuple[Binaries, Ints]:
    """One key's first rows on each side. The last that is kept also counts for those that are not."""
    sums, kept = sums.copy(), []
    for side in (np.flatnonzero(sums > 0), np.flatnonzero(sums < 0)):
        if len(side) > SHOWN_ROWS:
            sums[side[SHOWN_ROWS - 1]] = sums[side[SHOWN_ROWS - 1 :]].sum()
        kept.append(side[:SHOWN_ROWS])
    chosen = np.concatenate(kept)
    return take(rows, chosen), sums[chosen]
