"""Jobs, what each read, and the datasets between them, from the ledger alone.

`amr lineage` lists every file that a job read, as a `Source`. A page must stay quick for a job with very many files, so
its `SourceGroup`s are counted by the database.
"""

import os

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger import datasets
from airflow_amr.ledger.datasets import DatasetRecord
from airflow_amr.ledger.tables import job_inputs, jobs
from airflow_amr.model.manifest import folder_of_dataset
from airflow_amr.model.value import Value

_LISTED_FILES = 3


class Source(Value, omit_defaults=False):
    """A dataset that a job read, or a file that is in none."""

    url: str
    dataset: str = ""
    job: str = ""
    """The job that published the dataset, if this slice ran it."""
    replaced: bool = False


class JobLineage(Value):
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


def of_run(db: Connection, dag_id: str, run_id: str) -> list[JobLineage]:
    """In order of submission, so each comes after those that it read."""
    return _lineages(db, (jobs.c.dag_id == dag_id) & (jobs.c.run_id == run_id))


def behind(db: Connection, dataset: DatasetRecord) -> list[JobLineage]:
    """The dataset's job, and every job upstream of it."""
    found: set[str] = set()
    wanted = {dataset.job_id}
    while wanted:
        found |= wanted
        lineages = _lineages(db, jobs.c.id.in_(wanted))
        wanted = {source.job for job in lineages for source in (*job.inputs, *job.side_files) if source.job} - found
    return _lineages(db, jobs.c.id.in_(found))


def _lineages(db: Connection, condition: sa.ColumnElement[bool]) -> list[JobLineage]:
    columns = (jobs.c[name] for name in ("id", "name", "dag_id", "run_id", "task_id", "state", "output"))
    rows = db.execute(sa.select(*columns).where(condition).order_by(jobs.c.submitted)).all()
    lineages = []
    for job, name, dag_id, run_id, task_id, state, output in rows:
        inputs, side_files = (_sources(db, job, use) for use in (job_inputs.c.is_input, job_inputs.c.is_side_file))
        lineages.append(
            JobLineage(job, name, dag_id, run_id, task_id, state, inputs, side_files, output, datasets.named(db, job))
        )
    return lineages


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


class SourceGroup(Value):
    path: str
    """A file, a dataset's folder, or a pattern that covers many files."""
    files: int
    dataset: str
    job_id: str
    """The job that published it, if this ledger has it."""
    unaudited: bool


def source_groups(db: Connection, job_id: str) -> list[SourceGroup]:
    each, found = job_inputs.c, []
    query = (
        sa.select(each.dataset, sa.func.count(), sa.func.min(each.url), sa.func.max(each.url))
        .where(each.job_id == job_id, each.is_input | (each.dataset != ""))  # every job ships its own programs
        .group_by(each.dataset)
    )
    for dataset, files, first, last in db.execute(query).all():
        if dataset:
            maker = datasets.get(db, dataset)
            origin = (maker.job_id, maker.accountability is None) if maker else ("", False)
            found.append(SourceGroup(folder_of_dataset(first), files, dataset, *origin))
        elif files > _LISTED_FILES:
            found.append(SourceGroup(os.path.commonprefix([first, last]) + "*", files, "", "", False))  # noqa: RUF071
        else:
            urls = db.scalars(
                sa.select(each.url).filter_by(job_id=job_id, dataset="", is_input=True).order_by(each.url)
            )
            found += [SourceGroup(url, 1, "", "", False) for url in urls]
    return found
