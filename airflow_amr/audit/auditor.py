"""Audits one attempt, stage by stage. It never contacts the worker, and uses only bytes that it has hashed itself."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path

from airflow_amr.audit.case import Case, Finding
from airflow_amr.audit.exhibits import keep_exhibits
from airflow_amr.audit.judge import Judge
from airflow_amr.model.errors import DamagedError, InputChangedError, InternalError, MalformedError, OutageError
from airflow_amr.model.receipt import Result, segments_in
from airflow_amr.model.verdict import Exhibits, StageFinding, Verdict
from airflow_amr.runtime.inputs import stage_input
from airflow_amr.runtime.workspace import unpack_bundle
from airflow_amr.storage.filesystems import Storage


def audit_attempt(case: Case, storage: Storage, scratch: Path) -> Finding:
    order, receipt, began = case.order, case.receipt, time.monotonic()
    try:
        files = unpack_bundle(storage, segments_in(case.folder, (order.job.bundle,))[0], scratch / "auditor-bundles")
    except DamagedError as error:
        raise OutageError(f"The auditors' copy of the job's programs is gone: {error}. Run the job again.") from error
    results = [Result(order.folder, stage) for stage in receipt.stages]
    findings: list[StageFinding] = []
    exhibits: Exhibits | None = None
    damaged_url = ""
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as name:
        for result in results:
            stage, units = result.receipt.stage, result.receipt.units
            source = stage_input(storage, order, stage, results[0], Path(name))
            judge = Judge(storage, case, result, source, files, Path(name))
            try:
                findings.append(judge.finding())
            except MalformedError as error:  # a worker's malformed file is a finding, so this is the auditor's own
                raise InternalError.of(error) from error
            except DamagedError as error:
                damaged_url = error.url
                reason = f"The attempt cannot be judged, and nobody is blamed: {error}."
                findings.append(StageFinding(stage, "damaged", "scan", units, 0, reason))
            except InputChangedError as error:
                reason = f"{error}. Run the job again once its input is complete."
                findings.append(StageFinding(stage, "unverifiable", "scan", units, 0, reason))
            if judge.replay and findings[-1].outcome == "wrong":
                read = results[0].segments() if stage == "combine" else order.segments
                with suppress(DamagedError, InputChangedError):  # without exhibits, the worker can only be a suspect
                    exhibits = keep_exhibits(
                        storage, source, read, judge.private_copy(), judge.replay, Path(name), case.folder
                    )
            if findings[-1].outcome != "passed":
                break
    verdict = Verdict(
        order.job.id,
        order.attempt,
        receipt.worker,
        case.receipt_digest,
        case.policy,
        case.trust,
        tuple(findings),
        damaged_url,
        exhibits,
    )
    return Finding(verdict, judge.differences, time.monotonic() - began)
