"""amr gc: retention."""

import json
from typing import Annotated

from typer import Option

from airflow_amr.slice.outages import storage_outages
from airflow_amr.slice.settings import Settings
from airflow_amr.slice.slice import Slice


def gc(
    retention_days: Annotated[
        float | None, Option(min=0, help="Use this period instead of the slice's, which is 30 days by default.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be removed, and remove nothing.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Remove the work of dead jobs, and provenance that has expired. Outputs and evidence are never touched."""
    from rich.filesize import decimal

    from airflow_amr.slice.dispatch import printable
    from airflow_amr.slice.retention import collect

    removals = []
    with Slice(Settings.from_environment(retention_days=retention_days), existing=True) as amr, storage_outages():
        for removal in collect(amr, amr.settings.retention_days, dry_run=dry_run):
            removals.append(removal)
            if not as_json:
                print(printable(f"{decimal(removal.bytes):>10}  {removal.url}: {removal.reason}"))
    size = sum(removal.bytes for removal in removals)
    if as_json:
        print(json.dumps({"dry_run": dry_run, "bytes": size, "removed": [each._asdict() for each in removals]}))
    elif removals:
        print(f"{'Would free' if dry_run else 'Freed'} {decimal(size)} in {amr}.")
    else:
        print(f"There is nothing to remove in {amr}.")
