"""The states that a job can be in, and what moves it. Every change of state goes through `move`.

running     Its tasks are being run. From the command line they are also audited now, so it is never `staged`.
staged      Every task has ended, and the output waits out of sight for the audit, which may have tasks run again.
blocked     The audit did not pass, or was stopped. In Airflow, clearing the audit's task resumes it. A command cannot
            resume, so its files are removed.
published   Its output is in place.
failed      It has been given up, and its files are removed.
superseded  Before it had published, a later job took its output path. Its files are removed.

A job stays `published` when a later one replaces its output.

A job begins as `running`. In the first three states it holds the lease on its output, so no other job may write there.
An outage in Airflow moves nothing: the task's retry takes the job up where it is.
"""

from typing import Literal

from sqlalchemy import Connection

from airflow_amr.ledger import jobs
from airflow_amr.model.errors import AuditError, OutageError
from airflow_amr.model.manifest import Owner
from airflow_amr.model.plan import JobState

Event = Literal[
    "tasks ended",
    "audit started",
    "output swapped in",
    "audit failed",
    "error",
    "stopped",
    "output taken",
    "abandoned",
]

MOVES: dict[Event, dict[JobState, JobState]] = {
    # The job's task in Airflow has an attempt for every task.
    "tasks ended": {"running": "staged"},
    # The audit's task begins, or begins again after it was cleared.
    "audit started": {"running": "running", "staged": "staged", "blocked": "staged"},
    # The swap is the commit, so it counts even if the job had been given up while its publisher was still at work.
    "output swapped in": dict.fromkeys(("running", "staged", "blocked", "failed", "superseded"), "published"),
    # The audit did not pass or, in Airflow, the audit's task ended with any other error. See `event_for`.
    "audit failed": {"running": "blocked", "staged": "blocked"},
    # Any other error: the program failed, the job could not be set up, a command met an outage, or with `online=True`
    # the audit did not pass inside the job's own task.
    "error": {"running": "failed", "staged": "failed"},
    # A signal, a timeout or a person ended its task, or that task's last try met an outage.
    "stopped": {"running": "failed", "staged": "blocked", "blocked": "blocked"},
    # Its own task instance ran again, or another job was told to overwrite, or its command is gone.
    "output taken": dict.fromkeys(("running", "staged", "blocked"), "superseded"),
    # `amr gc` found that nobody will come back for it.
    "abandoned": dict.fromkeys(("running", "staged", "blocked"), "failed"),
}


def event_for(error: BaseException, owner: Owner, *, in_audit_task: bool) -> Event | None:
    """What an error that ends a job's driver does to the job. None leaves it for a retry."""
    if not owner.dag_id:
        return "audit failed" if isinstance(error, AuditError) else "error"
    if isinstance(error, OutageError):
        return None
    return "audit failed" if in_audit_task else "error"


def move(db: Connection, job_id: str, event: Event, message: str = "") -> JobState:
    """The state that the job is then in. An event that the table does not list for its state changes nothing."""
    state = jobs.state_and_holder(db, job_id)[0]
    if state in MOVES[event]:
        jobs.set_state(db, job_id, state := MOVES[event][state], message)
    return state
