"""Jobs and the datasets between them, from the ledger alone."""

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger import datasets
from airflow_amr.ledger.datasets import DatasetRecord
from airflow_amr.ledger.tables import job_inputs, jobs
from airflow_amr.model.manifest import folder_of_dataset
from airflow_amr.model.value import Value


class Source(Value, omit_defaults=False):
    """A dataset that a job read, or a file that is in none."""

    url: str
    dataset: str = ""
    job: str = ""
    """The job that published the dataset, if this slice ran it."""
    replaced: bool = False


class Step(Value):
    job: str
    name: str
    dag_id: str
    run_id: str
    task_id: str
    state: str
    inputs: list[Source]
    side_files: list[Source]
    output: str
    dataset: DatasetRecord | None


def latest_run(db: Connection, dag_id: str) -> str | None:
    newest_first = sa.select(jobs.c.run_id).where(jobs.c.dag_id == dag_id).order_by(jobs.c.submitted.desc())
    return db.execute(newest_first.limit(1)).scalar()


def of_run(db: Connection, dag_id: str, run_id: str) -> list[Step]:
    """In order of submission, so each comes after those that it read."""
    return _steps(db, (jobs.c.dag_id == dag_id) & (jobs.c.run_id == run_id))


def behind(db: Connection, dataset: DatasetRecord) -> list[Step]:
    """The dataset's job, and every job upstream of it."""
    found: set[str] = set()
    wanted = {dataset.job_id}
    while wanted:
        found |= wanted
        steps = _steps(db, jobs.c.id.in_(wanted))
        wanted = {source.job for step in steps for source in (*step.inputs, *step.side_files) if source.job} - found
    return _steps(db, jobs.c.id.in_(found))


def _steps(db: Connection, condition: sa.ColumnElement[bool]) -> list[Step]:
    columns = (jobs.c[name] for name in ("id", "name", "dag_id", "run_id", "task_id", "state", "output"))
    rows = db.execute(sa.select(*columns).where(condition).order_by(jobs.c.submitted)).all()
    steps = []
    for job, name, dag_id, run_id, task_id, state, output in rows:
        inputs, side_files = (_sources(db, job, use) for use in (job_inputs.c.is_input, job_inputs.c.is_side_file))
        steps.append(
            Step(job, name, dag_id, run_id, task_id, state, inputs, side_files, output, datasets.named(db, job))
        )
    return steps


def _sources(db: Connection, job_id: str, use: sa.ColumnElement[bool]) -> list[Source]:
    read = sa.select(job_inputs.c.url, job_inputs.c.dataset).where(job_inputs.c.job_id == job_id, use)
    sources: dict[str, Source] = {}
    for url, digest in db.execute(read.order_by(job_inputs.c.url)).all():
        if not digest:
            sources[url] = Source(url)
        elif digest not in sources:
            made = datasets.get(db, digest)
            folder = folder_of_dataset(url)
            sources[digest] = Source(folder, digest, made.job_id if made else "", bool(made and made.replaced))
    return list(sources.values())
