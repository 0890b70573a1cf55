"""What a job read."""

import os

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger import datasets
from airflow_amr.ledger.tables import job_inputs
from airflow_amr.model.manifest import folder_of_dataset
from airflow_amr.model.value import Value

_LISTED_FILES = 3


class Source(Value):
    path: str
    """A file, a dataset's folder, or a pattern that covers many files."""
    files: int
    dataset: str
    job_id: str
    """The job that published it, if this ledger has it."""
    unaudited: bool


def sources(db: Connection, job_id: str) -> list[Source]:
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
            found.append(Source(folder_of_dataset(first), files, dataset, *origin))
        elif files > _LISTED_FILES:
            found.append(Source(os.path.commonprefix([first, last]) + "*", files, "", "", False))  # noqa: RUF071
        else:
            urls = db.scalars(
                sa.select(each.url).filter_by(job_id=job_id, dataset="", is_input=True).order_by(each.url)
            )
            found += [Source(url, 1, "", "", False) for url in urls]
    return found
