"""amr lineage: the jobs and datasets of a DAG run, or those behind an output."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from airflow_amr.model.errors import UsageError
from airflow_amr.slice.outages import storage_outages
from airflow_amr.slice.settings import Settings
from airflow_amr.slice.slice import Slice

if TYPE_CHECKING:
    from airflow_amr.slice.lineage import Step

_LISTED_INPUTS = 10


def lineage(
    subject: Annotated[str, Argument(metavar="DAG_ID|OUTPUT", help="A DAG's id, or a published output folder.")],
    run_id: Annotated[str | None, Argument(help="By default, the DAG's latest run that submitted a job.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the jobs of a DAG run, or all those behind an output, with what each read and wrote."""
    from airflow_amr.slice.dispatch import printable
    from airflow_amr.slice.swap import catch_up

    with Slice(Settings.from_environment(), existing=True) as amr:
        catch_up(amr)
        steps = _find(amr, subject, run_id)
    if as_json:
        print(msgspec.json.encode({"jobs": steps}).decode())
    else:
        print("\n\n".join("\n".join(map(printable, _describe(step))) for step in steps))


def _find(amr: Slice, subject: str, run_id: str | None) -> list["Step"]:
    from airflow_amr.ledger import datasets
    from airflow_amr.slice.lineage import behind, latest_run, of_run
    from airflow_amr.storage.datasets import find_dataset
    from airflow_amr.storage.links import real_url

    with amr.ledger.reading() as db:
        if latest := latest_run(db, subject):
            if steps := of_run(db, subject, run_id or latest):
                return steps
            raise UsageError(f"No job was submitted in run {run_id} of {subject}. Its latest run is {latest}.")
        url = real_url(amr.locate(subject, amr.working_folder))
        with storage_outages():
            found = find_dataset(amr.storage, url)  # it may have been moved or copied there
        dataset = datasets.get(db, found.digest) if found else datasets.current_at(db, url)
        if dataset and not run_id:
            return behind(db, dataset)
    raise UsageError(f"This slice has no DAG and no published output named {subject}. Check the name, and AMR_HOME.")


def _describe(step: "Step") -> Iterator[str]:
    owner = f", task {step.dag_id}.{step.task_id} of {step.run_id}" if step.dag_id else ""
    yield f"{step.name}: {step.state} (job {step.job}{owner})"
    for verb, sources in (("read ", step.inputs), ("given", step.side_files)):
        for source in sources[:_LISTED_INPUTS]:
            origin = f" (dataset {source.dataset[:12]}{', since replaced' * source.replaced})" if source.dataset else ""
            yield f"  {verb}  {source.url}{origin}"
        if (more := len(sources) - _LISTED_INPUTS) > 0:
            yield f"  {verb}  {more:,} more, which --json lists"
    if made := step.dataset:
        level = made.accountability
        audit = "unaudited" if level is None else f"accountability {level}" if level else "scanned only"
        facts = f"dataset {made.digest[:12]}, {made.rows:,} rows, {audit}{', since replaced' * bool(made.replaced)}"
        yield f"  wrote  {step.output} ({facts})"
    else:
        yield f"  has published nothing at {step.output}"
