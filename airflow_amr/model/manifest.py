"""The signed description of a published output."""

from airflow_amr.model.job import Job, Split
from airflow_amr.model.value import Blob, Value
from airflow_amr.model.verdict import Policy, StageFinding, Trust

METADATA_FOLDER = "_amr"
MANIFEST_NAME = "manifest.json"
STATEMENTS_NAME = "statements.jsonl"
JOB_NAME = "job.json"
"""In the audit folder: the job with its variables, which the manifest leaves out."""
SUCCESS_NAME = "_SUCCESS"
REFINED_FOLDER = "refined"
"""In a job's audit folder: the spans that traces have refined."""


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


class Manifest(Value):
    job: Job
    name: str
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
    """Holds the auditors' own copy of the job's bundle for as long as a wide span needs it."""
    provenance: str = ""
    """The URL of the folder of provenance files, each named by its digest, if they are not beside the manifest."""
    chain: tuple[int, str] = (0, "")
    """The length and last hash of the ledger's chain when the output was staged."""
    side_files: tuple[str, ...] = ()
    """The names in the programs' working directory."""
