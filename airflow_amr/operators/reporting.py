"""Tells Airflow what a job came to: the task's log, metrics, notifiers and asset events. None of it holds a record."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from airflow.sdk import Asset, AssetAlias, Context
from airflow.sdk.observability import stats

from airflow_amr.driver.report import Report
from airflow_amr.ledger import jobs
from airflow_amr.model.errors import OutageError
from airflow_amr.model.wording import NO_ALARM, printable
from airflow_amr.slice import Slice
from airflow_amr.storage import filesystems

log = logging.getLogger(__name__)


def report_outcome(
    amr: Slice, report: Report, context: Context, notifiers: Sequence[Callable[[Context], None]]
) -> None:
    """Each metric and notification is sent once, however many tasks and tries it takes to finish the job."""
    job_id = report.record.plan.job.id
    if report.record.state != "running":
        _log(report)
    sent: set[str] = set()
    with _despite_outage(), amr.ledger.writing() as db:
        sent = jobs.notices_sent(db, job_id)
        jobs.add_notices(db, job_id, _send_metrics(report, sent, jobs.audit_seconds(db, job_id)))
    for worker in report.convicted:
        for number, notifier in enumerate(notifiers):
            if (subject := f"notifier {number} of {worker}") not in sent and _notify(notifier, worker, report, context):
                with _despite_outage(), amr.ledger.writing() as db:
                    jobs.add_notices(db, job_id, [subject])


@contextmanager
def _despite_outage() -> Iterator[None]:
    """It is better to report a conviction twice than never."""
    try:
        yield
    except OutageError as error:
        log.warning("Metrics may be missing, and a notifier may be called twice. %s", error)


def _log(report: Report) -> None:
    plan = report.record.plan
    for group, counts in sorted(report.counters.items()):
        for name, amount in sorted(counts.items()):
            log.info("Counter %s: %s = %s", printable(group), printable(name), f"{amount:,}")
    if states := Counter(each.state for each in report.attempts if each.state != "abandoned"):
        log.info("Attempts: %s.", ", ".join(f"{count:,} {state}" for state, count in states.most_common()))
    for line in report.blame:
        log.warning("%s", line)
    if report.drill_went_unnoticed:
        log.warning("%s", NO_ALARM)
    for path in report.evidence:
        log.warning("Evidence: %s", path)
    if report.dataset:
        for line in report.what_was_checked:
            log.info("%s", line)
        if report.dataset.replaced:
            log.warning("A later job has since replaced %s.", plan.output)


def _send_metrics(report: Report, sent: set[str], audit_seconds: dict[str, float]) -> list[str]:
    """Send the metrics that have not been sent, and return their subjects."""
    plan, subjects = report.record.plan, []
    tags = {"dag_id": plan.owner.dag_id, "task_id": plan.owner.task_id, "drill": str(bool(plan.job.drill)).lower()}

    def is_unsent(subject: str) -> bool:
        if subject not in sent:
            subjects.append(subject)
        return subject not in sent

    for attempt in report.attempts:
        if (verdict := attempt.verdict) and is_unsent(f"{attempt.name} {verdict.outcome}"):
            stats.incr(f"amr.audits.{verdict.outcome}", tags=tags)
            stats.incr("amr.units", sum(stage.units for stage in verdict.stages), tags=tags)
            stats.incr("amr.replayed", sum(stage.replayed for stage in verdict.stages), tags=tags)
            stats.timing("amr.audit_duration", timedelta(seconds=audit_seconds[attempt.name]), tags=tags)
    for worker in report.convicted:
        if is_unsent(f"conviction of {worker}"):
            stats.incr("amr.convictions", tags=tags | {"worker": worker})
    if (state := report.record.state) in ("published", "blocked", "failed") and is_unsent(state):
        stats.incr(f"amr.jobs.{state}", tags=tags)
    return subjects


def _notify(notifier: Callable[[Context], None], worker: str, report: Report, context: Context) -> bool:
    wrong = [each for each in report.attempts if each.worker == worker and each.blame == "convicted"]
    conviction = {
        "worker": worker,
        "job": report.record.plan.job.id,
        "output": report.record.plan.output,
        "tasks": [each.task for each in wrong],
        "evidence": [each.evidence for each in wrong if each.evidence],
        "drill": report.record.plan.job.drill is not None,
        "published": report.published,
    }
    given: Any = {**context, "conviction": conviction}
    try:
        copy.copy(notifier)(given)  # a notifier renders its templates in place
    except Exception:
        log.exception("A notifier failed to report the conviction of %s. Clear this task to try it again.", worker)
        return False
    return True


def describe_outlets(outlets: Iterable[Any], reports: Sequence[Report], context: Context) -> None:
    """Put the verdict and digest in each asset's event. Through an alias, the asset is the output itself."""
    for outlet in outlets:
        if isinstance(outlet, AssetAlias):
            for report in reports:
                output = report.record.plan.output
                asset = Asset(f"file://{output}" if filesystems.is_local(output) else output)
                context["outlet_events"][outlet].add(asset, extra=_event(report))
        elif isinstance(outlet, Asset):
            events: Any = list(map(_event, reports))
            context["outlet_events"][outlet].extra.update(events[0] if len(events) == 1 else {"jobs": events})


def _event(report: Report) -> dict[str, Any]:
    plan, policy, dataset = report.record.plan, report.record.policy, report.dataset
    assert dataset
    return {
        "verdict": "passed" if policy else "unaudited",
        "digest": dataset.digest,
        "output": plan.output,
        "rows": dataset.rows,
        "accountability": dataset.accountability,
        "tamper_rate": policy and policy.tamper_rate,
        "trust": plan.trust,
        "convicted": report.convicted,
        "drill": plan.job.drill is not None,
        "job": plan.job.id,
    }
