"""Turns a request into a job: checks what can be checked before any task starts, and leases the output."""

import logging
import os
import secrets
import tempfile
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from airflow_amr.ledger import jobs
from airflow_amr.model.drill import Drill
from airflow_amr.model.job import InputFile, Job, Split
from airflow_amr.model.manifest import Owner
from airflow_amr.model.plan import JobRecord, Plan
from airflow_amr.model.recipe import Request
from airflow_amr.model.value import Blob, value_digest
from airflow_amr.model.verdict import Policy, Trust
from airflow_amr.planning.bundle import check_programs, write_bundle
from airflow_amr.planning.dialect import parse
from airflow_amr.planning.functions import Functions
from airflow_amr.planning.property_names import CREDENTIAL
from airflow_amr.planning.splits import plan_splits
from airflow_amr.slice import lease
from airflow_amr.slice.cleanup import discard
from airflow_amr.slice.outages import storage_outages
from airflow_amr.slice.slice import Slice
from airflow_amr.slice.swap import recover
from airflow_amr.storage import filesystems
from airflow_amr.storage.blobs import blob_of, copy_file, file_chunks
from airflow_amr.storage.datasets import Dataset, find_dataset
from airflow_amr.storage.links import real_url

log = logging.getLogger(__name__)


def read_command(
    amr: Slice,
    args: str | Sequence[str],
    files_base: str,
    data_base: str | None = None,
    functions: Functions | None = None,
) -> Request:
    """The request in a Hadoop Streaming command. Relative data paths start at `data_base`, or else the slice's root."""
    with storage_outages():
        request = parse(
            args,
            files_base=files_base,
            data_base=data_base or amr.root,
            default_system=amr.default_filesystem,
            functions=functions,
        )
    for warning in request.warnings:
        log.warning("Warning: %s", warning)
    return request


def submit(
    amr: Slice,
    request: Request,
    owner: Owner,
    policy: Policy | None,
    *,
    overwrite: bool = False,
    drill: Drill | None = None,
    audit_task_id: str = "",
) -> str:
    """The id of a job for the request: the owner's own if that same job is still running, or else a new one.

    With no `policy` the job is neither captured nor audited.
    """
    if drill:
        drill.check(request.recipe, policy)
    amr.key  # noqa: B018 (this refuses another slice's ledger)
    with storage_outages(), tempfile.NamedTemporaryFile(dir=amr.pool.scratch) as snapshot:
        check_programs(request, _search_path(amr, request))
        splits = _with_datasets(plan_splits(request))
        output = real_url(request.output)
        lease.refuse_overlap(output, request.inputs, splits)
        lease.refuse_unswappable(output)
        lease.refuse_nested(output)
        recover(amr, output)
        lease.refuse_foreign(output, owner, overwrite)
        write_bundle(request, snapshot)
        snapshot.flush()
        bundle = blob_of(file_chunks(snapshot.name))
        fingerprint = value_digest((request.recipe, bundle, splits, output, policy is None, drill, amr.settings.engine))
        if running := _take_over_same(amr, owner, fingerprint):
            return running

        plan = _plan(amr, request, owner, splits, output, bundle, policy is not None, drill)
        shipped = tuple(file.link for file in request.side_files if file.content is None)
        plan = replace(plan, overwrite=overwrite, side_files=shipped)
        with amr.ledger.writing() as db:
            displaced = lease.take(db, output, owner, overwrite)
            jobs.add(db, JobRecord(plan, "running", policy, fingerprint, amr.holder), audit_task_id)
        try:
            for record in displaced:
                discard(amr, record.plan)
            _make_folders(amr, plan, Path(snapshot.name))
        except BaseException:
            with amr.ledger.writing() as db:
                jobs.set_state(db, plan.job.id, "failed", "The job could not be set up.")
            raise
    return plan.job.id


def _take_over_same(amr: Slice, owner: Owner, fingerprint: str) -> str | None:
    """Finding and claiming are one transaction, or the trigger of a cleared task could stop the job in between."""
    with amr.ledger.writing() as db:
        for record in jobs.unfinished_for(db, owner):
            plan = record.plan
            set_up = filesystems.exists(f"{plan.audit_folder}/{plan.job.bundle.digest}")
            if set_up and record.state == "running" and record.fingerprint == fingerprint:
                jobs.update(db, plan.job.id, holder=amr.holder)
                return plan.job.id
    return None


def _search_path(amr: Slice, request: Request) -> str | None:
    embedded = amr.settings.engine == "embedded"
    return request.recipe.variables.get("PATH", os.environ.get("PATH", os.defpath)) if embedded else None


def _with_datasets(splits: Sequence[Split]) -> tuple[Split, ...]:
    """Note which input files are parts of published datasets. That chains one job's provenance to another's."""
    dataset_in = cache(find_dataset)

    @cache
    def noted(file: InputFile) -> InputFile:
        folder, _, name = real_url(file.url).rpartition("/")
        dataset: Dataset | None = dataset_in(folder) if name.startswith("part-") else None
        part = dataset and next((part for part in dataset.manifest.parts if part.name == name), None)
        if not dataset or not part or part.blob.size != file.size:
            return file
        unchanged = part.modified == file.modified or part.blob == blob_of(file_chunks(file.url))
        return replace(file, dataset=dataset.digest) if unchanged else file

    return tuple(replace(split, file=noted(split.file)) for split in splits)


def _plan(
    amr: Slice,
    request: Request,
    owner: Owner,
    splits: tuple[Split, ...],
    output: str,
    bundle: Blob,
    capture: bool,
    drill: Drill | None,
) -> Plan:
    job_id = f"{time.strftime('%Y%m%d%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
    job = Job(
        job_id,
        request.recipe,
        bundle,
        f"{amr.root}/work/{job_id}",
        secrets.randbits(52),
        capture,
        fixed_variables(),
        drill,
    )
    name = request.name or owner.task_id or output.rpartition("/")[2]
    trust: Trust = "hostile-workers" if _workers_user(amr) else "faults"
    properties = {name: value for name, value in request.properties.items() if not CREDENTIAL.search(name)}
    return Plan(job, name, owner, splits, output, amr.settings.engine, trust, f"{amr.root}/audit/{job_id}", properties)


def fixed_variables() -> dict[str, str]:
    """What Hadoop leaves to chance or to the host, and a replay must find the same."""
    locale = {name: value for name, value in os.environ.items() if name in ("LANG", "TZ") or name.startswith("LC_")}
    zone = os.path.realpath("/etc/localtime").partition("/zoneinfo/")[2] or "UTC"
    return {
        "PYTHONHASHSEED": "0",
        "PERL_HASH_SEED": "0",
        "PERL_PERTURB_KEYS": "0",
        "LANG": "C.UTF-8",
        "TZ": zone,
    } | locale


def _workers_user(amr: Slice) -> str | None:
    """Who the workers act as, if that is not who publishes."""
    user = amr.engine.identity()
    return user if user and user != filesystems.acting_user(amr.root) else None


def _make_folders(amr: Slice, plan: Plan, snapshot: Path) -> None:
    if user := _workers_user(amr):
        filesystems.share_folder(plan.job.work, user)
    else:
        filesystems.make_folder(plan.job.work, 0o700)
    filesystems.make_folder(plan.audit_folder, 0o700)
    for folder in (plan.job.work, plan.audit_folder):
        copy_file(str(snapshot), f"{folder}/.bundle")
        filesystems.rename(f"{folder}/.bundle", f"{folder}/{plan.job.bundle.digest}")
