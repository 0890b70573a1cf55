"""Copies of what a `wrong` verdict rests on. They are taken at once, since the worker could remove its files later."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from airflow_amr.model.errors import DamagedError
from airflow_amr.model.job import Segment
from airflow_amr.model.receipt import Result
from airflow_amr.model.recipe import Recipe
from airflow_amr.model.value import Blob
from airflow_amr.model.verdict import Exhibits
from airflow_amr.runtime.inputs import Batch, RecordBatch, StageInput
from airflow_amr.storage.blobs import segment_chunks, store, write_segments
from airflow_amr.storage.columns import FileColumn, ScratchColumn, runs_of
from airflow_amr.storage.filesystems import LOCAL, Storage
from airflow_amr.storage.formats import input_format
from airflow_amr.storage.formats.base import BATCH_BYTES, Records
from airflow_amr.storage.lines import Bytes, binaries, bytes_of, offsets_of

INPUT, INPUT_ENDS, WORKERS_OUTPUT, AUDITORS_OUTPUT = "input", "input-ends", "worker-output", "auditor-output"


def spans_name(reading: str) -> str:
    return f"worker-spans-{reading}"


def keep_exhibits(
    storage: Storage,
    source: StageInput,
    segments: Iterable[Segment],
    claimed: Result,
    replay: Result,
    scratch: Path,
    folder: str,
) -> Exhibits:
    """A map's input is the records of `source`, end to end. Any other stage's is its `segments`."""

    def keep(chunks: Iterable[Bytes]) -> Blob:
        (blob,) = write_segments(scratch, [chunks])
        store(storage, scratch / blob.digest, folder)
        return blob

    def keep_segments(tiling: Iterable[Segment]) -> Blob:
        return keep(chunk for segment in tiling for chunk in segment_chunks(storage, segment))

    if claimed.receipt.stage == "map":
        ends = ScratchColumn(scratch)
        files = {
            INPUT: keep(_records(source, ends)),
            INPUT_ENDS: keep(block.astype("<i8").data for block in ends.blocks()),
        }
        if files[INPUT].digest != claimed.receipt.read:
            raise DamagedError("its input has changed")
    else:
        files = {INPUT: keep_segments(segments)}
    files |= {WORKERS_OUTPUT: keep_segments(claimed.segments()), AUDITORS_OUTPUT: keep_segments(replay.segments())}
    files |= {spans_name(reading): keep_segments([segment]) for reading, segment in claimed.spans().items()}
    return Exhibits(files, replay.receipt)


def _records(source: StageInput, ends: ScratchColumn) -> Iterator[Bytes]:
    size = 0
    for batch in next(source.streams()):
        pieces = batch.feed().pieces
        ends.append(offsets_of(pieces)[1:] + size)
        size += len(bytes_of(pieces))
        yield bytes_of(pieces)


class ExhibitedRecords:
    """A map's input, read from its exhibits instead of its split."""

    def __init__(self, recipe: Recipe, records: Path, ends: Path, digest: str) -> None:
        self._format = input_format(LOCAL, recipe.input_format)
        self._records, self._ends, self.digest = records, ends, digest

    def streams(self) -> Iterator[Iterator[Batch]]:
        yield self._batches()

    def _batches(self) -> Iterator[Batch]:
        count = 0
        with self._records.open("rb") as stream:
            for block in FileColumn(self._ends).blocks():
                for _, run in runs_of(block // BATCH_BYTES):
                    offsets = np.append(0, block[run] - stream.tell())
                    units = count + np.arange(len(offsets) - 1)
                    count += len(units)
                    records = Records(units, binaries(offsets, stream.read(offsets[-1])))
                    yield RecordBatch(units, records, self._format.line_counts)

    def describe(self, line: int | None, byte: int) -> str:
        return f"the evidence's input, at {f'byte {byte} or before' if line is None else f'line {line + 1}'}"
