"""An attempt as the ledger knows it."""

from typing import Literal

from airflow_amr.model.job import attempt_name
from airflow_amr.model.receipt import Counters, Receipt
from airflow_amr.model.value import Value
from airflow_amr.model.verdict import Verdict

AttemptState = Literal[
    "running",
    "unaudited",
    "passed",
    "wrong",
    "damaged",
    "unverifiable",
    "failed",  # its receipt reports a failure
    "lost",  # it left no receipt
    "abandoned",  # its wave was stopped, through no fault of the attempt's
]
Blame = Literal["", "suspect", "convicted"]


class Attempt(Value):
    task: str
    number: int
    wave: str
    state: AttemptState = "running"
    input: str = ""
    """For a reduce, the digest of the segments that it was given."""
    worker: str = ""
    receipt_digest: str = ""
    receipt: Receipt | None = None
    verdict: Verdict | None = None
    reason: str = ""
    seconds: float = 0
    blame: Blame = ""
    evidence: str = ""
    stderr: str = ""
    counters: Counters = {}

    @property
    def name(self) -> str:
        return attempt_name(self.task, self.number)
