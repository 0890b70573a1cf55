"""The auditor's part in a trial: it compares a run's output with the replay that found the attempt wrong."""

import tempfile
from pathlib import Path

from airflow_amr.audit.comparison import compare_multisets, same_rows
from airflow_amr.audit.judge import auditors_programs, replay_limits
from airflow_amr.model.errors import MalformedError
from airflow_amr.model.job import Order, Segment
from airflow_amr.model.receipt import Receipt, Result, StageReceipt, segments_in
from airflow_amr.model.value import Value
from airflow_amr.model.verdict import AUDITORS_OUTPUT, KeptFiles, ReplayMode
from airflow_amr.replay.replayer import Replayer
from airflow_amr.runtime.inputs import stage_input
from airflow_amr.runtime.stage import open_result
from airflow_amr.storage.blobs import copy_segments
from airflow_amr.storage.filesystems import Storage


class RunToCompare(Value):
    order: Order
    wrong: Receipt
    """The receipt of the attempt that is on trial."""
    seconds: float
    kept_files: KeptFiles
    audit_folder: str
    mode: ReplayMode
    order_matters: bool
    """The attempt had the right rows in a wrong order. Otherwise only the rows themselves are compared."""
    output: StageReceipt | None
    """What a worker made in this run. With None, the auditor runs the stage itself."""


def gives_expected_output(run: RunToCompare, storage: Storage, scratch: Path) -> bool:
    """Raises an AmrError if the run has no output that can be read."""
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as name:
        own, job, expected = Path(name), run.order.job, run.kept_files.replay
        if run.output:
            claimed = open_result(storage, job, run.order.folder, run.output)
            copy_segments(storage, claimed.segments(), own)
            found = Result(name, claimed.receipt)
        else:
            found = _replay(run, storage, scratch, own)
        if found.receipt.output == expected.output:
            return True
        kept = f"{run.audit_folder}/{run.kept_files.files[AUDITORS_OUTPUT].digest}"
        copy_segments(
            storage, [Segment(kept, each.offset, each.blob) for each in segments_in("", expected.output)], own
        )
        try:
            if run.order_matters:
                return same_rows(job, Result(name, expected), found)
            return compare_multisets(job, Result(name, expected), found, own).is_empty
        except MalformedError:
            return False


def _replay(run: RunToCompare, storage: Storage, scratch: Path, own: Path) -> Result:
    order, stage = run.order, run.kept_files.replay.stage
    files = auditors_programs(storage, order, run.audit_folder, scratch)
    limits = replay_limits(order, run.kept_files.replay, run.seconds)
    mapped = open_result(storage, order.job, order.folder, run.wrong.stages[0]) if stage == "combine" else None
    source = stage_input(storage, order, stage, mapped, own)
    return Replayer(order, stage, files, own, limits, run.mode == "confined").whole(source)
