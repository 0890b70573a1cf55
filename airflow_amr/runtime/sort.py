"""Sorts a map's rows by partition, key and emission number, and spills what does not fit in memory."""

import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import Segment
from airflow_amr.model.receipt import segments_in
from airflow_amr.model.recipe import Recipe
from airflow_amr.runtime.keys import partition_of, sort_keys
from airflow_amr.runtime.merge import Run, block_bytes, merge, with_order
from airflow_amr.runtime.ordering import differs_from_previous, stable_order
from airflow_amr.runtime.pairs import Pairs
from airflow_amr.storage.blobs import write_segments
from airflow_amr.storage.columns import run_starts
from airflow_amr.storage.entries import MAX_ROWS, cut, encode, entries, read_entries
from airflow_amr.storage.lines import Binaries, Ints, Lines, offsets_of, take, to_numpy

_BYTES_PER_ROW = 64  # what the arrays of a sort take, measured


class Sorter:
    def __init__(self, recipe: Recipe, scratch: Path) -> None:
        self._recipe, self._scratch, self._block = recipe, scratch, block_bytes(recipe)
        self._keys: list[Binaries] = []
        self._values: list[Lines] = []
        self._held_bytes = self._sorted_rows = 0
        self._spills: list[tuple[Segment, ...]] = []

    def add(self, pairs: Pairs) -> None:
        size = 3 * int(offsets_of(pairs.keys)[-1] + offsets_of(pairs.values)[-1]) + _BYTES_PER_ROW * len(pairs.keys)
        if self._keys and self._held_bytes + size > self._recipe.sort_bytes:
            self._spill()
        self._keys.append(pairs.keys)
        self._values.append(pairs.values)
        self._held_bytes += size

    def partitions(self) -> Iterator[Iterator[pa.RecordBatch]]:
        """For each partition in turn, its entries, in blocks."""
        if not self._spills:
            yield from self._sort()
            return
        self._spill()
        for segments in zip(*self._spills, strict=True):
            runs = [Run(with_order(read_entries(each), self._recipe.keys), each.blob.size) for each in segments]
            yield merge(runs, self._recipe, self._scratch)

    def _spill(self) -> None:
        folder = tempfile.mkdtemp(dir=self._scratch)
        self._spills.append(segments_in(folder, write_segments(Path(folder), map(encode, self._sort()))))

    def _sort(self) -> Iterator[Iterator[pa.RecordBatch]]:
        count = sum(map(len, self._keys))
        if not count:
            return (iter(()) for _ in range(self._recipe.reducers))
        if self._sorted_rows + count > MAX_ROWS:
            raise UsageError(f"A mapper printed more than {MAX_ROWS:,} lines. Split its input among more maps.")
        # Only the distinct keys are hashed and compared. The rows then sort as numbers: rank above, position below.
        encoded = pc.dictionary_encode(pa.chunked_array(self._keys))
        distinct = encoded.chunks[-1].dictionary
        codes = np.concatenate([to_numpy(chunk.indices) for chunk in encoded.chunks])
        values = pa.concat_arrays(self._values)
        del encoded
        self._keys, self._values, self._held_bytes = [], [], 0
        partitions = partition_of(distinct, self._recipe.keys, self._recipe.reducers)
        packed = (self._ranks(distinct, partitions) << 32)[codes]
        packed |= np.arange(count, dtype=np.uint32)
        packed.sort()
        rows = packed.astype(np.uint32)
        del packed
        codes, values = codes[rows], take(values, rows)
        starts = self._entry_starts(codes, distinct, values)
        rows += self._sorted_rows
        self._sorted_rows += count
        codes = codes[starts[:-1]]
        batch = entries(take(distinct, codes), starts, values, rows)
        edges = np.searchsorted(partitions[codes], np.arange(self._recipe.reducers + 1)).tolist()
        return (cut(batch[start:stop], self._block) for start, stop in pairwise(edges))

    def _ranks(self, distinct: Binaries, partitions: Ints) -> NDArray[np.uint64]:
        """Each key's place in the output. Keys of one partition that the comparator cannot tell apart share one."""
        comparable = sort_keys(distinct, self._recipe.keys)
        order = stable_order(comparable)
        order = order[np.argsort(partitions[order].astype(np.min_scalar_type(self._recipe.reducers)), kind="stable")]
        ranks = np.empty(len(order), np.uint64)
        if comparable is distinct:
            ranks[order] = np.arange(len(order))
        else:
            begins = differs_from_previous(take(comparable, order))
            begins[run_starts(partitions[order])] = True
            ranks[order] = np.cumsum(begins)
        return ranks

    def _entry_starts(self, codes: Ints, distinct: Binaries, values: Lines) -> Ints:
        """The rows at which entries begin: where the key changes, and every block's worth within a hot key."""
        starts, offsets = np.append(run_starts(codes), len(codes)), offsets_of(values)
        key_sizes, rows = np.diff(offsets_of(distinct))[codes[starts[:-1]]], np.diff(starts)
        hot = np.flatnonzero((key_sizes * rows + np.diff(offsets[starts]) > self._block) & (rows > 1))
        cuts = []
        for entry in hot:
            start, stop = starts[entry : entry + 2]
            sizes = offsets[start:stop] - offsets[start] + key_sizes[entry] * np.arange(stop - start)
            cuts.append(start + run_starts(sizes // self._block)[1:])
        if not cuts:
            return starts
        extra = np.concatenate(cuts)
        return np.insert(starts, np.searchsorted(starts, extra), extra)
