"""Runs one stage of an attempt again, whole or on chosen units, through the workers' own runtime."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from airflow_amr.model.job import Order
from airflow_amr.model.receipt import Result
from airflow_amr.model.value import Stage
from airflow_amr.replay import confine
from airflow_amr.replay.rows import as_rows
from airflow_amr.replay.side_files import readable_in
from airflow_amr.runtime.inputs import Feed, StageInput
from airflow_amr.runtime.process import Limits
from airflow_amr.runtime.program import ProgramRun
from airflow_amr.runtime.stage import run_stage
from airflow_amr.runtime.workspace import Workspace
from airflow_amr.storage.lines import Lines

AUDITOR = "auditor"


@dataclass(frozen=True)
class Replayer:
    """Each replay gets a fresh working directory. One that fails or passes its limits raises ProgramError."""

    order: Order
    stage: Stage
    files: Path
    """The unpacked bundle, in a copy that no worker uses."""
    scratch: Path
    limits: Limits
    confined: bool = True
    """Where the system cannot confine it, a replay then raises UsageError."""

    def whole(self, source: StageInput, run: ProgramRun | None = None) -> Result:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        return run_stage(self.order.job, self.stage, run or self.new_run(), source, folder, self.scratch)

    def some(self, feeds: Iterable[Feed]) -> tuple[ProgramRun, Iterator[Lines]]:
        """The run, whose spans are known once its rows have all been read, and those rows (see `as_rows`)."""
        run = self.new_run()
        return run, (as_rows(lines, self.order.job, self.stage) for lines in run.printed(feeds))

    def new_run(self) -> ProgramRun:
        folder, files, confinement = Path(tempfile.mkdtemp(dir=self.scratch)), self.files, None
        if self.confined:
            confinement, files = confine.kind().around(folder, files), readable_in(folder, files)
        workspace = Workspace(self.order, AUDITOR, files, folder, self.limits, confinement)
        return ProgramRun(workspace, self.stage, self.scratch)
