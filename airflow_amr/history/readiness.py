"""Whether a path holds a dataset that was audited as hard as a reader asks."""

from typing import NamedTuple

from airflow_amr.driver.recovery import catch_up
from airflow_amr.ledger import datasets
from airflow_amr.ledger.datasets import DatasetRecord
from airflow_amr.model.manifest import SUCCESS_NAME
from airflow_amr.slice import Slice
from airflow_amr.storage.datasets import find_dataset
from airflow_amr.storage.filesystems import Storage, real_url, storage_outages


class Readiness(NamedTuple):
    output: str
    digest: str
    """Of the dataset that the ledger has there, if it has one."""
    why_not: str
    """Why that will not do. Empty if it will."""


def readiness(amr: Slice, path: str, accountability: float, tamper_rate: float) -> Readiness:
    with storage_outages():
        output = amr.locate(path)
        output = real_url(output)
        catch_up(amr)
        with amr.ledger.reading() as db:
            record = datasets.current_at(db, output)
        if record is None:
            return Readiness(output, "", "no job has published anything there")
        return Readiness(output, record.digest, _why_not(amr.storage, record, accountability, tamper_rate))


def _why_not(storage: Storage, record: DatasetRecord, accountability: float, tamper_rate: float) -> str:
    if record.accountability is None:
        return "it was published without an audit"
    if not record.accountability:
        return "it was published with replays turned off, so a wrong result would not have been noticed"
    if record.accountability < accountability:
        return f"it was audited with an accountability of {record.accountability}, and {accountability} is required"
    dataset = find_dataset(storage, record.output)
    if not (dataset and dataset.digest == record.digest and storage.exists(f"{record.output}/{SUCCESS_NAME}")):
        return "what was published there has been removed or replaced"
    filesystem, folder = storage.locate(record.output)
    filesystem.invalidate_cache(folder)
    found = {info["name"].rpartition("/")[2]: info["size"] for info in filesystem.ls(folder, detail=True)}
    visible = {name: size for name, size in found.items() if not name.startswith(("_", "."))}
    if visible != {part.name: part.blob.size for part in dataset.manifest.parts}:
        return "its part files have changed since it was published"
    policy = dataset.manifest.policy
    if policy and policy.accountability < 1 and policy.tamper_rate > tamper_rate:
        return f"it was audited for a tamper rate of {policy.tamper_rate}, and {tamper_rate} or less is required"
    return ""
