"""What the pages show of one job: its state, what went wrong, what to do next, and the jobs next to it in lineage.

The fields of these values are keys in the pages' JSON, so they keep their names.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import sqlalchemy as sa
from airflow.models import TaskInstance
from airflow.utils.session import create_session
from airflow.utils.state import State
from msgspec.structs import replace
from sqlalchemy import Connection

from airflow_amr.history import attempt_queries, job_queries
from airflow_amr.history.attempt_queries import AttemptGroup, AttemptRow, StageSummary
from airflow_amr.history.job_queries import JobRow
from airflow_amr.history.lineage import SourceGroup, source_groups
from airflow_amr.ledger import datasets, jobs, workers
from airflow_amr.model.value import Value
from airflow_amr.model.verdict import TRUST_WORDS
from airflow_amr.model.wording import NO_ALARM

_LISTED_ATTEMPTS = 3
_DRAWN_ATTEMPTS = 300
_DRAWN_NEIGHBOURS = 6


class UnsuccessfulAttempt(Value):
    attempt: AttemptRow
    reason: str | None
    """None without the right to task logs."""
    rerun: AttemptRow | None


class BlamedWorker(Value):
    worker: str
    blame: str
    standing: str


class NextAction(Value, omit_defaults=False):
    """Something to do, and the task or the worker to do it to."""

    words: str
    target: Literal["", "task", "worker"] = ""
    name: str = ""


class Output(Value):
    rows: int
    bytes: int
    replaced: float | None


class JobStatus(Value):
    slice: str
    job: JobRow
    stalled: bool
    """It is unfinished, and no task is left to finish it."""
    message: str | None
    """None without the right to task logs."""
    output: Output | None
    culprits: list[BlamedWorker]
    troubles: list[UnsuccessfulAttempt]
    trouble_count: int
    steps: list[NextAction]
    promises: list[StageSummary]
    trust: str
    no_alarm: str
    """Set for a drill in which no alarm fired."""
    maps_done: int
    reduces_done: int
    tallies: list[AttemptGroup]
    attempts: list[AttemptRow]
    """All of a small job's. Of a large one, only those at the tasks that had an unsuccessful attempt."""


