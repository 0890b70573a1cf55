"""What a container reports: a file with the outcome of each order, whose digest reaches the master as its status.

Hadoop cuts a status at 1,024 characters whatever it is told, so the outcomes themselves would not fit.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from airflow_amr.model.errors import DamagedError
from airflow_amr.model.value import Digest, Value
from airflow_amr.storage.blobs import read_small, store_new
from airflow_amr.storage.filesystems import Storage

MAX_REASON_CHARACTERS = 2000
MAX_STATUS_CHARACTERS = 1024

_PREFIX = "amr-report-2 "
_OUTCOMES_PER_MIB = 64  # JSON may take six bytes for each character of a reason


class Outcome(Value):
    receipt: Digest | None = None
    reason: str = ""


def write_report(storage: Storage, work: str, outcomes: Sequence[Outcome], scratch: Path) -> str:
    """Store the report in the job's work folder, and return the status that names it."""
    return _PREFIX + store_new(storage, [msgspec.json.encode(_shortened(outcomes))], scratch, work).digest


def read_report(storage: Storage, work: str, status: str, expected: int) -> list[Outcome]:
    """An outcome for each order of a batch. A status that names no report is the reason that all were lost."""
    status = status.removesuffix(" > sort").removesuffix(" > reduce")  # In a job with reduces, Hadoop adds the phase.
    named = re.fullmatch(_PREFIX + "([0-9a-f]{64})", status)
    if not named:
        return _shortened([Outcome(reason=status or "The container reported nothing.")] * expected)
    try:
        text = read_small(storage, f"{work}/{named[1]}", named[1], (1 + expected // _OUTCOMES_PER_MIB) << 20)
        outcomes = msgspec.json.decode(text, type=list[Outcome])
    except (DamagedError, PermissionError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        fault = str(error)
    else:
        if len(outcomes) == expected:
            return _shortened(outcomes)
        fault = f"it should list {expected} tasks and lists {len(outcomes)}"
    return _shortened([Outcome(reason=f"The container's report cannot be used: {fault}.")] * expected)


def _shortened(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """A traceback's cause is at its end."""
    return [Outcome(outcome.receipt, outcome.reason[-MAX_REASON_CHARACTERS:]) for outcome in outcomes]
