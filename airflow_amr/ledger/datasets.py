"""Published datasets, and which jobs read them."""

import time
from collections.abc import Collection

import sqlalchemy as sa
from msgspec.structs import asdict
from sqlalchemy import Connection

from airflow_amr.ledger import chain
from airflow_amr.ledger.tables import attempts, datasets, job_inputs
from airflow_amr.model.value import Value
from airflow_amr.storage.datasets import Dataset


class DatasetRecord(Value):
    digest: str
    job_id: str
    output: str
    accountability: float | None
    """None if unaudited, and 0 if a stage was not replayed."""
    rows: int
    bytes: int
    published: float
    replaced: float | None
    metadata_folder: str
    """Where its manifest is now. Empty once that is gone."""


def record_of(dataset: Dataset) -> DatasetRecord:
    """As it is when it has just been published."""
    manifest = dataset.manifest
    policy = manifest.policy
    scanned_only = any(stage.method == "scan" for attempt in manifest.attempts for stage in attempt.stages)
    return DatasetRecord(
        digest=dataset.digest,
        job_id=manifest.job.id,
        output=manifest.output,
        accountability=None if policy is None else 0 if scanned_only else policy.accountability,
        rows=sum(part.rows for part in manifest.parts),
        bytes=sum(part.blob.size for part in manifest.parts),
        published=time.time(),
        replaced=None,
        metadata_folder=dataset.metadata,
    )


def add(db: Connection, dataset: Dataset) -> None:
    record = record_of(dataset)
    current = (datasets.c.output == record.output) & datasets.c.replaced.is_(None)
    db.execute(datasets.update().where(current).values(replaced=record.published, metadata_folder=""))
    db.execute(datasets.insert(), asdict(record))
    chain.append(db, dataset.sealed)


def where(db: Connection, *conditions: sa.ColumnElement[bool]) -> list[DatasetRecord]:
    rows = db.execute(sa.select(datasets).where(*conditions).order_by(datasets.c.published))
    return [DatasetRecord(**row) for row in rows.mappings()]


def get(db: Connection, digest: str) -> DatasetRecord | None:
    return next(iter(where(db, datasets.c.digest == digest)), None)


def named(db: Connection, name: str) -> DatasetRecord | None:
    """By its digest or its job's id."""
    return next(iter(where(db, (datasets.c.digest == name) | (datasets.c.job_id == name))), None)


def current_at(db: Connection, output: str) -> DatasetRecord | None:
    return next(iter(where(db, datasets.c.output == output, datasets.c.replaced.is_(None))), None)


def readers(db: Connection, digest: str) -> list[str]:
    """The jobs that were submitted with this dataset as an input."""
    return list(db.execute(sa.select(job_inputs.c.job_id).where(job_inputs.c.dataset == digest).distinct()).scalars())


def made_from(db: Connection, digest: str) -> list[DatasetRecord]:
    return where(db, datasets.c.job_id.in_(sa.select(job_inputs.c.job_id).where(job_inputs.c.dataset == digest)))


def made_from_file(db: Connection, urls: Collection[str]) -> list[DatasetRecord]:
    return where(db, datasets.c.job_id.in_(sa.select(job_inputs.c.job_id).where(job_inputs.c.url.in_(urls))))


def move_metadata(db: Connection, digest: str, folder: str) -> None:
    db.execute(datasets.update().where(datasets.c.digest == digest).values(metadata_folder=folder))


class Affected(Value):
    dataset: DatasetRecord
    direct: bool
    """The worker did some of its tasks. Otherwise it was derived from such a dataset."""


def affected_by(db: Connection, worker: str) -> list[Affected]:
    """The datasets that hold the worker's accepted work, then those derived from them, however indirectly."""
    accepting = sa.select(attempts.c.job_id).where(
        attempts.c.worker == worker, attempts.c.state.in_(("passed", "unaudited"))
    )
    reached, made = accepting.cte(recursive=True), datasets.alias()
    reading = reached.join(made, made.c.job_id == reached.c.job_id).join(
        job_inputs, job_inputs.c.dataset == made.c.digest
    )
    reached = reached.union(sa.select(job_inputs.c.job_id).select_from(reading))
    direct = datasets.c.job_id.in_(accepting)
    derived = where(db, datasets.c.job_id.in_(sa.select(reached.c.job_id)), ~direct)
    return [Affected(each, True) for each in where(db, direct)] + [Affected(each, False) for each in derived]
