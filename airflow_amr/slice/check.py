"""A preflight: all that a submission checks, then a trial of the programs. Nothing is stored or published."""

import os
import secrets
import tempfile
from pathlib import Path

from airflow_amr.audit.preflight import Forecast, forecast
from airflow_amr.ledger import keys
from airflow_amr.model.drill import Drill
from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import Job
from airflow_amr.model.manifest import Owner
from airflow_amr.model.recipe import Request
from airflow_amr.model.verdict import Policy
from airflow_amr.planning.bundle import check_programs, write_bundle
from airflow_amr.runtime.workspace import unpack_bundle
from airflow_amr.slice.outages import storage_outages
from airflow_amr.slice.slice import Slice
from airflow_amr.slice.submission import check_request, fixed_variables
from airflow_amr.storage.blobs import blob_of, file_chunks
from airflow_amr.storage.filesystems import naming_full_disk


def check_job(
    amr: Slice, request: Request, policy: Policy | None, *, overwrite: bool = False, drill: Drill | None = None
) -> list[Forecast]:
    """The programs run on this host, whatever the engine, because that is where an auditor replays them."""
    storage, owner = amr.storage, Owner(run_id=secrets.token_hex(8))
    if amr.has_ledger:
        with amr.ledger.reading() as db:
            signed = keys.held_by(db, keys.AUDITORS)
        if signed:
            amr.key  # noqa: B018 (this refuses another slice's ledger)
    with storage_outages(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, naming_full_disk(name):
        scratch = Path(name)
        splits, _ = check_request(amr, request, owner, policy, overwrite=overwrite, drill=drill)
        check_programs(storage, request, request.recipe.variables.get("PATH", os.environ.get("PATH", os.defpath)))
        if not splits:
            raise UsageError("The input holds no files, so there is nothing to try the programs on.")
        with (scratch / "bundle").open("wb") as stream:
            write_bundle(storage, request, stream)
        bundle = blob_of(file_chunks(storage, f"{scratch}/bundle"))
        (scratch / "bundle").rename(scratch / bundle.digest)
        job = Job("0-0", request.recipe, bundle, name, seed=0, capture=True, variables=fixed_variables())
        files = unpack_bundle(storage, job.bundle_file, scratch / "bundles")
        return forecast(storage, job, splits, files, scratch, request.credentials)