def job_status(db: Connection, slice_name: str, job: JobRow, *, messages: bool, stalled: bool = False) -> JobStatus:
    groups, outdated = attempt_queries.groups(db, job.id), attempt_queries.replaced(db, job.id)
    unsuccessful = attempt_queries.unsuccessful(db, job.id, _DRAWN_ATTEMPTS // 4)
    if sum(each.count for each in groups) <= _DRAWN_ATTEMPTS:
        drawn = attempt_queries.page(db, job.id, _DRAWN_ATTEMPTS)
    else:
        drawn = attempt_queries.of_tasks(db, job.id, [each.task for each in unsuccessful])
    listed = [
        UnsuccessfulAttempt(
            each, attempt_queries.reason(db, job.id, each) if messages else None, _rerun_of(each, drawn)
        )
        for each in unsuccessful[:_LISTED_ATTEMPTS]
    ]
    standings = workers.standings(db)
    blamed = [
        BlamedWorker(name, blame, standings.get(name, "trusted"))
        for name, blame in attempt_queries.blamed(db, job.id).items()
    ]
    good = [each for each in groups if each.state in ("passed", "unaudited")]
    maps_done = sum(each.maps for each in good) - sum(each.task < "r" for each in outdated)
    dataset = datasets.get(db, job.dataset)
    drill = jobs.get(db, job.id).plan.job.drill if job.drill and dataset else None
    status = JobStatus(
        slice_name,
        job,
        stalled,
        job_queries.message(db, job.id) if messages else None,
        Output(dataset.rows, dataset.bytes, dataset.replaced) if dataset else None,
        blamed,
        listed,
        sum(each.count for each in groups if each.state in attempt_queries.UNSUCCESSFUL),
        [],
        attempt_queries.stage_summaries(db, groups, outdated),
        TRUST_WORDS[job.trust],
        NO_ALARM if drill and drill.went_unnoticed((each.worker, each.state) for each in groups) else "",
        maps_done,
        sum(each.count for each in good) - len(outdated) - maps_done,
        groups,
        drawn,
    )
    return replace(status, steps=list(_next_actions(status)))


def _rerun_of(attempt: AttemptRow, among: list[AttemptRow]) -> AttemptRow | None:
    later = (each for each in among if each.task == attempt.task and each.number > attempt.number)
    return next((each for each in later if each.state != "abandoned"), None)


def _next_actions(status: JobStatus) -> Iterator[NextAction]:
    job, states = status.job, {each.state for each in status.tallies}
    if job.state in ("blocked", "failed") and not job.dag_id:
        yield NextAction("Fix the cause, then run the command again.")
    elif status.stalled:
        task_id = job.audit_task_id if job.state == "staged" and job.audit_task_id else job.task_id
        yield NextAction(
            "Its task ended before the job did. Read the task's log, then clear the task to go on.", "task", task_id
        )
    elif job.state == "failed":
        yield NextAction("Fix the cause, then clear the job's task.", "task", job.task_id)
    elif job.state == "blocked":
        fix_program = NextAction("Fix the program or its input, then clear the job's task.", "task", job.task_id)
        audit_task, warning = job.audit_task_id or job.task_id, "Marking it as a success will not publish the output."
        if "unverifiable" in states:
            yield fix_program
            yield NextAction(f"Or change the audit's settings, then clear its task. {warning}", "task", audit_task)
        else:
            yield NextAction(f"Fix the cause, then clear the audit's task to resume. {warning}", "task", audit_task)
            if states & {"failed", "wrong"}:  # the job runs a snapshot of its programs, which a resumed audit keeps
                yield replace(fix_program, words="If the program is at fault, fix it and clear the job's task instead.")
    for blamed in status.culprits if not job.drill else ():
        if blamed.standing == "quarantined":
            yield NextAction(
                "Check the worker and the outputs that hold its work before you release it.", "worker", blamed.worker
            )
        elif blamed.standing == "suspect":
            yield NextAction(
                "The worker was wrong, but no trial proved it at fault. Check it, and quarantine it if in doubt.",
                "worker",
                blamed.worker,
            )


def held_back(dag_id: str, run_id: str) -> list[str]:
    """The tasks that did not run because one before them failed. Only Airflow knows this."""
    query = sa.select(TaskInstance.task_id).filter_by(dag_id=dag_id, run_id=run_id, state="upstream_failed")
    with create_session(scoped=False) as session:
        return sorted(session.scalars(query.distinct()))


def stalled_jobs(rows: Sequence[JobRow]) -> set[str]:
    """Of one run's jobs, the unfinished ones whose tasks have ended: killed, out of retries, or marked by hand."""
    unfinished = [job for job in rows if job.state in ("running", "staged")]
    if not unfinished:
        return set()
    query = sa.select(TaskInstance.task_id, TaskInstance.map_index, TaskInstance.state)
    ended: dict[str, dict[int, bool]] = defaultdict(dict)
    with create_session(scoped=False) as session:
        for task_id, map_index, state in session.execute(query.filter_by(dag_id=rows[0].dag_id, run_id=rows[0].run_id)):
            ended[task_id][map_index] = state in State.finished
    return {
        job.id for job in unfinished if ended[job.task_id].get(job.map_index) and all(ended[job.audit_task_id].values())
    }


class Neighbours(Value):
    """What a job read and the jobs that read it, as the ledger has them, before any rights are applied."""

    job: JobRow
    sources: list[SourceGroup]
    makers: dict[str, JobRow]
    readers: list[JobRow]


class Node(Value):
    slice: str
    path: str
    job: JobRow | None
    """The job that makes this path. None for a first input, and where the user lacks the right to the job's DAG."""
    focus: bool = False
    files: int = 0
    unaudited: bool = False
    reader: str = ""
    """Of an input: a published job whose records show it."""


class Lineage(Value):
    nodes: dict[str, Node]
    edges: list[tuple[str, str]]
    left_out: int


def neighbours(db: Connection, job: JobRow) -> Neighbours:
    sources = source_groups(db, job.id)
    readers = job_queries.by_id(db, datasets.readers(db, job.dataset) if job.dataset else [])
    newest_first = sorted(readers.values(), key=lambda row: -row.submitted)
    return Neighbours(job, sources, job_queries.by_id(db, [each.job_id for each in sources]), newest_first)


def lineage(found: Sequence[tuple[str, Neighbours]], visible: Callable[[str, str], bool]) -> Lineage:
    """`found` pairs each job with its slice's name, and `visible` takes a DAG's id and that name."""
    nodes = {each.job.id: Node(name, each.job.output, each.job, focus=True) for name, each in found}
    made_here = {each.job.dataset: each.job.id for _, each in found if each.job.dataset}
    edges, left_out = dict[tuple[str, str], None](), 0
    for name, each in found:
        readers = [row for row in each.readers if row.state != "superseded" and visible(row.dag_id, name)]
        left_out += len(each.sources[_DRAWN_NEIGHBOURS:]) + len(readers[_DRAWN_NEIGHBOURS:])
        browsable = each.job.id if each.job.state == "published" and each.job.policy else ""
        for source in each.sources[:_DRAWN_NEIGHBOURS]:
            maker = each.makers.get(source.job_id)
            maker = maker if maker and visible(maker.dag_id, name) else None
            key = made_here.get(source.dataset) or (maker.id if maker else source.path)
            nodes.setdefault(key, Node(name, source.path, maker, False, source.files, source.unaudited, browsable))
            edges[key, each.job.id] = None
        for reader in readers[:_DRAWN_NEIGHBOURS]:
            nodes.setdefault(reader.id, Node(name, reader.output, reader))
            edges[each.job.id, reader.id] = None
    return Lineage(nodes, list(edges), left_out)
