"""What Airflow knows about a run, and the ledger cannot."""

from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa
from airflow.models import TaskInstance
from airflow.utils.session import create_session
from airflow.utils.state import State

from airflow_amr.slice.queries.jobs import JobRow


def held_back(dag_id: str, run_id: str) -> list[str]:
    query = sa.select(TaskInstance.task_id).filter_by(dag_id=dag_id, run_id=run_id, state="upstream_failed")
    with create_session(scoped=False) as session:
        return sorted(session.scalars(query.distinct()))


def stalled(jobs: Sequence[JobRow]) -> set[str]:
    """Of one run's jobs, the unfinished ones whose tasks have ended: killed, out of retries, or marked by hand."""
    unfinished = [job for job in jobs if job.state in ("running", "staged")]
    if not unfinished:
        return set()
    query = sa.select(TaskInstance.task_id, TaskInstance.map_index, TaskInstance.state)
    ended: dict[str, dict[int, bool]] = defaultdict(dict)
    with create_session(scoped=False) as session:
        for task_id, map_index, state in session.execute(query.filter_by(dag_id=jobs[0].dag_id, run_id=jobs[0].run_id)):
            ended[task_id][map_index] = state in State.finished
    return {
        job.id for job in unfinished if ended[job.task_id].get(job.map_index) and all(ended[job.audit_task_id].values())
    }
