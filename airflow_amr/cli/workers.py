"""amr workers: each worker's standing, the outputs that hold its work, and its quarantine and release."""

import getpass
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

import typer
from msgspec.structs import asdict
from typer import Option

from airflow_amr.model.errors import UsageError
from airflow_amr.model.wording import STANDING_WORDS, printable
from airflow_amr.slice import Settings, Slice

workers = typer.Typer(invoke_without_command=True)
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Name = Annotated[str, typer.Argument(help="The worker's name, as `amr workers` lists it.")]
By = Annotated[str | None, Option(help="Who decided. By default, you.")]
_LISTED_DATASETS = 10


@workers.callback()
def list_workers(context: typer.Context, as_json: AsJson = False) -> None:
    """List each worker as trusted, suspect or quarantined, with the outputs that hold untrusted workers' work."""
    if context.invoked_subcommand is not None:
        return
    with Slice(Settings.from_environment(), existing=True) as amr:
        found = _gather(amr, None)
    _print(found if as_json else None, _table(amr, found))


@workers.command()
def show(name: Name, as_json: AsJson = False) -> None:
    """Show one worker's history, the evidence against it, and every output that holds its work."""
    with Slice(Settings.from_environment(), existing=True) as amr:
        if not (found := _gather(amr, name)):
            raise UsageError(f"No worker named {name} is known in {amr}. `amr workers` lists those that are.")
    _print(found[0] if as_json else None, _details(found[0], None))


@workers.command()
def quarantine(
    name: Name,
    reason: Annotated[str, Option("--reason", "--why", help="Why it must get no tasks.")],
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Give a worker no more tasks until it is released. The ledger records who decided, and why."""
    _change_standing(name, by, reason, as_json, release=False)


@workers.command()
def release(
    name: Name,
    reason: Annotated[str, Option("--reason", "--why", help="Why it can be trusted again.")] = "no reason was given",
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Trust a quarantined or suspect worker again. The ledger records who decided, and why."""
    _change_standing(name, by, reason, as_json, release=True)


def _change_standing(name: str, by: str | None, reason: str, as_json: bool, *, release: bool) -> None:
    from airflow_amr.history import standing

    change, verb = (standing.release, "released") if release else (standing.quarantine, "quarantined")
    who = getpass.getuser() if by is None else by
    with Slice(Settings.from_environment(), existing=True) as amr:
        change(amr, name, who, reason)
        _print(_gather(amr, name)[0] if as_json else None, [f"{who} {verb} {name}: {reason}"])


def _print(for_programs: object, for_people: Iterable[str]) -> None:
    print("\n".join(map(printable, for_people)) if for_programs is None else json.dumps(for_programs))


def _gather(amr: Slice, name: str | None) -> list[dict[str, Any]]:
    from airflow_amr.driver.recovery import catch_up
    from airflow_amr.ledger import datasets
    from airflow_amr.ledger.workers import events, everyone, evidence

    catch_up(amr)
    found = []
    with amr.ledger.reading() as db:
        for worker in (each for each in everyone(db) if name in (None, each.name)):
            affected = datasets.affected_by(db, worker.name) if name or worker.standing != "trusted" else []
            details = {
                "since": worker.since and _time(worker.since),
                "history": [asdict(event) | {"time": _time(event.time)} for event in events(db, worker.name)],
                "evidence": evidence(db, worker.name),
                "datasets": [
                    {"output": each.dataset.output, "job": each.dataset.job_id, "direct": each.direct}
                    | {"replaced": each.dataset.replaced is not None}
                    for each in affected
                ],
            }
            found.append(asdict(worker) | details)
    return found


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _table(amr: Slice, found: list[dict[str, Any]]) -> Iterator[str]:
    if not found:
        yield f"No worker has run a task for a job that uses {amr}. Drills do not count."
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
    yield f"This list covers the jobs that use {amr}. Drills do not count."


def _details(worker: dict[str, Any], most_datasets: int | None) -> Iterator[str]:
    yield f"{worker['name']}: {worker['standing']}. {STANDING_WORDS.get(worker['standing'], '')}".rstrip()
    for event in worker["history"]:
        yield f"  {event['time']}  {event['standing']}, by {event['actor']}: {event['reason']}"
    yield from (f"  Evidence: {url}" for url in worker["evidence"])
    for dataset in (listed := worker["datasets"][:most_datasets]):
        kind = "Holds its work" if dataset["direct"] else "Made from its work"
        yield f"  {kind}: {dataset['output']} (job {dataset['job']}{', since replaced' * dataset['replaced']})"
    if more := len(worker["datasets"]) - len(listed):
        yield f"  ... and {more:,} more outputs: see `amr workers show {worker['name']}`"
