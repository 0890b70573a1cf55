"""amr run: one job, from a Hadoop Streaming command to a published output."""

import logging
import os
import secrets
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from airflow_amr.model.drill import MISBEHAVIOURS, Drill
from airflow_amr.model.errors import AmrError, InternalError, UsageError
from airflow_amr.model.manifest import Owner
from airflow_amr.model.verdict import Policy, replay_modes
from airflow_amr.planning.words import shell_words
from airflow_amr.slice.outages import storage_outages
from airflow_amr.slice.settings import Settings
from airflow_amr.slice.slice import Slice, StoppedError

if TYPE_CHECKING:
    from airflow_amr.slice.report import Report

log = logging.getLogger(__name__)

_DEFAULT = Policy()


class EngineName(StrEnum):
    embedded = "embedded"
    hadoop = "hadoop"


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
        self._heard = [each for each in endings if signal.getsignal(each) != signal.SIG_IGN]  # as under nohup
        for each in self._heard:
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
        for each in self._heard:
            signal.signal(each, signal.SIG_IGN)


def run(
    context: typer.Context,
    args: Annotated[
        list[str],
        typer.Argument(
            metavar="HADOOP_STREAMING_ARGS", help="-input, -output, -mapper, -reducer, -files, -D and the rest."
        ),
    ],
    workers: Annotated[int | None, Option(min=1, help="Embedded workers. By default, one for each core.")] = None,
    engine: Annotated[EngineName | None, Option(help="Where tasks run. By default, embedded.")] = None,
    accountability: Annotated[
        float, Option(help="The chance of catching a task that is wrong at the tamper rate. 1 replays everything.")
    ] = _DEFAULT.accountability,
    tamper_rate: Annotated[
        float, Option(help="The smallest share of wrong records that must be caught.")
    ] = _DEFAULT.tamper_rate,
    replay: Annotated[
        str | None,
        Option(help="confined, unconfined or off; or by stage, as in reduce=off. By default, AMR_REPLAY or confined."),
    ] = None,
    audit: Annotated[bool, Option(help="With --no-audit there is no audit and no provenance.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an output that is already there.")] = False,
    secret: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A credential: a -cmdenv variable, a -D property, or a variable of this shell's."),
    ] = None,
    deadline: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Use as few auditors as will finish in this time.")
    ] = None,
    drill: Annotated[
        str | None, Option(metavar="MISBEHAVIOUR", help=f"Make a worker misbehave: {', '.join(MISBEHAVIOURS)}.")
    ] = None,
    drill_worker: Annotated[
        list[str] | None, Option(metavar="NAME", help="Who misbehaves; give it again for more. By default, local-0.")
    ] = None,
    drill_stage: Annotated[StageName | None, Option(help="Where. By default, the first stage that it can.")] = None,
    drill_rate: Annotated[float | None, Option(help="The share of rows to tamper with. By default, 0.01.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of the summary.")] = False,
) -> None:
    """Run a streaming job, audit it, reroute bad work, and publish.

    Exits with 0 if the output was published, whatever else happened. If not, it exits with 1 if the audit did not pass,
    2 for bad usage, a failed program or an outage, and 128 plus the number of a signal that stopped it.
    """
    signals = _Signals()
    try:
        settings, policy, rehearsal = read_options(context.params)
        amr = Slice(settings, warm=True)
    except AmrError as refusal:
        from airflow_amr.cli.summary import show_refusal

        show_refusal(as_json, refusal)
        raise
    with amr:
        from airflow_amr.cli import summary
        from airflow_amr.slice.loop import finish
        from airflow_amr.slice.submission import read_command, submit

        owner, job_id, report = Owner(run_id=secrets.token_hex(8)), None, None
        error: AmrError | None = None
        try:
            with (
                storage_outages(),
                summary.live_display(verbose=settings.engine == "hadoop" or deadline is not None) as on_progress,
                signals.interrupting(amr),
            ):
                request = read_command(amr, streaming_words(context.params), str(Path.cwd()), amr.working_folder)
                job_id = submit(amr, request, owner, policy, overwrite=overwrite, drill=rehearsal)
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
    from airflow_amr.slice.loop import stop_running
    from airflow_amr.slice.report import report

    if not amr.opened_ledger:
        return None
    try:
        job_id = next(iter(stop_running(amr, owner)), job_id)
    except (AmrError, OSError) as error:
        log.warning("The job's end could not be recorded, so `amr gc` or the next job there will do it. %s", error)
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


def streaming_words(given: Mapping[str, Any]) -> list[str]:
    args = given["args"]
    words = shell_words(args[0]) if len(args) == 1 else args  # a whole command, in quotes
    return [*words, *(word for name in given["secret"] or () for word in ("--secret", name))]


def read_options(given: Mapping[str, Any]) -> tuple[Settings, Policy | None, Drill | None]:
    """From the parsed options of `amr run`, which `amr check` takes too."""
    settings = Settings.from_environment(workers=given["workers"], engine=given["engine"])
    modes = replay_modes(given["replay"], settings.replay)
    policy = Policy(given["accountability"], given["tamper_rate"], modes) if given["audit"] else None
    details = {name: given[f"drill_{name}"] for name in ("stage", "rate") if given[f"drill_{name}"] is not None}
    if given["drill"] is None:
        if given["drill_worker"] or details:
            raise UsageError("--drill-worker, --drill-stage and --drill-rate need --drill MISBEHAVIOUR.")
        return settings, policy, None
    if not given["drill_worker"] and settings.engine != "embedded":
        raise UsageError("Name the node that is to misbehave with --drill-worker.")
    return settings, policy, Drill(tuple(given["drill_worker"] or ["local-0"]), given["drill"], **details)
