"""Rule 3: copies the accepted output out of the workers' reach, checking it on the way, and only then shows it."""

import logging
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from airflow_amr.ledger import attempts, chain, datasets, jobs
from airflow_amr.model.attempt import Attempt
from airflow_amr.model.errors import AmrError, DamagedError, MalformedError, OutageError
from airflow_amr.model.job import task_index, task_stage
from airflow_amr.model.manifest import (
    JOB_NAME,
    MANIFEST_NAME,
    METADATA_FOLDER,
    STATEMENTS_NAME,
    SUCCESS_NAME,
    AcceptedAttempt,
    JobSummary,
    Manifest,
    Part,
)
from airflow_amr.model.receipt import segments_in
from airflow_amr.model.value import Blob, digest_of
from airflow_amr.model.verdict import Policy
from airflow_amr.provenance.capture import Pages
from airflow_amr.provenance.packed import pack
from airflow_amr.replay.rows import part_rows
from airflow_amr.slice.head import record_head
from airflow_amr.slice.lease import refuse_foreign
from airflow_amr.slice.report import Report, report
from airflow_amr.slice.settings import cores
from airflow_amr.slice.swap import Swap, recover
from airflow_amr.slice.tracking import TrackedJob
from airflow_amr.storage import filesystems
from airflow_amr.storage.blobs import HashingWriter, blob_of, segment_chunks
from airflow_amr.storage.datasets import Dataset
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.formats import output_format
from airflow_amr.storage.lines import Bytes
from airflow_amr.storage.signing import seal

log = logging.getLogger(__name__)

_SMALL_WRITERS = 16
"""Closing a file on HDFS often waits half a second, so small files are written side by side."""


def publish(job: TrackedJob, accepted: list[Attempt], policy: Policy | None) -> Report:
    """Whatever interrupts it, this returns if the new output is in place, and raises if the old one still is.

    The error is DamagedError if a worker's file no longer matches its receipt.
    """
    amr, plan = job.amr, job.plan
    swap = Swap(amr.storage, plan.output, job.id)
    try:
        swap.prepare(plan.properties)
        with ThreadPoolExecutor(_SMALL_WRITERS) as small:
            dataset = _Staging(job, swap.staged, policy).fill(accepted, small)
        if filesystems.is_local(plan.output) and amr.storage.exists(plan.output):
            _flush(Path(swap.staged))  # the old output is about to go, so the new must survive a power cut
        with job.writing() as db:
            jobs.update(db, job.id, dataset=dataset.digest)
        refuse_foreign(amr.storage, plan.output, plan.owner, plan.overwrite)  # something may have come meanwhile
        amr.check_stopping()
        amr.committing.set()
        swap.commit(dataset.digest)
        return _record(job)
    except BaseException as error:
        if not swap.settle():
            if isinstance(error, OSError | OutageError):  # as a job that takes this one's place makes it fail
                with suppress(OutageError), amr.ledger.reading() as db:
                    job.check_held(db)
            raise
    try:
        return _record(job)
    except (AmrError, OSError) as error:
        log.warning(
            "%s is published, but recording that or clearing up failed: %s. `amr gc`, or the next job that writes "
            "there, will finish it.",
            plan.output,
            str(error).rstrip("."),
        )
    record = msgspec.structs.replace(job.record, state="published", policy=policy, message="", dataset=dataset.digest)
    return Report(record, tuple(job.all_attempts()), datasets.record_of(dataset), job.trials)


def _record(job: TrackedJob) -> Report:
    recover(job.amr, job.plan.output, driving=job.id)
    record_head(job.amr)
    return report(job.amr, job.id)


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _write(storage: Storage, url: str, chunks: Iterable[Bytes]) -> Blob:
    with storage.open_write(url) as stream:
        return blob_of(chunks, stream)


