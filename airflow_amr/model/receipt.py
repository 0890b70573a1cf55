"""What a worker claims about an attempt. Nothing here is believed until it is checked."""

from typing import Literal

from airflow_amr.model.value import Blob, Count, Digest, Stage, Value

MAX_RECEIPT_BYTES = 16 << 20

Reading = Literal["late", "eager"]
"""Whether a group's output is printed on seeing the next group's first line, or before reading it."""


class StageReceipt(Value):
    stage: Stage
    read: Digest
    """Of the records that a map read, or of the digests of the segments that a combiner or reducer read."""
    units: Count
    rows: Count
    output: Blob
    partitions: tuple[Blob, ...] = ()
    """For shuffled output, the segments that tile `output`."""
    spans: dict[Reading, Blob] = {}
    """For each reading, the rows printed before each unit and in all, as 64-bit integers. Empty for one wide span."""
    interpreter: str = ""


class Failure(Value):
    """Why an attempt made no output."""

    kind: Literal["program", "usage", "input-changed", "damaged-input", "outage"]
    message: str
    url: str = ""
    """The damaged file."""


class Receipt(Value):
    job: str
    attempt: str
    order: Digest
    """The digest of the order, which fixes the programs, their input and their variables."""
    worker: str
    day: str
    """The date on which the attempt began, in the job's time zone."""
    stages: tuple[StageReceipt, ...] = ()
    failure: Failure | None = None
    counters: dict[str, dict[str, int]] = {}
    status: str = ""
    stderr: str = ""
    """The end of what the programs wrote there."""
