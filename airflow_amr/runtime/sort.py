"""Sorts a map's rows by partition, key and emission number, and spills what does not fit in memory.

Rows are touched once: each chunk's are sorted into entries while it is still in the processor's cache. From then on
only entries are compared and moved, by merging the chunks.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import Segment
from airflow_amr.model.receipt import segments_in
from airflow_amr.model.recipe import Program, Recipe
from airflow_amr.runtime.keys import partition_of, sort_keys
from airflow_amr.runtime.merge import Run, block_bytes, merge, with_order
from airflow_amr.runtime.ordering import differs_from_previous, order_by_number, partitioned_order
from airflow_amr.runtime.pairs import Pairs, split_if_one_value, split_pairs
from airflow_amr.storage.blobs import write_segments
from airflow_amr.storage.columns import run_starts
from airflow_amr.storage.entries import MAX_ROWS, coalesce, encode, entries, read_entries
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.storage.lines import Binaries, Ints, Lines, bytes_of, repeated_value, take, to_numpy

_HELD_SHARE = 0.6  # of the sort's memory; the rest is for the merge


class _Groups(NamedTuple):
    """The order of some rows, and for each run of one key in it, where it starts, the key and its partition."""

    rows: Ints
    starts: Ints
    keys: Binaries
    partitions: Ints


class _Chunk(NamedTuple):
    entries: pa.RecordBatch
    edges: Ints
    """Where each partition begins, then the number of entries."""
    step: int
    """About so many entries make a block."""

    def run(self, partition: int) -> Run:
        start, stop = self.edges[partition : partition + 2].tolist()
        # Its size is 0 to a merge, since it is in memory already.
        return Run((self.entries[at : min(at + self.step, stop)] for at in range(start, stop, self.step)), 0)


class Sorter:
    def __init__(self, recipe: Recipe, scratch: Path) -> None:
        self._recipe, self._scratch = recipe, scratch
        self._held: list[_Chunk] = []
        self._held_bytes = self._rows = 0
        self._keys_repeat = True
        self._spills: list[tuple[Segment, ...]] = []

    def add_printed(self, lines: Lines, program: Program) -> None:
        if len(lines):
            self.add((self._keys_repeat and split_if_one_value(lines, program)) or split_pairs(lines, program))

    def add(self, pairs: Pairs) -> None:
        """The next rows. A key's rows among them make one entry, so they should come to a few megabytes at most."""
        recipe = self._recipe
        if self._rows + len(pairs.keys) > MAX_ROWS:
            raise UsageError(f"A mapper printed more than {MAX_ROWS:,} lines. Split its input among more maps.")
        if not len(pairs.keys):
            return
        group = _group_by_hashing if self._keys_repeat else _group_by_sorting
        rows, starts, keys, partitions = group(pairs.keys, recipe)
        self._keys_repeat = 2 * len(starts) < len(rows)
        values = pairs.values if repeated_value(bytes_of(pairs.values), len(rows)) else take(pairs.values, rows)
        numbers = (rows + self._rows).astype(np.uint32)
        (batch,) = with_order([entries(keys, np.append(starts, len(rows)), values, numbers)], recipe.keys)
        edges = np.searchsorted(partitions, np.arange(recipe.reducers + 1))
        size = batch.nbytes + edges.nbytes
        if self._held and self._held_bytes + size > recipe.sort_bytes * _HELD_SHARE:
            self._spill()
        self._held.append(_Chunk(batch, edges, max(1, len(batch) * block_bytes(recipe) // batch.nbytes)))
        self._held_bytes += size
        self._rows += len(rows)

    def partitions(self) -> Iterator[Iterator[pa.RecordBatch]]:
        """For each partition in turn, its entries, in blocks."""
        return (self._merged(partition, self._spills) for partition in range(self._recipe.reducers))

    def _spill(self) -> None:
        folder = tempfile.mkdtemp(dir=self._scratch)
        segments = (encode(self._merged(partition, [])) for partition in range(self._recipe.reducers))
        self._spills.append(segments_in(folder, write_segments(Path(folder), segments)))
        self._held, self._held_bytes = [], 0

    def _merged(self, partition: int, spills: list[tuple[Segment, ...]]) -> Iterator[pa.RecordBatch]:
        recipe, segments = self._recipe, (spill[partition] for spill in spills)
        runs = [Run(with_order(read_entries(LOCAL, each), recipe.keys), each.blob.size) for each in segments]
        for batch in merge([*runs, *(chunk.run(partition) for chunk in self._held)], recipe, self._scratch, blocks=1):
            yield coalesce(batch, np.flatnonzero(differs_from_previous(batch["key"])))


def _group_by_sorting(keys: Binaries, recipe: Recipe) -> _Groups:
    partitions = partition_of(keys, recipe.keys, recipe.reducers)
    rows = partitioned_order(sort_keys(keys, recipe.keys), partitions)
    keys = take(keys, rows)
    starts = np.flatnonzero(differs_from_previous(keys))
    return _Groups(rows, starts, keys if len(starts) == len(keys) else take(keys, starts), partitions[rows[starts]])


def _group_by_hashing(keys: Binaries, recipe: Recipe) -> _Groups:
    """The same answer, sooner where keys repeat, since only the distinct ones are partitioned and compared."""
    encoded = pc.dictionary_encode(keys)
    distinct, codes = encoded.dictionary, to_numpy(encoded.indices)
    partitions, comparable = partition_of(distinct, recipe.keys, recipe.reducers), sort_keys(distinct, recipe.keys)
    order, ranks = partitioned_order(comparable, partitions), np.empty(len(distinct), np.int32)
    if recipe.keys.sort_by:  # keys that the comparator cannot tell apart stay in the order printed
        differs = differs_from_previous(take(comparable, order))
        differs[run_starts(partitions[order])] = True
        ranks[order] = np.cumsum(differs)
    else:
        ranks[order] = np.arange(len(order))
    rows = order_by_number(ranks.take(codes))
    codes = codes.take(rows)
    starts = run_starts(codes)
    return _Groups(rows, starts, take(distinct, codes[starts]), partitions[codes[starts]])
