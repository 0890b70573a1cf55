"""amr run and amr check: one job from a Hadoop Streaming command, either run and published or only tried."""

import json
import logging
import os
import secrets
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import replace
from typer import Option

from airflow_amr.engines import find_engine
from airflow_amr.model.errors import AmrError, InternalError, StoppedError, UsageError
from airflow_amr.model.job import MISBEHAVIOURS, Drill
from airflow_amr.model.manifest import Owner
from airflow_amr.model.recipe import OWN_PYTHON, Program
from airflow_amr.model.value import ROLES
from airflow_amr.model.verdict import Policy, replay_modes
from airflow_amr.model.wording import capitalised, plural, printable
from airflow_amr.planning.options import shell_words
from airflow_amr.slice import Settings, Slice
from airflow_amr.storage.filesystems import storage_outages

if TYPE_CHECKING:
    from airflow_amr.driver.preflight import Forecast
    from airflow_amr.driver.report import Report


log = logging.getLogger(__name__)

_DEFAULT = Policy()
_CHECK_EXIT_CODES = {"sampled": 0, "whole": 0, "scanned": 0, "none": 0, "unverifiable": 1, "failed": 2}
_CHECK_HEADLINES = {
    "sampled": "The audit needs to run it again only on a sample of each task's input. Its traces can be exact.",
    "whole": "The audit will run it again on all of each task's input. A trace will list all of that input, unless it "
    "can be narrowed by running the program again.",
    "scanned": "The audit will not run it again, and will check only the form of its files. A trace will list all of a "
    "task's input.",
    "none": "It will not be audited, and its lines cannot be traced.",
    "unverifiable": "It is unverifiable: the audit could not check its results, so nothing would be published.",
    "failed": "It failed.",
}
_LISTED_ROWS = 3


class StageName(StrEnum):
    map = "map"
    combine = "combine"
    reduce = "reduce"


class _Interrupt(BaseException):
    """Not an Exception, so that nothing on its way takes it for a failure to recover from."""


class _Signals:
    """The first signal that asks the command to end stops the job. It never cuts a commit or the clearing up short."""

    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self._amr: Slice | None = None
        self._raises = False
        endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        self._handled = [each for each in endings if signal.getsignal(each) != signal.SIG_IGN]  # as under nohup
        for each in self._handled:
            signal.signal(each, self._handle)

    def _handle(self, number: int, _: object) -> None:
        if self.first:
            return
        self.first = signal.Signals(number)
        if self._amr:
            self._amr.stopping.set()
            if self._raises and not self._amr.committing.is_set():
                raise _Interrupt

    @contextmanager
    def interrupting(self, amr: Slice) -> Iterator[None]:
        self._amr, self._raises = amr, True
        try:
            if self.first:
                amr.stopping.set()
                raise _Interrupt
            yield
        finally:
            self._raises = False

    def ignore(self) -> None:
        """Python drops its handlers as it exits, and a signal would then change the exit code."""
        for each in self._handled:
            signal.signal(each, signal.SIG_IGN)


