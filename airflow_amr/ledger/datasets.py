"""Published datasets, and which jobs read them."""

import time
from collections.abc import Collection

import sqlalchemy as sa
from msgspec.structs import asdict
from sqlalchemy import Connection

from airflow_amr.ledger import chain, jobs
from airflow_amr.ledger.tables import datasets, job_inputs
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


def record_published(db: Connection, dataset: Dataset) -> None:
    """It does nothing the second time: the publisher and whoever recovers after it may both get here."""
    if get(db, dataset.digest):
        return
    record = record_of(dataset)
    current = (datasets.c.output == record.output) & datasets.c.replaced.is_(None)
    db.execute(datasets.update().where(current).values(replaced=record.published, metadata_folder=""))
    db.execute(datasets.insert(), asdict(record))
    chain.append(db, dataset.sealed)
    jobs.set_state(db, record.job_id, "published")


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
