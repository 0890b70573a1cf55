"""amr check: how a job would be audited and traced, from a trial on a sample."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from airflow_amr.cli.run import read_options, streaming_words
from airflow_amr.model.recipe import OWN_PYTHON, Program
from airflow_amr.model.value import ROLES
from airflow_amr.model.verdict import Policy
from airflow_amr.slice.slice import Slice

if TYPE_CHECKING:
    from airflow_amr.audit.preflight import Forecast

_EXIT_CODES = {"sampled": 0, "whole": 0, "scanned": 0, "none": 0, "unverifiable": 1, "failed": 2}
_HEADLINES = {
    "sampled": "audit: sampled; traces: exact",
    "whole": "audit: whole replay; traces: one span for each task, refined where it can be",
    "scanned": "audit: scanned but not replayed; traces: one span for each task",
    "none": "audit: none; traces: none",
    "unverifiable": "audit: unverifiable, so nothing would be published",
    "failed": "failed",
}
_LISTED_ROWS = 3


def check(
    context: typer.Context,
    args: Annotated[
        list[str], typer.Argument(metavar="HADOOP_STREAMING_ARGS", help="As for amr run, with its options.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")] = False,
) -> None:
    """Try a job on a sample, and say how each stage will be audited and traced. Nothing is published.

    Exits with 0 if the job can be audited, 1 if a stage would be unverifiable, and 2 for bad usage or a failed program.
    """
    from airflow_amr.planning.dialect import parse
    from airflow_amr.slice.check import check_job
    from airflow_amr.slice.dispatch import printable

    assert context.parent
    given = context.parent.command.commands["run"].make_context("check", args, context.parent).params  # type: ignore[attr-defined]
    settings, policy, drill = read_options(given)
    with Slice(settings, existing=True) as amr:
        request = parse(
            amr.storage,
            streaming_words(given),
            files_base=str(Path.cwd()),
            data_base=amr.working_folder,
            default_system=amr.default_filesystem,
        )
        found = check_job(amr, request, policy, overwrite=given["overwrite"], drill=drill)
        forecasts = [_under(policy, each) for each in found]
        place = f"The job was checked against {amr}{'' if amr.has_ledger else ', where no job has run yet'}."
    if as_json:
        fields = ("stage", "audit", "exact", "why", "units")
        stages = [{name: getattr(each, name) for name in fields} for each in forecasts]
        print(json.dumps({"stages": stages, "warnings": request.warnings}))
    else:
        lines = [f"Warning: {warning}" for warning in request.warnings]
        lines += [line for each in forecasts for line in _describe(each, request.recipe.program(each.stage))]
        print("\n".join(map(printable, [*lines, place])))
    raise typer.Exit(max(_EXIT_CODES[each.audit] for each in forecasts))


def _under(policy: Policy | None, forecast: "Forecast") -> "Forecast":
    """Trials are confined and sampled whatever the policy. This is what they mean for a run that has another."""

    def instead(audit: str, why: str) -> "Forecast":
        return replace(forecast, audit=audit, why=why, differences=None)

    if forecast.audit == "failed":
        return forecast
    if policy is None:
        return instead("none", "The output would be marked unaudited.")
    if policy.mode(forecast.stage) == "off":
        return instead("scanned", "That rules out no wrong computation.")
    if policy.mode(forecast.stage) == "unconfined" and not forecast.differences:
        untried = " A trial is always confined, so this one did not finish, and later stages were not tried."
        return instead("whole", "Unconfined replays are never partial." + untried * (forecast.audit == "unverifiable"))
    return forecast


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
