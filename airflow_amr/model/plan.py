"""A job, its waves and its attempts, as the ledger knows them. Workers see only `Plan.job`."""

from typing import Literal

from airflow_amr.model.job import Job, Split, attempt_name, task_name
from airflow_amr.model.manifest import Owner, SideInput
from airflow_amr.model.receipt import Counters, Receipt
from airflow_amr.model.value import Value
from airflow_amr.model.verdict import Policy, Trust, Verdict

JobState = Literal["running", "staged", "blocked", "published", "failed", "superseded"]
"""driver/states.py says what each means, and what moves a job between them."""
UNFINISHED: tuple[JobState, ...] = ("running", "staged", "blocked")


class Plan(Value):
    job: Job
    name: str
    owner: Owner
    splits: tuple[Split, ...]
    output: str
    engine: str
    trust: Trust
    audit_folder: str
    properties: dict[str, str] = {}
    """For the engine, without credentials."""
    overwrite: bool = False
    side_files: tuple[str, ...] = ()
    side_inputs: tuple[SideInput, ...] = ()

    @property
    def maps(self) -> list[str]:
        return [task_name("map", index) for index in range(len(self.splits))]

    @property
    def reduces(self) -> list[str]:
        return [task_name("reduce", index) for index in range(self.job.recipe.reducers)]


class JobRecord(Value):
    plan: Plan
    state: JobState
    policy: Policy | None
    """None for a job that is not audited."""
    fingerprint: str
    """Equal for jobs that run the same programs on the same input."""
    holder: str
    """The process that drives the job. Another takes over by writing its own name here."""
    message: str = ""
    dataset: str = ""
    """The digest of its manifest. It is written just before the swap, and so is the swap's journal."""


class WaveRecord(Value):
    id: str
    avoid: frozenset[str]
    maps: tuple[int, ...]
    """For reduces, the number of the attempt of each map that they are given."""
    live: bool = True
    on: str = ""
    """The one worker that must run it."""
    trial: str = ""
    """The attempt that it runs again, if it is a run of that attempt's trial."""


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
    def failure_kind(self) -> str | None:
        failure = self.receipt.failure if self.state == "failed" and self.receipt else None
        return failure.kind if failure else None

    @property
    def name(self) -> str:
        return attempt_name(self.task, self.number)