class _Staging:
    def __init__(self, job: TrackedJob, folder: str, policy: Policy | None) -> None:
        self._job, self._plan, self._folder, self._policy = job, job.plan, folder, policy
        self._storage, self._metadata = job.amr.storage, f"{folder}/{METADATA_FOLDER}"
        elsewhere = job.amr.settings.provenance
        self._apart = f"{job.amr.locate(elsewhere)}/{job.id}" if elsewhere and policy else ""
        self._provenance = self._apart or self._metadata

    def fill(self, accepted: list[Attempt], small: ThreadPoolExecutor) -> Dataset:
        plan, amr = self._plan, self._job.amr
        self._storage.make_folder(self._metadata)
        if self._apart:
            self._storage.make_folder(self._apart, 0o700)
        writers = [each for each in accepted if task_stage(each.task) == plan.job.recipe.last_stage]
        summaries = tuple(map(self._summary, accepted))
        trails = {stage.trail for each in summaries for stage in each.stages if stage.trail}
        writes: list[Future[Any]] = [small.submit(self._copy_trail, trail) for trail in trails]
        writes.append(
            small.submit(_write, self._storage, f"{plan.audit_folder}/{JOB_NAME}", [msgspec.json.encode(plan.job)])
        )
        with ThreadPoolExecutor(cores()) as threads:
            copying = threads.map(self._copy_part, writers)
            with amr.ledger.reading() as db:
                envelopes = (
                    envelope + b"\n" for each in accepted for envelope in attempts.envelopes(db, plan.job.id, each)
                )
                statements, head = (
                    _write(self._storage, f"{self._metadata}/{STATEMENTS_NAME}", envelopes),
                    chain.head(db),
                )
            copied = list(filter(None, copying))
        indexes = {part.pages.digest: pages for part, pages in copied if part.pages}
        writes += [
            small.submit(_write, self._storage, f"{self._provenance}/{name}", [pages])
            for name, pages in indexes.items()
        ]
        now, parts = datetime.now(UTC).isoformat(timespec="seconds"), tuple(part for part, _ in copied)
        manifest = Manifest(
            JobSummary.of(plan.job),
            plan.owner.task_id or plan.output.rpartition("/")[2],
            plan.owner,
            plan.output,
            now,
            parts,
            summaries,
            statements,
            self._policy,
            plan.trust,
            plan.audit_folder,
            self._apart,
            head,
            side_files=plan.side_files,
            side_inputs=plan.side_inputs,
        )
        sealed = seal(
            manifest, {part.name: part.blob.digest for part in parts} or {STATEMENTS_NAME: statements.digest}, amr.key
        )
        _write(self._storage, f"{self._metadata}/{MANIFEST_NAME}", [sealed])
        for write in writes:
            write.result()
        _write(self._storage, f"{self._folder}/{SUCCESS_NAME}", [])
        return Dataset(digest_of(sealed), manifest, f"{plan.output}/{METADATA_FOLDER}", sealed)

    def _summary(self, attempt: Attempt) -> AcceptedAttempt:
        split = self._plan.splits[task_index(attempt.task)] if task_stage(attempt.task) == "map" else None
        stages = attempt.verdict.stages if attempt.verdict else ()
        return AcceptedAttempt(attempt.task, attempt.number, attempt.worker, split, stages)

    def _copy_part(self, attempt: Attempt) -> tuple[Part, bytes] | None:
        recipe, (segment,) = self._plan.job.recipe, self._job.output_of(attempt)
        if recipe.lazy_output and not segment.blob.size:
            return None
        writer, pages, rows = output_format(recipe.output_format), Pages(), 0
        name = f"part-{task_index(attempt.task):05d}{writer.suffix}"
        with self._storage.open_write(f"{self._folder}/{name}") as stream:
            # A part that is stored as it was printed has the digest against which it is being checked.
            hashing = None if writer.is_verbatim else HashingWriter(stream)
            try:
                for records in writer.write(part_rows(self._storage, segment), hashing or stream):  # type: ignore[arg-type]
                    self._job.amr.check_stopping()
                    rows += len(records.ids)
                    if self._policy:
                        pages.add(records)
            except MalformedError as error:
                raise DamagedError(str(error), segment.url) from error
        filesystem, path = self._storage.locate(f"{self._folder}/{name}")
        index = b"".join(pack(pages.columns()))
        stamp = filesystems.stamp(filesystem.info(path))
        blob = hashing.blob if hashing else segment.blob
        return Part(name, attempt.task, blob, rows, stamp, blob_of([index]) if self._policy else None), index

    def _copy_trail(self, trail: Blob) -> None:
        try:
            _write(
                self._storage,
                f"{self._provenance}/{trail.digest}",
                segment_chunks(self._storage, segments_in(self._plan.audit_folder, (trail,))[0]),
            )
        except DamagedError as error:
            raise OutageError(f"The auditors' own file is lost: {error}. Run the job again.") from error
