"""A job as the trusted side knows it. Workers see only `Plan.job`."""

from typing import Literal

from airflow_amr.model.job import Job, Split, task_name
from airflow_amr.model.manifest import Owner, SideInput
from airflow_amr.model.value import Value
from airflow_amr.model.verdict import Policy, Trust

JobState = Literal[
    "running",
    "staged",  # every task has ended, and the audit has not
    "published",
    "blocked",  # the audit did not pass; it can be resumed
    "failed",
    "superseded",  # a later job has taken its output
]
HOLDS_LEASE: tuple[JobState, ...] = ("running", "staged", "blocked")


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
