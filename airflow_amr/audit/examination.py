"""One output of a stage, scanned and with its sample set aside: steps 2 to 4, and the provenance they vouch for."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from airflow_amr.audit.claims import Held, claim, replay_sample
from airflow_amr.audit.sample import Sample, draw
from airflow_amr.audit.scan import scan_input, scan_output, scan_spans
from airflow_amr.model.errors import DamagedError, MalformedError
from airflow_amr.model.job import Order
from airflow_amr.model.receipt import Result
from airflow_amr.provenance.capture import Columns, sources
from airflow_amr.replay.replayer import Replayer
from airflow_amr.runtime.inputs import StageInput
from airflow_amr.storage.columns import ScratchColumn
from airflow_amr.storage.filesystems import Storage


class Examination:
    def __init__(
        self,
        storage: Storage,
        order: Order,
        result: Result,
        source: StageInput,
        seed: str,
        sample_size: int,
        scratch: Path,
    ) -> None:
        """Raises MalformedError if the scan fails. With a `sample_size` of 0 no sample is drawn."""
        receipt, job = result.receipt, order.job
        self._receipt, self._scratch = receipt, scratch
        self._spans = scan_spans(storage, result, scratch)
        self.sample: Sample | None = None
        if sample_size and self._spans and receipt.units:
            self.sample = draw(seed, receipt.stage, sample_size, receipt.units, receipt.rows, self._spans.values())
        units = self.sample.units if self.sample else np.arange(0)
        origins = {"map": 0, "combine": 1, "reduce": len(order.segments)}[receipt.stage]
        self._claims, rows = claim(self._spans if self.sample else {}, units, scratch)
        # Side by side, since a job often ends with one large audit and idle cores.
        with ThreadPoolExecutor(1) as thread:
            output = thread.submit(scan_output, storage, job, result, rows, scratch)
            self._input = scan_input(source, origins, units, scratch)
        if source.digest != receipt.read:
            raise DamagedError("its receipt is for other input than the task's")
        if (count := self._input.stream_starts[-1]) != receipt.units:
            raise MalformedError(f"it claims {receipt.units:,} units of input where there are {count:,}")
        self._shuffle = output.result()
        if self._shuffle and receipt.stage == "combine":
            for bounds in self._spans.values():
                if bounds.take(np.array(self._input.stream_starts)).tolist() != self._shuffle.partition_starts:
                    raise MalformedError("a combiner's span reaches out of its partition")

    def replay_sample(self, replayer: Replayer) -> Held | None:
        return replay_sample(replayer, self.sample, self._input.sampled, self._claims) if self.sample else None

    def trail(self, held: Held | None) -> Columns:
        """The stage's provenance: by unit if its spans held, and otherwise as one span."""
        bounds = self._spans[held.reading] if held else None
        if not self._receipt.units:
            bounds = ScratchColumn(self._scratch)
            bounds.append([self._receipt.rows])
        columns = self._input.trail.columns()
        if self._shuffle:
            columns["partition_start"] = [np.array(self._shuffle.partition_starts)]
        if self._shuffle and self._receipt.stage == "map":
            columns["source"] = sources(self._shuffle.numbers, bounds, self._scratch)
        elif bounds is not None:
            columns["bounds"] = bounds.blocks()
        return columns
