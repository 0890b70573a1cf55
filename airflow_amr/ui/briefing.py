"""One job, for someone in a hurry: how it stands, why, which worker did it, and what to do."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace
from sqlalchemy import Connection

from airflow_amr.ledger import datasets, workers
from airflow_amr.model.value import Value
from airflow_amr.model.verdict import TRUST_WORDS
from airflow_amr.model.wording import NO_ALARM
from airflow_amr.slice.queries import attempts, jobs
from airflow_amr.slice.queries.attempts import AttemptRow, Promise, Tally
from airflow_amr.slice.queries.jobs import JobRow

LISTED_TROUBLES = 3
DRAWN_ATTEMPTS = 300


class Trouble(Value):
    attempt: AttemptRow
    reason: str | None
    """None without the right to task logs."""
    rerun: AttemptRow | None


class Culprit(Value):
    worker: str
    blame: str
    standing: str


class Step(Value, omit_defaults=False):
    """Something to do, and the task or the worker to do it to."""

    words: str
    target: Literal["", "task", "worker"] = ""
    name: str = ""


class Output(Value):
    rows: int
    bytes: int
    replaced: float | None


class Briefing(Value):
    slice: str
    job: JobRow
    stalled: bool
    """It is unfinished, and no task is left to finish it."""
    message: str | None
    """None without the right to task logs."""
    output: Output | None
    culprits: list[Culprit]
    troubles: list[Trouble]
    trouble_count: int
    steps: list[Step]
    promises: list[Promise]
    trust: str
    no_alarm: str
    """Set for a drill that ended with no finding."""
    maps_done: int
    reduces_done: int
    tallies: list[Tally]
    attempts: list[AttemptRow]
    """All of a small job's. Of a large one, only those at the tasks that had trouble."""


def brief(db: Connection, slice_name: str, job: JobRow, *, messages: bool, stalled: bool = False) -> Briefing:
    counted, outdated = attempts.tallies(db, job.id), attempts.replaced(db, job.id)
    troubled = attempts.troubled(db, job.id, DRAWN_ATTEMPTS // 4)
    if sum(each.count for each in counted) <= DRAWN_ATTEMPTS:
        drawn = attempts.page(db, job.id, DRAWN_ATTEMPTS)
    else:
        drawn = attempts.of_tasks(db, job.id, [each.task for each in troubled])
    troubles = [
        Trouble(each, attempts.reason(db, job.id, each) if messages else None, rerun_of(each, drawn))
        for each in troubled[:LISTED_TROUBLES]
    ]
    standings = workers.standings(db)
    culprits = [
        Culprit(name, blame, standings.get(name, "trusted")) for name, blame in attempts.blamed(db, job.id).items()
    ]
    good = [each for each in counted if each.state in ("passed", "unaudited")]
    maps_done = sum(each.maps for each in good) - sum(each.task < "r" for each in outdated)
    dataset = datasets.get(db, job.dataset)
    briefing = Briefing(
        slice_name,
        job,
        stalled,
        jobs.message(db, job.id) if messages else None,
        Output(dataset.rows, dataset.bytes, dataset.replaced) if dataset else None,
        culprits,
        troubles,
        sum(each.count for each in counted if each.state in (*jobs.FINDINGS, *attempts.MISHAPS)),
        [],
        attempts.promises(db, counted, outdated),
        TRUST_WORDS[job.trust],
        NO_ALARM if job.drill and dataset and not any(each.state in jobs.FINDINGS for each in counted) else "",
        maps_done,
        sum(each.count for each in good) - len(outdated) - maps_done,
        counted,
        drawn,
    )
    return replace(briefing, steps=list(_steps(briefing)))


def rerun_of(attempt: AttemptRow, among: list[AttemptRow]) -> AttemptRow | None:
    later = (each for each in among if each.task == attempt.task and each.number > attempt.number)
    return next((each for each in later if each.state != "abandoned"), None)


def _steps(briefing: Briefing) -> Iterator[Step]:
    job, states = briefing.job, {each.state for each in briefing.tallies}
    if job.state in ("blocked", "failed") and not job.dag_id:
        yield Step("Remove the cause, then run the command again.")
    elif briefing.stalled:
        task_id = job.audit_task_id if job.state == "staged" and job.audit_task_id else job.task_id
        yield Step("Its task ended before the job did. See the task's log, then clear it to go on.", "task", task_id)
    elif job.state == "failed":
        yield Step("Remove the cause, then clear the job's task.", "task", job.task_id)
    elif job.state == "blocked":
        mend = Step("Mend the program or its input, then clear the job's task.", "task", job.task_id)
        audit_task, warning = job.audit_task_id or job.task_id, "Marking it as a success publishes nothing."
        if "unverifiable" in states:
            yield mend
            yield Step(f"Or change the audit's settings, then clear its task. {warning}", "task", audit_task)
        else:
            yield Step(f"Remove the cause, then clear the audit's task, which resumes. {warning}", "task", audit_task)
            if states & {"failed", "wrong"}:  # the job runs a snapshot of its programs, which a resumed audit keeps
                yield replace(mend, words="If the program is at fault, mend it and clear the job's task instead.")
    for culprit in briefing.culprits if not job.drill else ():
        if culprit.standing == "quarantined":
            yield Step(
                "Check the worker and the datasets that it touched before you release it.", "worker", culprit.worker
            )
        elif culprit.standing == "suspect":
            yield Step(
                "The worker was wrong, but no trial proved it at fault. Check it, and quarantine it if in doubt.",
                "worker",
                culprit.worker,
            )
