"""What a worker claims about an attempt. Nothing here is believed until it is checked."""

from itertools import accumulate
from typing import Literal

from airflow_amr.model.job import Segment
from airflow_amr.model.value import Blob, Count, Digest, Stage, Value, value_digest

MAX_RECEIPT_BYTES = 16 << 20

Counters = dict[str, dict[str, int]]
Reading = Literal["late", "eager"]
"""Whether a group's output is printed on seeing the next group's first line, or before reading it."""


class StageReceipt(Value):
    stage: Stage
    read: Digest
    """Of the records that a map read, or of the digests of the segments that a combiner or reducer read."""
    units: Count
    rows: Count
    output: tuple[Blob, ...]
    """The segments that tile the output file: one for each partition, or one for a part file."""
    spans: dict[Reading, Blob] = {}
    """For each reading, the file that storage/spans.py describes. Empty for one wide span."""


class Result(Value):
    """A stage's files, and the folder that holds them. Their names are digests, so a receipt never supplies a path."""

    folder: str
    receipt: StageReceipt

    def segments(self) -> tuple[Segment, ...]:
        return segments_in(self.folder, self.receipt.output)

    def spans(self) -> dict[Reading, Segment]:
        return {reading: segments_in(self.folder, (blob,))[0] for reading, blob in self.receipt.spans.items()}


def segments_in(folder: str, blobs: tuple[Blob, ...]) -> tuple[Segment, ...]:
    """The segments of the file in `folder` that `blobs` tile."""
    url, offsets = f"{folder}/{file_name(blobs)}", accumulate((blob.size for blob in blobs), initial=0)
    return tuple(Segment(url, offset, blob) for offset, blob in zip(offsets, blobs, strict=False))


def file_name(blobs: tuple[Blob, ...]) -> str:
    return blobs[0].digest if len(blobs) == 1 else value_digest(blobs)


class Failure(Value):
    """Why an attempt made no output."""

    kind: Literal["program", "usage", "input-changed", "damaged-input", "malformed-input", "outage", "internal"]
    message: str
    url: str = ""
    """The damaged file."""


class Receipt(Value):
    job: str
    attempt: str
    order: Digest
    """The digest of the order, which fixes the programs, their input and their variables."""
    worker: str
    stages: tuple[StageReceipt, ...] = ()
    failure: Failure | None = None
    counters: Counters = {}
    """In version 1. Later ones have `counted`."""
    stderr: Blob | None = None
    """A file with the end of the programs' stderr. That may hold input records, and receipts are published."""
    counted: Blob | None = None
    """A file with the programs' counters, as JSON. Their names may hold anything too."""
