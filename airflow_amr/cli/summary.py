"""What amr run shows: progress while the job runs, then its verdicts for a person or as JSON."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from airflow_amr.driver.loop import Progress
from airflow_amr.driver.report import Report
from airflow_amr.ledger import attempts
from airflow_amr.model.conviction import outcome
from airflow_amr.model.errors import AmrError
from airflow_amr.model.job import task_stage
from airflow_amr.model.plan import Attempt
from airflow_amr.model.wording import ATTEMPT_STATE_WORDS, NO_ALARM, plural, printable
from airflow_amr.slice import Slice

_LISTED_ATTEMPTS, _LISTED_ROWS = 12, 3
_SHOWN_LOGGERS = (
    "airflow_amr.cli.run",
    "airflow_amr.engines",
    "airflow_amr.ledger",
    "airflow_amr.driver.submit",
    "airflow_amr.driver.loop.publishing",
    "airflow_amr.driver.auditors.sizing",
    "airflow_amr.driver.blame.capacity",
    "airflow_amr.driver.trial",
)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # looked up each time, since the progress bar redirects it


@contextmanager
def live_display(verbose: bool) -> Iterator[Callable[[Progress], None] | None]:
    """Shows progress, and only those log messages that the summary will not repeat."""
    logging.getLogger("airflow_amr").addHandler(logging.NullHandler())
    for name in _SHOWN_LOGGERS:
        logging.getLogger(name).addHandler(_ToStderr())
        logging.getLogger(name).setLevel(logging.INFO if verbose else logging.WARNING)
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = ("{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bars:
        maps, reduces = bars.add_task("maps", total=None), bars.add_task("reduces", visible=False)

        def update(now: Progress) -> None:
            bars.update(maps, total=now.maps, completed=now.maps_accepted)
            bars.update(reduces, total=now.reduces, completed=now.reduces_accepted, visible=now.reduces > 0)

        yield update


def show(amr: Slice, report: Report | None, as_json: bool, error: AmrError | None) -> None:
    if as_json:
        print(json.dumps(_as_json(report, error)))
    elif report:
        print("\n".join(map(printable, _describe(report))))
    sys.stdout.flush()  # so that in a log of both streams the error comes last
    if report:
        for line in _differing_rows(amr, report):
            print(printable(line), file=sys.stderr)


def show_refusal(as_json: bool, error: AmrError) -> None:
    """For a mistake that is found before the slice is open."""
    if as_json:
        print(json.dumps(_as_json(None, error)))


def _attempt_json(attempt: Attempt) -> dict[str, Any]:
    findings = attempt.verdict.stages if attempt.verdict else ()
    counts = [{"units": each.units, "replayed": each.replayed} for each in findings] or [
        {"units": each.units, "replayed": 0} for each in (attempt.receipt.stages if attempt.receipt else ())
    ]
    return {
        "task": attempt.task,
        "attempt": attempt.number,
        "stage": task_stage(attempt.task),
        "worker": attempt.worker,
        "verdict": attempt.state,
        **(counts[0] if counts else {"units": 0, "replayed": 0}),
        **({"combine": counts[1]} if len(counts) > 1 else {}),
        "says": attempt.verdict.words()
        if attempt.verdict and attempt.state == attempt.verdict.outcome
        else attempt.reason,
    }


def _as_json(report: Report | None, error: AmrError | None) -> dict[str, Any]:
    always = {
        "published": False,
        "convicted": [],
        "suspects": [],
        "evidence": [],
        "attempts": [],
        "error": error and str(error),
    }
    if report is None:
        return always
    return always | {
        "published": report.published,
        "audited": report.record.policy is not None,
        "drill": report.record.plan.job.drill is not None,
        **(
            {"alarm_fired": not report.drill_went_unnoticed}
            if report.record.plan.job.drill and report.published
            else {}
        ),
        "job": report.record.plan.job.id,
        "output": report.record.plan.output,
        "trust": report.record.plan.trust,
        "convicted": report.convicted,
        "suspects": report.suspects,
        "trials": {name: outcome(runs) for name, runs in report.trials.items()},
        "evidence": report.evidence,
        "attempts": [_attempt_json(attempt) for attempt in report.attempts if attempt.state != "abandoned"],
        "counters": report.counters,
    }


def _attempts_table(report: Report) -> Iterator[str]:
    rows = [_attempt_json(attempt) for attempt in report.attempts if attempt.state != "abandoned"]
    if not rows:
        return
    listed = sorted(rows, key=lambda row: row["verdict"] in ("passed", "unaudited"))[:_LISTED_ATTEMPTS]
    width = max(len("worker"), *(len(row["worker"]) for row in listed))
    yield f"task     {'worker':{width}}  verdict       run again by the auditor"
    for row in (row for row in rows if row in listed):
        unit = "record" if row["stage"] == "map" else "group"
        extent = f"{row['replayed']:,} of {plural(row['units'], unit)}" if row["replayed"] else ""
        extent = extent or ("nothing" if row["verdict"] == "passed" else "")
        yield f"{row['task']}  {row['worker']:{width}}  {row['verdict']:12}  {extent}".rstrip()
        if row["verdict"] in ("wrong", "damaged", "lost"):
            yield f"         {row['says']}"
    for verdict, count in (Counter(row["verdict"] for row in rows) - Counter(row["verdict"] for row in listed)).items():
        yield f"... and {count:,} more {verdict}"
    shown = {row["verdict"] for row in rows}
    if meanings := [f"{state}: {words}" for state, words in ATTEMPT_STATE_WORDS.items() if state in shown]:
        yield from ("", *meanings)


def _describe(report: Report) -> Iterator[str]:
    plan, policy = report.record.plan, report.record.policy
    yield from _attempts_table(report)
    for group, counts in sorted(report.counters.items()):
        yield from (f"Counter {group}: {name} = {amount:,}" for name, amount in sorted(counts.items()))
    yield ""
    if drill := plan.job.drill:
        yield str(drill)
    if report.drill_went_unnoticed:
        yield NO_ALARM
    yield from report.trial_findings
    yield from report.blame
    yield from (f"Evidence: {path}" for path in report.evidence)
    if not report.dataset:
        yield "Nothing was published."
        return
    yield f"Published {plural(report.dataset.rows, 'line')} to {plan.output}{'' if policy else ', unaudited'}."
    yield from report.what_was_checked


def _differing_rows(amr: Slice, report: Report) -> Iterator[str]:
    """Records are shown here, to the person who ran the command, and never logged."""
    for attempt in report.attempts:
        if attempt.state == "unverifiable":
            with amr.ledger.reading() as db:
                differences = attempts.differences(db, report.record.plan.job.id, attempt)
            if differences:
                yield f"Lines that differed between the auditor's two runs of {attempt.task}:"
                first, second = ([pair[side] for pair in differences.altered] for side in (0, 1))
                for label, rows in (
                    ("first ", (*first, *differences.dropped)),
                    ("second", (*second, *differences.invented)),
                ):
                    yield from (f"  {label}  {row.decode(errors='replace')}" for row in rows[:_LISTED_ROWS])
