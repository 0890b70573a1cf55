"""amr check: how a job would be audited and traced, from a trial on a sample."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from airflow_amr.model.recipe import OWN_PYTHON, Program
from airflow_amr.model.value import ROLES
from airflow_amr.slice.settings import Settings
from airflow_amr.slice.slice import Slice

if TYPE_CHECKING:
    from airflow_amr.audit.preflight import Forecast

_EXIT_CODES = {"sampled": 0, "whole": 0, "unverifiable": 1, "failed": 2}
_HEADLINES = {
    "sampled": "audit: sampled; traces: exact",
    "whole": "audit: whole replay; traces: one span for each task, refined where it can be",
    "unverifiable": "audit: unverifiable, so nothing would be published",
    "failed": "failed",
}
_LISTED_ROWS = 3


def check(
    args: Annotated[list[str], typer.Argument(metavar="HADOOP_STREAMING_ARGS", help="As for amr run.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")] = False,
) -> None:
    """Try a job on a sample, and say how each stage will be audited and traced. Nothing is published.

    Exits with 0 if the job can be audited, 1 if a stage would be unverifiable, and 2 for bad usage or a failed program.
    """
    from airflow_amr.planning.dialect import parse
    from airflow_amr.slice.check import check_job
    from airflow_amr.slice.dispatch import printable

    with Slice(Settings.from_environment()) as amr:
        request = parse(
            args, files_base=str(Path.cwd()), data_base=amr.working_folder, default_system=amr.default_filesystem
        )
        forecasts = check_job(request)
    if as_json:
        fields = ("stage", "audit", "exact", "why", "units")
        stages = [{name: getattr(each, name) for name in fields} for each in forecasts]
        print(json.dumps({"stages": stages, "warnings": request.warnings}))
    else:
        lines = [f"Warning: {warning}" for warning in request.warnings]
        lines += [line for each in forecasts for line in _describe(each, request.recipe.program(each.stage))]
        print("\n".join(map(printable, lines)))
    raise typer.Exit(max(_EXIT_CODES[each.audit] for each in forecasts))


def _describe(forecast: "Forecast", program: Program) -> list[str]:
    command = "built in" if program.argv[:1] in ((), (OWN_PYTHON,)) else shlex.join(program.argv)
    tried = (
        f", tried on {forecast.units:,} {'records' if forecast.stage == 'map' else 'groups'}" if forecast.units else ""
    )
    details = [_HEADLINES[forecast.audit], *forecast.why.splitlines()]
    if forecast.differences:
        for label, rows in (("first ", forecast.differences.dropped), ("second", forecast.differences.invented)):
            details += [f"{label} run: {row.decode(errors='replace')}" for row in rows[:_LISTED_ROWS]]
    return [f"{ROLES[forecast.stage]} ({command}){tried}", *(f"  {line}" for line in details)]
