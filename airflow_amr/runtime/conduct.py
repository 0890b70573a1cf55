"""The steps of an attempt at which a worker could cheat. An honest one does each of them plainly."""

from pathlib import Path

from airflow_amr.model.job import Order
from airflow_amr.model.receipt import Receipt, Result, file_name
from airflow_amr.model.value import Stage
from airflow_amr.runtime.inputs import StageInput
from airflow_amr.runtime.program import ProgramRun
from airflow_amr.runtime.stage import run_stage
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.signing import SigningKey, seal


class Conduct:
    def __init__(self, storage: Storage, order: Order, worker: str, scratch: Path) -> None:
        self.storage, self.order, self.worker, self.scratch = storage, order, worker, scratch

    def run_stage(self, stage: Stage, run: ProgramRun, source: StageInput, folder: Path) -> Result:
        return run_stage(self.order.job, stage, run, source, folder, self.scratch)

    def seal(self, receipt: Receipt, key: SigningKey | None) -> bytes:
        subjects = {"order": receipt.order} | {stage.stage: file_name(stage.output) for stage in receipt.stages}
        return seal(receipt, subjects, key)

    def leave(self, receipt: Receipt) -> None:
        """The receipt is stored, and the worker can still write in its folder."""
