"""Runs one stage of a task from its input to its files. Workers and whole replays both come through here."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from airflow_amr.model.job import Job
from airflow_amr.model.receipt import Result, StageReceipt
from airflow_amr.model.value import Stage
from airflow_amr.runtime.inputs import Batch, StageInput
from airflow_amr.runtime.merge import block_bytes
from airflow_amr.runtime.pairs import as_part_lines, split_pairs
from airflow_amr.runtime.program import ProgramRun
from airflow_amr.runtime.sort import Sorter
from airflow_amr.storage.blobs import write_segments
from airflow_amr.storage.entries import cut, encode, entries
from airflow_amr.storage.lines import Bytes, Lines, bytes_of
from airflow_amr.storage.spans import encode_spans


def run_stage(job: Job, stage: Stage, run: ProgramRun, source: StageInput, folder: Path, scratch: Path) -> Result:
    """Leave the stage's output and spans in the local `folder`."""
    recipe = job.recipe

    def printed(batches: Iterator[Batch]) -> Iterator[Lines]:
        return run.printed((batch.feed() for batch in batches), source.describe)

    def combined(batches: Iterator[Batch]) -> Iterator[Bytes]:
        if (first := next(batches, None)) is not None:
            for lines in printed(chain([first], batches)):
                keys, values = split_pairs(lines, run.program)
                numbers = np.arange(run.rows - len(lines), run.rows, dtype=np.uint32)
                yield from encode(cut(entries(keys, np.arange(len(lines) + 1), values, numbers), block_bytes(recipe)))

    if stage == "combine":
        output = write_segments(folder, map(combined, source.streams()))
    elif job.shuffles(stage):
        sorter = Sorter(recipe, scratch)
        for lines in printed(next(source.streams())):
            sorter.add_printed(lines, run.program)
        output = write_segments(folder, map(encode, sorter.partitions()))
    else:
        part = (as_part_lines(lines, run.program, recipe.part_separator) for lines in printed(next(source.streams())))
        output = write_segments(folder, [map(bytes_of, part)])
    spans = {
        reading: write_segments(folder, [encode_spans(bounds)])[0] for reading, bounds in run.spans.finish().items()
    }
    receipt = StageReceipt(stage, source.digest, run.units, run.rows, output, spans if job.capture else {})
    return Result(str(folder), receipt)