def run(
    context: typer.Context,
    args: Annotated[
        list[str],
        typer.Argument(
            metavar="HADOOP_STREAMING_ARGS", help="-input, -output, -mapper, -reducer, -files, -D and the rest."
        ),
    ],
    workers: Annotated[
        int | None, Option(min=1, help="How many workers the embedded engine runs. By default, one for each core.")
    ] = None,
    engine: Annotated[
        str | None, Option(metavar="NAME", help="Where tasks run: embedded (on this machine, the default) or hadoop.")
    ] = None,
    accountability: Annotated[
        float,
        Option(
            help="The chance that the audit catches a task with at least the tamper rate of wrong records. "
            "With 1, every task is checked in full."
        ),
    ] = _DEFAULT.accountability,
    tamper_rate: Annotated[
        float, Option(help="How much of a task must be wrong for the guarantee to apply: 0.01 is 1% of its records.")
    ] = _DEFAULT.tamper_rate,
    replay: Annotated[
        str | None,
        Option(
            metavar="MODE",
            help="How the auditor runs your programs again: confined (they can write only in their own folder, and "
            "can open no connection), unconfined, or off (a wrong result would be published). For one stage, write "
            "reduce=off. By default, AMR_REPLAY or confined.",
        ),
    ] = None,
    audit: Annotated[bool, Option(help="With --no-audit, the output is not checked and cannot be traced.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an output that is already there.")] = False,
    secret: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Treat this -cmdenv variable, -D property or environment variable as a credential, and keep its "
            "value out of logs and evidence.",
        ),
    ] = None,
    deadline: Annotated[
        float | None,
        Option(
            min=0, metavar="SECONDS", help="Use as few auditors as will finish in this time. No audit is cut short."
        ),
    ] = None,
    drill: Annotated[
        str | None,
        Option(
            metavar="MISBEHAVIOUR",
            help=f"Make a worker misbehave on purpose, to see the audit catch it: {', '.join(MISBEHAVIOURS)}.",
        ),
    ] = None,
    drill_worker: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The worker that misbehaves. Repeat the option for more. By default, local-0."),
    ] = None,
    drill_stage: Annotated[
        StageName | None, Option(help="The stage in which it misbehaves. By default, the first in which it can.")
    ] = None,
    drill_rate: Annotated[
        float | None, Option(help="The share of lines that it tampers with. By default, 0.01.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of the summary.")] = False,
) -> None:
    """Run a Hadoop Streaming job, audit every task, and publish the output.

    An auditor runs your programs again on a secret sample of each task's input, or on all of it. A task that was wrong
    is done again by another worker. The output appears only when every task has passed.

    Exits with 0 if the output was published, whatever else happened. If not, it exits with 1 if the audit did not pass,
    2 for bad usage, a failed program or an outage, and 128 plus the number of a signal that stopped it.
    """
    signals = _Signals()
    try:
        settings, policy, chosen_drill = _read_options(context.params)
        amr = Slice(settings, warm=True)
    except AmrError as refusal:
        from airflow_amr.cli.summary import show_refusal

        show_refusal(as_json, refusal)
        raise
    with amr:
        from airflow_amr.cli import summary
        from airflow_amr.driver.loop import finish
        from airflow_amr.driver.submit import read_command, submit

        owner, job_id, report = Owner(run_id=secrets.token_hex(8)), None, None
        error: AmrError | None = None
        try:
            with (
                storage_outages(),
                summary.live_display(verbose=amr.engine.slow_to_start or deadline is not None) as on_progress,
                signals.interrupting(amr),
            ):
                request = read_command(
                    amr, _streaming_words(context.params), str(Path.cwd()), amr.engine.working_folder()
                )
                job_id = submit(amr, request, owner, policy, overwrite=overwrite, drill=chosen_drill)
                report = finish(amr, job_id, on_progress=on_progress, deadline=deadline)
        except _Interrupt:
            pass
        except Exception as failure:
            error = failure if isinstance(failure, AmrError) else InternalError.of(failure)
        report = report or _end_unfinished(amr, owner, job_id)
        if report and report.published:
            error = None
        elif signals.first and (error is None or not amr.committing.is_set()):
            error = StoppedError(f"The job was stopped by {signals.first.name}, and the output is as it was.")
        with _despite_closed_terminal(), suppress(AmrError):  # the ledger is read only for details that come last
            summary.show(amr, report, as_json, error)
    signals.ignore()
    if signals.first and isinstance(error, StoppedError):
        with _despite_closed_terminal():
            print(f"amr: {error}", file=sys.stderr)
        raise typer.Exit(128 + signals.first)
    if error:
        raise error


def _end_unfinished(amr: Slice, owner: Owner, job_id: str | None) -> "Report | None":
    """The report of a job that `finish` did not publish, if it was submitted and the ledger answers."""
    from airflow_amr.driver.loop import stop_running
    from airflow_amr.driver.report import report

    if not amr.opened_ledger:
        return None
    try:
        job_id = next(iter(stop_running(amr, owner)), job_id)
    except (AmrError, OSError) as error:
        log.warning(
            "The job's end could not be recorded. `amr gc`, or the next job with this output, will do so. %s", error
        )
    with suppress(AmrError):
        return report(amr, job_id) if job_id else None
    return None


@contextmanager
def _despite_closed_terminal() -> Iterator[None]:
    """The exit code must say what became of the job, even if nothing can be printed."""
    try:
        yield
    except OSError as error:
        with suppress(OSError):
            print(f"amr: The summary could not be printed: {error}.", file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):  # or flushing them at exit would fail too
            try:
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _streaming_words(given: Mapping[str, Any]) -> list[str]:
    args = given["args"]
    words = shell_words(args[0]) if len(args) == 1 else args  # a whole command, in quotes
    return [*words, *(word for name in given["secret"] or () for word in ("--secret", name))]


