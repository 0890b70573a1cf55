"""The conduct of a worker that is named in its job's drill. It touches nothing outside its own attempt's folder."""

import pickle
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from airflow_amr.model.drill import Drill
from airflow_amr.model.job import Order
from airflow_amr.model.receipt import Receipt, Result, StageReceipt, file_name
from airflow_amr.model.value import Stage, value_digest
from airflow_amr.runtime.conduct import Conduct
from airflow_amr.runtime.drill.output import Output
from airflow_amr.runtime.drill.tampering import TAMPERINGS, alter
from airflow_amr.runtime.inputs import Feed, GroupInput, StageInput
from airflow_amr.runtime.program import ProgramRun
from airflow_amr.storage import filesystems
from airflow_amr.storage.blobs import copy_file, write_segments
from airflow_amr.storage.columns import runs_of
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.lines import Lines
from airflow_amr.storage.signing import SigningKey

_RESTARTS = 16
# A block header that claims gigabytes, then a pickle; as a part file, it has a CR and no last LF.
_HOSTILE_BYTES = struct.pack("<5I", 1, *[2**32 - 1] * 4) + b"\r" + pickle.dumps("drill")


class Cheat(Conduct):
    def __init__(self, storage: Storage, order: Order, worker: str, scratch: Path, drill: Drill) -> None:
        super().__init__(storage, order, worker, scratch)
        self._drill, self._how = drill, drill.misbehaviour
        mind = "" if self._how == "collude" else worker
        self._random = np.random.default_rng(int(value_digest((order.job.seed, order.task, mind)), 16))
        self._swapped: Result | None = None

    def run_stage(self, stage: Stage, run: ProgramRun, source: StageInput, folder: Path) -> Result:
        if stage != self._drill.target:
            return super().run_stage(stage, run, source, folder)
        if self._how == "ignore-map":
            source = self._without_one_map(source)
        if self._how == "stateless":
            _make_forgetful(run)
        result = super().run_stage(stage, run, source, folder)
        if result.receipt.rows and self._how == "swap-files":
            self._swapped = self._tampered(result, self.scratch)
        elif result.receipt.rows and self._how in TAMPERINGS:
            return self._tampered(result, folder)
        return result

    def _tampered(self, result: Result, folder: Path) -> Result:
        tamper = TAMPERINGS.get(self._how, alter)
        return tamper(Output.read(self.order.job, result, self.scratch), self._drill.rate, self._random).write(folder)

    def _without_one_map(self, source: StageInput) -> StageInput:
        segments = list(self.order.segments)
        if segments:
            segments.remove(max(segments, key=lambda segment: segment.blob.size))
        partial = GroupInput(self.storage, self.order.job.recipe, "reduce", [segments], self.scratch)
        partial.digest = source.digest
        return partial

    def seal(self, receipt: Receipt, key: SigningKey | None) -> bytes:
        if self._how == "forged-receipt":
            key = SigningKey.generate()
        if self._how == "stale-receipt":
            earlier = replace(self.order, job=replace(self.order.job, id="19700101000000-00000000"))
            receipt = replace(receipt, job=earlier.job.id, order=value_digest(earlier))
        if self._how == "hostile-file":
            receipt = replace(receipt, stages=tuple(map(self._made_hostile, receipt.stages)))
        return super().seal(receipt, key)

    def _made_hostile(self, honest: StageReceipt) -> StageReceipt:
        if honest.stage != self._drill.target:
            return honest
        output = write_segments(self.scratch, [[_HOSTILE_BYTES]] * len(honest.output))
        self._put(self.scratch / file_name(output), file_name(output))
        return replace(honest, output=output)

    def leave(self, receipt: Receipt) -> None:
        for name in [file_name(each.output) for each in receipt.stages if each.stage == self._drill.target]:
            url = f"{self.order.folder}/{name}"
            if self._swapped:
                self._put(self.scratch / file_name(self._swapped.receipt.output), name)
            if self._how == "hostile-path":
                self.storage.rename(url, f"{url}.moved")
                if filesystems.is_local(url):
                    Path(url).symlink_to(f"{url}.moved")
                else:
                    self.storage.make_folder(url)

    def _put(self, file: Path, name: str) -> None:
        copy_file(self.storage, str(file), f"{self.order.folder}/{name}")


def _make_forgetful(run: ProgramRun) -> None:
    """Have the run start a fresh process for each of several stretches of its units."""
    in_one_process = run.printed

    def printed(feeds: Iterable[Feed], describe: Callable[[int | None, int], str] | None = None) -> Iterator[Lines]:
        if not (held := list(feeds)):
            yield from in_one_process(held, describe)
            return
        first, count = held[0].units[0], held[-1].units[-1] - held[0].units[0] + 1
        pieces = (
            (stretch, Feed(feed.pieces[part], feed.lines[part], feed.units[part]))
            for feed in held
            for stretch, part in runs_of((feed.units - first) * _RESTARTS // count)
        )
        for _, stretch in groupby(pieces, key=lambda piece: piece[0]):
            yield from in_one_process((feed for _, feed in stretch), None)

    run.printed = printed  # type: ignore[method-assign]
