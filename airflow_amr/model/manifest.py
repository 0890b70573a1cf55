"""The signed description of a published output."""

from airflow_amr.model.job import Drill, Job, Split
from airflow_amr.model.recipe import Format
from airflow_amr.model.value import Blob, Value
from airflow_amr.model.verdict import Policy, StageFinding, Trust
from airflow_amr.model.wording import for_operator

METADATA_FOLDER = "_amr"
MANIFEST_NAME = "manifest.json"
STATEMENTS_NAME = "statements.jsonl"
JOB_NAME = "job.json"
"""In the audit folder: the whole job, of which the manifest has only a summary."""
SUCCESS_NAME = "_SUCCESS"
REFINED_FOLDER = "refined"
"""In a job's audit folder: what traces have found out by replay."""
OPTIONS_IN_LEDGER = {"in": "ledger"}
"""Stands for a format's options, which are the values of properties."""


def folder_of_dataset(url: str) -> str:
    """From the URL of one of its parts, or its own."""
    above, _, name = url.rpartition("/")
    return above if name.startswith("part-") else url


class Owner(Value):
    """Who a job runs for. From the command line, only `run_id` is set."""

    dag_id: str = ""
    task_id: str = ""
    run_id: str = ""
    map_index: int = -1
    logical_date: str = ""

    @property
    def claim(self) -> tuple[str, str, int, str]:
        """Owners with equal claims may replace each other's output."""
        return self.dag_id, self.task_id, self.map_index, self.logical_date or self.run_id

    def advise(self, message: str) -> str:
        """The message, with its advice as this owner would type it."""
        return for_operator(message) if self.dag_id else message

    def __str__(self) -> str:
        if not self.dag_id:
            return "a run of `amr run`"
        index = f"[{self.map_index}]" if self.map_index >= 0 else ""
        return f"task {self.dag_id}.{self.task_id}{index} of {self.logical_date or self.run_id}"


class Part(Value):
    name: str
    task: str
    blob: Blob
    rows: int
    modified: str
    pages: Blob | None = None
    """The provenance file that finds a line in the part."""


class AcceptedAttempt(Value):
    task: str
    number: int
    worker: str
    split: Split | None = None
    stages: tuple[StageFinding, ...] = ()
    """Empty if the job was not audited."""


class RecipeSummary(Value):
    reducers: int = 1
    input_format: Format = Format()
    output_format: Format = Format()


class JobSummary(Value):
    """What a manifest says of its job. Whoever can read the output can read this, so it has none of the job's
    arguments, variables or properties. Version 1 has the whole job but for its variables."""

    id: str
    recipe: RecipeSummary
    bundle: Blob
    work: str
    drill: Drill | None = None

    @classmethod
    def of(cls, job: Job) -> "JobSummary":
        read, written = job.recipe.input_format, job.recipe.output_format
        if written.name in ("text", "parquet"):  # their parts say how to read them
            written = Format(written.name)
        formats = (
            each if each.options in ({}, {"key_separator": "\t"}) else Format(each.name, OPTIONS_IN_LEDGER)
            for each in (read, written)
        )
        return cls(job.id, RecipeSummary(job.recipe.reducers, *formats), job.bundle, job.work, job.drill)


class SideInput(Value):
    """A file or folder that a job shipped to its programs."""

    link: str
    url: str
    """Its real path."""
    dataset: str = ""
    """The digest of the published dataset that it is, or is a part of."""


class Manifest(Value):
    job: JobSummary
    name: str
    """The task's id, or the end of the output's path."""
    owner: Owner
    output: str
    published: str
    parts: tuple[Part, ...]
    attempts: tuple[AcceptedAttempt, ...]
    """The maps in order, then the reduces."""
    statements: Blob
    """The accepted attempts' receipts and verdicts, an envelope on each line."""
    policy: Policy | None
    """None if the job was not audited."""
    trust: Trust
    audit_folder: str
    """Holds the auditors' own copy of the job's bundle for the retention period."""
    provenance: str = ""
    """The URL of the folder of provenance files, each named by its digest, if they are not beside the manifest."""
    chain: tuple[int, str] = (0, "")
    """The length and last hash of the ledger's chain when the output was staged."""
    side_files: tuple[str, ...] = ()
    """The names in the programs' working directory."""
    side_inputs: tuple[SideInput, ...] = ()
    """Where those came from. Version 1 does not say."""