def _read_options(given: Mapping[str, Any]) -> tuple[Settings, Policy | None, Drill | None]:
    """From the parsed options of `amr run`, which `amr check` takes too."""
    settings = Settings.from_environment(workers=given["workers"], engine=given["engine"])
    modes = replay_modes(given["replay"], settings.replay)
    policy = Policy(given["accountability"], given["tamper_rate"], modes) if given["audit"] else None
    details = {name: given[f"drill_{name}"] for name in ("stage", "rate") if given[f"drill_{name}"] is not None}
    if given["drill"] is None:
        if given["drill_worker"] or details:
            raise UsageError("--drill-worker, --drill-stage and --drill-rate need --drill MISBEHAVIOUR.")
        return settings, policy, None
    if not (named := given["drill_worker"] or list(filter(None, [find_engine(settings.engine).first_worker]))):
        raise UsageError("Name the node that is to misbehave with --drill-worker.")
    return settings, policy, Drill(tuple(named), given["drill"], **details)


def check(
    context: typer.Context,
    args: Annotated[
        list[str],
        typer.Argument(metavar="HADOOP_STREAMING_ARGS", help="The same arguments and options as for amr run."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")] = False,
) -> None:
    """Try a job on the start of its input, and say how each stage would be audited and traced. Nothing is published.

    Exits with 0 if the job can be audited, 1 if the audit could not check a stage's results, and 2 for bad usage or a
    failed program.
    """
    from airflow_amr.driver.preflight import check_job
    from airflow_amr.driver.submit import read_command

    assert context.parent
    given = context.parent.command.commands["run"].make_context("check", args, context.parent).params  # type: ignore[attr-defined]
    settings, policy, drill = _read_options(given)
    with Slice(settings, existing=True) as amr:
        request = read_command(amr, _streaming_words(given), str(Path.cwd()), amr.engine.working_folder())
        found = check_job(amr, request, policy, overwrite=given["overwrite"], drill=drill)
        forecasts = [_under_policy(policy, each) for each in found]
        place = f"This check used {amr}{'' if amr.has_ledger else ', where no job has run yet'}."
    if as_json:
        fields = ("stage", "audit", "exact", "why", "units")
        stages = [{name: getattr(each, name) for name in fields} for each in forecasts]
        print(json.dumps({"stages": stages, "warnings": request.warnings}))
    else:
        lines = [f"Warning: {warning}" for warning in request.warnings]
        lines += [line for each in forecasts for line in _describe_stage(each, request.recipe.program(each.stage))]
        print("\n".join(map(printable, [*lines, place])))
    raise typer.Exit(max(_CHECK_EXIT_CODES[each.audit] for each in forecasts))


def _under_policy(policy: Policy | None, forecast: "Forecast") -> "Forecast":
    """The check always runs confined, under the default policy. This is what it means for a job with another."""

    def instead(audit: str, why: str) -> "Forecast":
        return replace(forecast, audit=audit, why=why, differences=None)

    if forecast.audit == "failed":
        return forecast
    if policy is None:
        return instead("none", "The output would be marked unaudited.")
    if policy.mode(forecast.stage) == "off":
        return instead("scanned", "Its checking is turned off, so a wrong result would be published.")
    if policy.mode(forecast.stage) == "unconfined" and not forecast.differences:
        why = "An unconfined program may save its results somewhere, so it is never run on a sample."
        if forecast.audit == "unverifiable":
            why += " This check runs programs confined, so this one did not finish, and later stages were not tried."
        return instead("whole", why)
    return forecast


def _describe_stage(forecast: "Forecast", program: Program) -> list[str]:
    command = program.argv[-1].rpartition(".")[2] if program.argv[:1] == (OWN_PYTHON,) else shlex.join(program.argv)
    command = command or "none, so its input is copied"
    unit = "record" if forecast.stage == "map" else "group"
    tried = f", tried on {plural(forecast.units, unit)}" if forecast.units else ""
    details = [_CHECK_HEADLINES[forecast.audit], *forecast.why.splitlines()]
    if forecast.differences:
        for label, rows in (("first ", forecast.differences.dropped), ("second", forecast.differences.invented)):
            details += [f"{label} run: {row.decode(errors='replace')}" for row in rows[:_LISTED_ROWS]]
    return [f"{capitalised(ROLES[forecast.stage])} ({command}){tried}:", *(f"  {line}" for line in details)]
