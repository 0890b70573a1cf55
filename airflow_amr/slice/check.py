"""A preflight: all that a submission checks, then a trial of the programs. Nothing is stored or published."""

import os
import tempfile
from pathlib import Path

from airflow_amr.audit.preflight import Forecast, forecast
from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import Job
from airflow_amr.model.recipe import Request
from airflow_amr.planning.bundle import check_programs, write_bundle
from airflow_amr.planning.splits import plan_splits
from airflow_amr.runtime.workspace import unpack_bundle
from airflow_amr.slice.lease import refuse_overlap
from airflow_amr.slice.outages import storage_outages
from airflow_amr.slice.submission import fixed_variables
from airflow_amr.storage.blobs import blob_of, file_chunks
from airflow_amr.storage.filesystems import Storage


def check_job(storage: Storage, request: Request) -> list[Forecast]:
    """The programs run on this host, whatever the engine, because that is where an auditor replays them."""
    with storage_outages(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        check_programs(storage, request, os.environ.get("PATH", os.defpath))
        splits = plan_splits(storage, request)
        refuse_overlap(request.output, request.inputs, splits)
        if not splits:
            raise UsageError("The input holds no files, so there is nothing to try the programs on.")
        with (scratch / "bundle").open("wb") as stream:
            write_bundle(storage, request, stream)
        bundle = blob_of(file_chunks(storage, f"{scratch}/bundle"))
        (scratch / "bundle").rename(scratch / bundle.digest)
        job = Job("0-0", request.recipe, bundle, name, seed=0, capture=True, variables=fixed_variables())
        files = unpack_bundle(storage, job.bundle_file, scratch / "bundles")
        return forecast(storage, job, splits, files, scratch, request.credentials)
