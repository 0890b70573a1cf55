"""Who may write an output. It belongs to the task instance that made it, or that holds its lease while making it."""

import os
import re
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from sqlalchemy import Connection

from airflow_amr.ledger import jobs
from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import Split
from airflow_amr.model.manifest import MANIFEST_NAME, METADATA_FOLDER, Owner
from airflow_amr.model.plan import JobRecord
from airflow_amr.slice import has_ended
from airflow_amr.storage import filesystems
from airflow_amr.storage.datasets import find_dataset
from airflow_amr.storage.filesystems import Storage, real_url

_OUTPUT_NAME = re.compile(r"\.?(part-([mr]-)?\d{5,}([-.].*)?|_SUCCESS(\.crc)?)|_amr|_logs|_temporary|\.DS_Store")
_WAY_OUT = "Choose another path, or use `--overwrite` to replace it."


def _within(inner: str, outer: str) -> bool:
    return f"{inner}/".startswith(outer.rstrip("/") + "/")


def refuse_overlap(output: str, inputs: Iterable[str], splits: Sequence[Split]) -> None:
    for named in {*inputs, *(split.file.url for split in splits)}:
        url = real_url(named)
        if _within(url, output) or _within(output, url):
            raise UsageError(f"The output {output} overlaps the input {named}. Choose an output folder apart from it.")


def refuse_foreign(storage: Storage, output: str, owner: Owner, overwrite: bool) -> None:
    """Only a job's output may be replaced, and only by its owner or with `overwrite`."""
    filesystem, path = storage.locate(output)
    if filesystem.isfile(path):
        raise UsageError(f"The output {output} is a file. Give the path of a folder that does not exist yet.")
    names = storage.list_names(output)
    if other := next((name for name in names if not _OUTPUT_NAME.fullmatch(name)), None):
        raise UsageError(
            f"The output {output} exists and holds {other!r}, which is not a part file. Publishing replaces the whole "
            "folder, so this one is refused even with `--overwrite`. Choose another path, such as a new folder in it."
        )
    if names and not overwrite:
        dataset = find_dataset(storage, output)
        if not dataset or dataset.manifest.owner.claim != owner.claim:
            maker = f", published by {dataset.manifest.owner}" if dataset else ""
            raise UsageError(f"The output {output} already exists{maker}. {_WAY_OUT}")


def refuse_nested(storage: Storage, output: str) -> None:
    origin, path = filesystems.split_origin(output)
    for folder in PurePosixPath(path).parents[:-1]:
        if storage.exists(f"{origin}{folder}/{METADATA_FOLDER}/{MANIFEST_NAME}"):
            raise UsageError(f"The output {output} lies inside the published output {origin}{folder}. Choose another.")


def refuse_unswappable(storage: Storage, output: str) -> None:
    """Find out now, and not when all the work is done, that an output cannot be put in place."""
    if filesystems.scheme_of(output) not in ("file", "hdfs", "viewfs", "webhdfs", "swebhdfs"):
        raise UsageError(
            f"Cannot publish to {output}: an output is put in place by renaming a folder, which this file "
            "system cannot do in one step. Use a local folder or HDFS."
        )
    origin, path = filesystems.split_origin(output)
    filesystem = storage.locate(output)[0]
    above = next((folder for folder in Path(path).parents if filesystem.exists(str(folder))), Path("/"))
    if not filesystem.isdir(str(above)):
        raise UsageError(f"{output} cannot be used: a part of that path is a file, not a folder. Choose another path.")
    if not filesystems.is_local(output):
        probe = f"{origin}{above / f'.amr-{secrets.token_hex(8)}'}"  # only the NameNode knows who may write there
        storage.make_folder(probe)
        storage.remove(probe)
        return
    if os.path.ismount(output):
        raise UsageError(f"The output {output} is a mount point, which cannot be replaced. Use {output}/NAME.")
    for folder in (above, Path(output)):  # moving a folder to another parent writes in it
        if folder.is_dir() and not os.access(folder, os.W_OK | os.X_OK):
            raise UsageError(f"Cannot publish to {output}: this user may not write in {folder}. Choose another path.")


def in_the_way(db: Connection, output: str, owner: Owner, overwrite: bool) -> list[JobRecord]:
    """The unfinished jobs that a new one would displace. It is refused if one of them must stay."""
    displaced = {record.plan.job.id: record for record in jobs.unfinished_for(db, owner)}
    for record in jobs.leasing(db, output):
        plan = record.plan
        # A task in Airflow may be between processes, but a command that has ended will not come back.
        abandoned = not plan.owner.dag_id and (record.state == "blocked" or has_ended(record.holder))
        if not (plan.owner.claim == owner.claim or abandoned or (overwrite and plan.output == output)):
            raise UsageError(
                f"Another job is writing the output {plan.output}: job {plan.job.id} of {plan.owner}, which is "
                f"{record.state}. Wait for it to finish, choose another path, or use `--overwrite` to take its place."
            )
        displaced[plan.job.id] = record
    return list(displaced.values())
