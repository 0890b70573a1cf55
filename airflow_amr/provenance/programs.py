"""A published job's programs, set up for a trace's confined replays, and the map output that they made."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from airflow_amr.model.errors import DamagedError, InputChangedError, MalformedError, ProgramError
from airflow_amr.model.job import Job, Order, Split, attempt_name, task_index
from airflow_amr.model.manifest import JOB_NAME, STATEMENTS_NAME
from airflow_amr.model.receipt import Reading, Receipt, Result, file_name, segments_in
from airflow_amr.provenance.published import PublishedJob, TaskStage
from airflow_amr.replay.replayer import Replayer
from airflow_amr.runtime.inputs import Feed, StageInput, stage_input
from airflow_amr.runtime.process import Limits
from airflow_amr.runtime.workspace import unpack_bundle
from airflow_amr.storage import filesystems
from airflow_amr.storage.blobs import CHUNK_BYTES, file_chunks, read_small
from airflow_amr.storage.columns import runs_of
from airflow_amr.storage.lines import Binaries, Ints, Lines, concatenated, offsets_of, running_total, take
from airflow_amr.storage.signing import unseal

_MOST_PRINTED_BYTES = 16 << 30

Credentials = Callable[[Job, str], Mapping[str, str]]
"""Those of a job, given its audit folder."""


class Units(NamedTuple):
    """Records or groups: the bytes that a program is fed for each, and how many lines those are."""

    data: Binaries
    lines: Ints

    def sizes(self, chosen: Ints) -> Ints:
        offsets = offsets_of(self.data)
        sizes: Ints = offsets[chosen + 1] - offsets[chosen]
        return sizes

    def feeds(self, chosen: Ints) -> Iterator[Feed]:
        for _, run in runs_of(running_total(self.sizes(chosen))[:-1] // CHUNK_BYTES):
            yield Feed(take(self.data, chosen[run]), self.lines[chosen[run]], np.arange(run.start, run.stop))


class Printed(NamedTuple):
    rows: Lines
    bounds: dict[Reading, Ints]
    """If spans were asked for, and the program gave them."""


class Programs:
    """Everything is checked against its digest. A replay that fails or passes the deadline is a ProgramError."""

    def __init__(self, published: PublishedJob, credentials: Credentials, scratch: Path, deadline: float) -> None:
        self._published, self._storage, self._deadline = published, published.storage, deadline
        folder, self.scratch = published.manifest.audit_folder, scratch
        try:
            self.job = msgspec.json.decode(b"".join(file_chunks(self._storage, f"{folder}/{JOB_NAME}")), type=Job)
        except (FileNotFoundError, msgspec.DecodeError):
            raise DamagedError(f"{folder}/{JOB_NAME} is missing or damaged") from None
        self._credentials = dict(credentials(self.job, folder))
        self._files = unpack_bundle(self._storage, segments_in(folder, (self.job.bundle,))[0], scratch / "bundles")
        self.replay_whole, self.shuffled = cache(self._replay_whole), cache(self._shuffled)

    def replay(self, stage: TaskStage, units: Units, chosen: Ints, *, spans: bool = False) -> Printed:
        """What a fresh process prints for these units, in this order."""
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as name:
            run, batches = self._replayer(stage, Path(name), spans).some(units.feeds(chosen))
            rows = concatenated(batches)
            return Printed(rows, {reading: bounds.read() for reading, bounds in run.spans.finish().items()})

    def _replayer(self, stage: TaskStage, scratch: Path, capture: bool) -> Replayer:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise ProgramError("there is no time left")
        order = self._order(stage)
        order = replace(order, job=replace(self.job, capture=capture))
        return Replayer(order, stage.finding.stage, self._files, scratch, Limits(seconds, _MOST_PRINTED_BYTES))

    def _order(self, stage: TaskStage) -> Order:
        return Order(self.job, stage.attempt.task, stage.attempt.number, stage.attempt.split, (), self._credentials)

    def claimed(self, stage: TaskStage) -> Result:
        """The worker's files, which may have been removed since."""
        return self._claimed[attempt_name(stage.attempt.task, stage.attempt.number), stage.finding.stage]

    @cached_property
    def _claimed(self) -> dict[tuple[str, str], Result]:
        blob, url = self._published.manifest.statements, f"{self._published.dataset.metadata}/{STATEMENTS_NAME}"
        found: dict[tuple[str, str], Result] = {}
        for envelope in read_small(self._storage, url, blob.digest, blob.size).splitlines():
            with suppress(MalformedError):  # a verdict
                receipt = unseal(envelope, Receipt, None)
                folder = f"{self.job.work}/{receipt.attempt}"
                found |= {(receipt.attempt, each.stage): Result(folder, each) for each in receipt.stages}
        return found

    def _shuffled(self, stage: TaskStage) -> Result:
        """A mapper's or combiner's output: the worker's if that was kept, and otherwise made again."""
        claimed = self.claimed(stage)
        return claimed if self._storage.exists(claimed.segments()[0].url) else self.replay_whole(stage)

    def input(self, stage: TaskStage) -> StageInput:
        order, mapped = self._order(stage), None
        if not order.split:
            index = task_index(order.task)
            segments = (self.shuffled(each[-1]).segments()[index] for each in self._published.maps)
            order = replace(order, segments=tuple(segments))
        elif stage.finding.stage == "combine":
            mapped = self.shuffled(self._published.tasks[order.task][0])
        else:
            order = replace(order, split=self._as_it_is_now(order.split))
        return stage_input(self._storage, order, stage.finding.stage, mapped, self.scratch)

    def _as_it_is_now(self, split: Split) -> Split:
        """Input is compared by content, so that a file which has only been touched or copied back will do."""
        filesystem, path = self._storage.locate(split.file.url)
        try:
            info = filesystem.info(path)
        except FileNotFoundError:
            raise InputChangedError(f"{split.file.url} has changed or gone") from None
        return replace(split, file=replace(split.file, size=info["size"], modified=filesystems.stamp(info)))

    def check_input(self, stage: TaskStage, read: str) -> None:
        if (split := stage.attempt.split) and stage.finding.stage == "map" and read != self.claimed(stage).receipt.read:
            raise InputChangedError(f"{split.file.url} has changed or gone")

    def _replay_whole(self, stage: TaskStage) -> Result:
        """Raises an AmrError unless the program still prints what passed the audit."""
        result = self._replayer(stage, self.scratch, capture=False).whole(self.input(stage))
        self.check_input(stage, result.receipt.read)
        audited = (file_name(self.claimed(stage).receipt.output), *stage.finding.replay_digests)
        if file_name(result.receipt.output) not in audited:
            raise ProgramError("a whole replay does not give the output that was audited")
        return result
