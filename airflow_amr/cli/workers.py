"""amr workers: how workers stand, what they have touched, and their quarantine and release."""

import getpass
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
import typer
from typer import Option

from airflow_amr.model.errors import UsageError
from airflow_amr.slice import Settings, Slice

workers = typer.Typer(invoke_without_command=True)
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
_LISTED_DATASETS = 10


@workers.callback()
def list_workers(context: typer.Context, as_json: AsJson = False) -> None:
    """List workers' standing, and the datasets that suspects and quarantined workers have touched."""
    if context.invoked_subcommand is not None:
        return
    with Slice(Settings.from_environment(), existing=True) as amr:
        found = _gather(amr, None)
    _print(found if as_json else None, _table(amr, found))


@workers.command()
def show(name: str, as_json: AsJson = False) -> None:
    """Show one worker's history, the evidence against it, and every dataset that it has touched."""
    with Slice(Settings.from_environment(), existing=True) as amr:
        if not (found := _gather(amr, name)):
            raise UsageError(f"There is no worker named {name} in {amr}. `amr workers` lists them.")
    _print(found[0] if as_json else None, _details(found[0], None))


@workers.command()
def quarantine(
    name: str,
    reason: Annotated[str, Option("--reason", "--why", help="Why it must get no tasks.")],
    by: Annotated[str | None, Option(help="Who decided. By default, you.")] = None,
    as_json: AsJson = False,
) -> None:
    """Give a worker no more tasks until it is released. This is recorded with who and why."""
    from airflow_amr.history import standing

    who = getpass.getuser() if by is None else by
    with Slice(Settings.from_environment(), existing=True) as amr:
        standing.quarantine(amr, name, who, reason)
        _print(_gather(amr, name)[0] if as_json else None, iter([f"{who} quarantined {name}: {reason}"]))


@workers.command()
def release(
    name: str,
    reason: Annotated[str, Option("--reason", "--why", help="Why it can be trusted again.")] = "no reason was given",
    by: Annotated[str | None, Option(help="Who decided. By default, you.")] = None,
    as_json: AsJson = False,
) -> None:
    """Trust a quarantined or suspect worker again. The release is recorded with who and why."""
    from airflow_amr.history import standing

    who = getpass.getuser() if by is None else by
    with Slice(Settings.from_environment(), existing=True) as amr:
        standing.release(amr, name, who, reason)
        _print(_gather(amr, name)[0] if as_json else None, iter([f"{who} released {name}: {reason}"]))


def _print(for_programs: object, for_people: Iterator[str]) -> None:
    from airflow_amr.model.wording import printable

    print("\n".join(map(printable, for_people)) if for_programs is None else json.dumps(for_programs))


def _gather(amr: Slice, name: str | None) -> list[dict[str, Any]]:
    from airflow_amr.driver.recovery import catch_up
    from airflow_amr.history import standing

    catch_up(amr)
    found = []
    for worker in (each for each in standing.workers_of(amr) if name in (None, each.name)):
        touched = standing.affected(amr, worker.name) if name or worker.standing != "trusted" else []
        history = standing.history(amr, worker.name)
        details = {
            "since": worker.since and _time(worker.since),
            "history": [msgspec.structs.asdict(event) | {"time": _time(event.time)} for event in history],
            "evidence": standing.evidence_against(amr, worker.name),
            "datasets": [
                {"output": each.dataset.output, "job": each.dataset.job_id, "direct": each.direct}
                | {"replaced": each.dataset.replaced is not None}
                for each in touched
            ],
        }
        found.append(msgspec.structs.asdict(worker) | details)
    return found


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _table(amr: Slice, found: list[dict[str, Any]]) -> Iterator[str]:
    if not found:
        yield f"No worker has run a task in {amr}, outside a drill."
        return
    width = max(len("worker"), *(len(each["name"]) for each in found))
    yield f"{'worker':{width}}  standing     attempts  wrong"
    yield from (
        f"{each['name']:{width}}  {each['standing']:11}  {each['attempts']:8,}  {each['wrong']:5,}" for each in found
    )
    for worker in (each for each in found if each["standing"] != "trusted"):
        yield ""
        yield from _details(worker, _LISTED_DATASETS)
    yield ""
    yield f"These are the workers of {amr}."


def _details(worker: dict[str, Any], most_datasets: int | None) -> Iterator[str]:
    yield f"{worker['name']}: {worker['standing']}"
    for event in worker["history"]:
        yield f"  {event['time']}  {event['standing']}, by {event['actor']}: {event['reason']}"
    yield from (f"  evidence  {url}" for url in worker["evidence"])
    for dataset in (listed := worker["datasets"][:most_datasets]):
        kind, note = "touched " if dataset["direct"] else "derived ", ", since replaced" * dataset["replaced"]
        yield f"  {kind}  {dataset['output']} (job {dataset['job']}{note})"
    if more := len(worker["datasets"]) - len(listed):
        yield f"  ... and {more:,} more datasets: see `amr workers show {worker['name']}`"
