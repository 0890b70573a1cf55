"""amr run: one job, from a Hadoop Streaming command to a published output."""

import secrets
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from airflow_amr.model.drill import MISBEHAVIOURS, Drill
from airflow_amr.model.errors import AmrError, UsageError
from airflow_amr.model.manifest import Owner
from airflow_amr.model.verdict import Policy, replay_modes
from airflow_amr.slice.settings import Settings
from airflow_amr.slice.slice import Slice

_DEFAULT = Policy()


class EngineName(StrEnum):
    embedded = "embedded"
    hadoop = "hadoop"


class StageName(StrEnum):
    map = "map"
    combine = "combine"
    reduce = "reduce"


def run(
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
        str, Option(help="confined, unconfined or off; or by stage, as in reduce=off,map=confined.")
    ] = "confined",
    audit: Annotated[bool, Option(help="With --no-audit there is no audit and no provenance.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an output that is already there.")] = False,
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

    Exits with 0 if the output was published, 1 if the audit did not pass, and 2 for bad usage or a failed program.
    """
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        policy = Policy(accountability, tamper_rate, replay_modes(replay)) if audit else None
        settings = Settings.from_environment(workers=workers, engine=engine and engine.value)
        rehearsal = _drill(settings, drill, drill_worker, drill_stage, drill_rate)
        amr = Slice(settings, warm=True)
    except AmrError as error:
        from airflow_amr.cli.summary import show_refusal

        show_refusal(as_json, error)
        raise
    with amr:
        from airflow_amr.cli import summary
        from airflow_amr.slice.loop import finish
        from airflow_amr.slice.report import report
        from airflow_amr.slice.submission import read_command, submit

        job_id = None
        try:
            with summary.live_display(verbose=amr.settings.engine == "hadoop" or deadline is not None) as on_progress:
                request = read_command(amr, args, str(Path.cwd()), amr.working_folder)
                owner = Owner(run_id=secrets.token_hex(8))
                job_id = submit(amr, request, owner, policy, overwrite=overwrite, drill=rehearsal)
                finish(amr, job_id, on_progress=on_progress, deadline=deadline)
        except AmrError as error:
            summary.show(amr, report(amr, job_id) if job_id else None, as_json, error)
            raise
        summary.show(amr, report(amr, job_id), as_json, None)


def _drill(
    settings: Settings, misbehaviour: str | None, workers: list[str] | None, stage: StageName | None, rate: float | None
) -> Drill | None:
    if misbehaviour is None:
        if workers or stage or rate is not None:
            raise UsageError("--drill-worker, --drill-stage and --drill-rate need --drill MISBEHAVIOUR.")
        return None
    if not workers and settings.engine != "embedded":
        raise UsageError("Name the node that is to misbehave with --drill-worker.")
    details: dict[str, Any] = ({"stage": stage.value} if stage else {}) | ({} if rate is None else {"rate": rate})
    return Drill(tuple(workers or ["local-0"]), misbehaviour, **details)
