"""The amr command, and its two smallest subcommands. Each imports what it needs when it runs, so all start quickly."""

import atexit
import json
import os
import sys
from gc import freeze, set_threshold
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from airflow_amr.cli.key import key
from airflow_amr.cli.run import check, run
from airflow_amr.cli.trace import lineage, trace
from airflow_amr.cli.verify import verify
from airflow_amr.cli.workers import workers
from airflow_amr.model.errors import AmrError, AuditError, UsageError
from airflow_amr.slice import Settings, Slice
from airflow_amr.storage.filesystems import storage_outages


def gc(
    retention_days: Annotated[
        float | None, Option(min=0, help="The retention period. By default, AMR_RETENTION_DAYS or 30.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be removed, and remove nothing.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Free the space taken by files that no job or trace needs any more.

    It removes the work files of jobs that will never publish, and the trace data of outputs that are gone. Blocked
    jobs, and the programs that traces run again, are kept for the retention period. Published outputs and evidence are
    never touched.
    """
    from rich.filesize import decimal

    from airflow_amr.history.retention import collect
    from airflow_amr.model.wording import printable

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
        print(f"{'Would free' if dry_run else 'Freed'} {decimal(size)} from the jobs that use {amr}.")
    else:
        print(f"There is nothing to remove for the jobs that use {amr}.")


def pack(
    archive: Annotated[Path, typer.Argument(dir_okay=False, help="The tar file to write.")] = Path("amr-pack.tar"),
    include: Annotated[
        list[str] | None, typer.Option(metavar="PACKAGE", help="Also pack this installed package and what it requires.")
    ] = None,
) -> None:
    """Build the archive of Python code that a cluster's nodes need to run tasks.

    Jobs build and ship one by themselves. Build your own to add packages, or if the nodes have another system or Python
    version than Airflow's machine: run this on a machine like the nodes, and put the file's path in the connection's
    `pack` field.
    """
    from airflow_amr.engines.hadoop.pack import own_pack_info, write_pack

    packages = tuple(include or ())
    info = own_pack_info(packages)
    try:
        with archive.open("wb") as target:
            write_pack(target, packages)
    except OSError as error:
        raise UsageError(f"Cannot write {archive}: {error}") from error
    typer.echo(f"Wrote {archive} ({archive.stat().st_size >> 20} MB) for {info.python} on {info.platform}.")


app = typer.Typer(
    help="Run Hadoop Streaming jobs, audit every task, and trace every output line.\n\n"
    "The signing key and the ledger (the database of jobs, verdicts and workers) are kept in a home folder. That is "
    "AMR_HOME, or else the folder amr in Airflow's home.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
)
app.command(context_settings={"ignore_unknown_options": True})(run)
app.command()(trace)
app.command()(lineage)
app.command()(verify)
app.add_typer(workers, name="workers")
app.add_typer(key, name="key")
app.command(context_settings={"ignore_unknown_options": True})(check)
app.command()(gc)
app.command()(pack)


def main() -> None:
    # Collecting the libraries' objects, as they load and again at exit, would take a fifth of a small job's time.
    set_threshold(500_000)
    atexit.register(freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        with storage_outages():
            app()
    except AmrError as error:
        print(f"amr: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, AuditError) else 2)
