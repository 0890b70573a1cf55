"""Copies a job's accepted output out of the workers' reach, checking it on the way, and signs its manifest."""

import logging
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from airflow_amr.ledger import attempts, chain
from airflow_amr.model.errors import DamagedError, MalformedError, OutageError
from airflow_amr.model.job import Order, task_index, task_stage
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
from airflow_amr.model.plan import Attempt, Plan
from airflow_amr.model.receipt import Result, segments_in
from airflow_amr.model.value import Blob, digest_of
from airflow_amr.model.verdict import Policy
from airflow_amr.model.wording import name_from_path
from airflow_amr.provenance.column_file import encode_columns
from airflow_amr.provenance.index import PageIndex
from airflow_amr.replay.replayer import part_rows
from airflow_amr.slice import Slice, cores
from airflow_amr.storage import filesystems
from airflow_amr.storage.blobs import HashingWriter, blob_of, segment_chunks
from airflow_amr.storage.datasets import Dataset
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.formats import output_format
from airflow_amr.support.byte_strings import Bytes
from airflow_amr.support.signing import seal

log = logging.getLogger(__name__)

_SMALL_WRITERS = 16
"""Closing a file on HDFS often waits half a second, so small files are written side by side."""


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _write(storage: Storage, url: str, chunks: Iterable[Bytes]) -> Blob:
    with storage.open_write(url) as stream:
        return blob_of(chunks, stream)


class Staging:
    def __init__(self, amr: Slice, plan: Plan, folder: str, policy: Policy | None) -> None:
        self._amr, self._plan, self._folder, self._policy = amr, plan, folder, policy
        self._storage, self._metadata = amr.storage, f"{folder}/{METADATA_FOLDER}"
        elsewhere = amr.settings.provenance
        self._apart = f"{amr.locate(elsewhere)}/{plan.job.id}" if elsewhere and policy else ""
        self._provenance = self._apart or self._metadata

    def fill(self, accepted: list[Attempt]) -> Dataset:
        """Raises DamagedError if a worker's file no longer matches its receipt."""
        with ThreadPoolExecutor(_SMALL_WRITERS) as small:
            dataset = self._fill(accepted, small)
        if filesystems.is_local(self._plan.output) and self._storage.exists(self._plan.output):
            _flush(Path(self._folder))  # the old output is about to go, so the new must survive a power cut
        return dataset

    def _fill(self, accepted: list[Attempt], small: ThreadPoolExecutor) -> Dataset:
        plan, amr = self._plan, self._amr
        self._storage.make_folder(self._metadata)
        if self._apart:
            self._storage.make_folder(self._apart, 0o700)
        writers = [each for each in accepted if task_stage(each.task) == plan.job.recipe.last_stage]
        summaries = tuple(map(self._summary, accepted))
        indexes = {stage.provenance for each in summaries for stage in each.stages if stage.provenance}
        writes: list[Future[Any]] = [small.submit(self._copy_index, provenance) for provenance in indexes]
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
        page_indexes = {part.pages.digest: pages for part, pages in copied if part.pages}
        writes += [
            small.submit(_write, self._storage, f"{self._provenance}/{name}", [pages])
            for name, pages in page_indexes.items()
        ]
        now, parts = datetime.now(UTC).isoformat(timespec="seconds"), tuple(part for part, _ in copied)
        manifest = Manifest(
            JobSummary.of(plan.job),
            # A name that the job was given is a property, and the manifest shows none of those.
            plan.owner.task_id
            or (name_from_path(plan.output) if plan.properties.get("mapreduce.job.name") else plan.name),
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
        assert attempt.receipt
        recipe, folder = self._plan.job.recipe, Order(self._plan.job, attempt.task, attempt.number).folder
        (segment,) = Result(folder, attempt.receipt.stages[-1]).segments()
        if recipe.lazy_output and not segment.blob.size:
            return None
        writer, pages, rows = output_format(recipe.output_format), PageIndex(), 0
        name = f"part-{task_index(attempt.task):05d}{writer.suffix}"
        with self._storage.open_write(f"{self._folder}/{name}") as stream:
            # A part that is stored as it was printed has the digest against which it is being checked.
            hashing = None if writer.is_verbatim else HashingWriter(stream)
            try:
                for records in writer.write(part_rows(self._storage, segment), hashing or stream):  # type: ignore[arg-type]
                    self._amr.check_stopping()
                    rows += len(records.ids)
                    if self._policy:
                        pages.add(records)
            except MalformedError as error:
                raise DamagedError(str(error), segment.url) from error
        filesystem, path = self._storage.locate(f"{self._folder}/{name}")
        index = b"".join(encode_columns(pages.columns()))
        stamp = filesystems.stamp(filesystem.info(path))
        blob = hashing.blob if hashing else segment.blob
        return Part(name, attempt.task, blob, rows, stamp, blob_of([index]) if self._policy else None), index

    def _copy_index(self, provenance: Blob) -> None:
        try:
            _write(
                self._storage,
                f"{self._provenance}/{provenance.digest}",
                segment_chunks(self._storage, segments_in(self._plan.audit_folder, (provenance,))[0]),
            )
        except DamagedError as error:
            raise OutageError(f"A file that the audit made has been lost: {error}. Run the job again.") from error
