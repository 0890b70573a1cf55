"""Puts a staged folder in an output's place, and finishes or undoes a swap that a crash cut short.

The staged folder is a hidden sibling of the output. Its manifest's digest goes into the ledger before the swap, and the
swap happens inside the transaction that records it, so the state of any half-done swap can be read from what is there.
"""

import ctypes
import secrets
from collections.abc import Mapping

from airflow_amr.ledger import datasets, jobs
from airflow_amr.model.cluster import UMASK
from airflow_amr.model.errors import UsageError
from airflow_amr.model.manifest import METADATA_FOLDER, SUCCESS_NAME
from airflow_amr.model.value import digest_of
from airflow_amr.slice.cleanup import remove_work
from airflow_amr.slice.slice import Slice
from airflow_amr.storage import filesystems
from airflow_amr.storage.blobs import copy_file
from airflow_amr.storage.datasets import Dataset, find_dataset
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.hadoop_site import parse_umask

_REPLACED = "replaced"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _sibling_prefix(output: str) -> tuple[str, str]:
    parent, _, name = output.rpartition("/")
    return parent, f".amr-{digest_of(name.encode(errors='surrogateescape'))[:12]}-"


def sibling(output: str, label: str) -> str:
    parent, prefix = _sibling_prefix(output)
    return f"{parent}/{prefix}{label}.{secrets.token_hex(4)}"


def _siblings(storage: Storage, output: str) -> dict[str, str]:
    """Each one's URL, and its label: the id of the job that staged it, or `replaced`."""
    parent, prefix = _sibling_prefix(output)
    names = [name for name in storage.list_names(parent or "/") if name.startswith(prefix)]
    return {f"{parent}/{name}": name.removeprefix(prefix).partition(".")[0] for name in names}


def swap(storage: Storage, staged: str, output: str) -> None:
    """Afterwards, whatever was at `output` is a hidden sibling."""
    if storage.exists(output):
        if filesystems.is_local(output) and _exchange(staged, output):
            return
        storage.rename(output, sibling(output, _REPLACED))
    storage.rename(staged, output)


def make_staged(storage: Storage, staged: str, output: str, properties: Mapping[str, str]) -> None:
    """An empty folder that is closed to whoever the site's umask, the job's own, or the old output keeps out."""
    storage.make_folder(staged)
    denied = ~storage.mode_of(output) & 0o077 if storage.exists(output) else 0
    if not filesystems.is_local(output):
        denied |= parse_umask(properties.get(UMASK, "000"))
    if denied and (mode := storage.mode_of(staged)) & denied:
        storage.make_folder(staged, mode & ~denied)


def _exchange(one: str, other: str) -> bool:
    """Swap two folders in one step, where the system can, so that a reader never finds the output missing."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = [path.encode(errors="surrogateescape") for path in (one, other)]
    return bool(rename and rename(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE) == 0)


def recover(amr: Slice, output: str) -> None:
    """Make the output and the ledger agree, and clear away siblings that no publisher can still be writing."""
    with amr.ledger.writing() as db:
        siblings = _siblings(amr.storage, output)
        replaced = [url for url, label in siblings.items() if label == _REPLACED]
        if replaced and not amr.storage.exists(output):
            amr.storage.rename(replaced[0], output)
            del siblings[replaced[0]]
        leasing = {record.plan.job.id: record for record in jobs.leasing(db, output)}
        dataset = find_dataset(amr.storage, output)
        unrecorded = dataset and leasing.get(dataset.manifest.job.id)
        if dataset and unrecorded and unrecorded.dataset == dataset.digest:
            datasets.record_published(db, dataset)
            del leasing[dataset.manifest.job.id]
    if dataset and unrecorded:
        remove_work(amr.storage, dataset.manifest, keep_for_refinement=True)
    for url, label in siblings.items():
        if label not in leasing:
            _clear_away(amr, url)


def _clear_away(amr: Slice, folder: str) -> None:
    try:
        dataset = find_dataset(amr.storage, folder)
    except UsageError:  # a manifest that was being written
        dataset = None
    if dataset:
        _retire(amr, dataset)
    amr.storage.remove(f"{folder}/{SUCCESS_NAME}")  # first, for a reader that still has the folder open
    amr.storage.remove(folder)


def _retire(amr: Slice, dataset: Dataset) -> None:
    """Keep the provenance of a replaced dataset if a job has read it, so that traces still pass through."""
    with amr.ledger.reading() as db:
        record, read = datasets.get(db, dataset.digest), datasets.readers(db, dataset.digest)
    if not record or not record.replaced or record.metadata_folder:
        return
    if not read:
        remove_work(amr.storage, dataset.manifest, keep_for_refinement=False)
        if dataset.manifest.provenance:
            amr.storage.remove(dataset.manifest.provenance)
        return
    retired = f"{amr.root}/retired/{dataset.digest}/{METADATA_FOLDER}"
    amr.storage.make_folder(retired, 0o700)
    for name in amr.storage.list_names(dataset.metadata):
        copy_file(amr.storage, f"{dataset.metadata}/{name}", f"{retired}/{name}")
    with amr.ledger.writing() as db:
        datasets.move_metadata(db, dataset.digest, retired)
