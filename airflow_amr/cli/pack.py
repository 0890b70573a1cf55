"""`amr pack`."""

from pathlib import Path
from typing import Annotated

import typer

from airflow_amr.model.errors import UsageError


def pack(
    archive: Annotated[Path, typer.Argument(dir_okay=False, help="The tar file to write.")] = Path("amr-pack.tar"),
    include: Annotated[
        list[str] | None, typer.Option(metavar="PACKAGE", help="Also pack this installed package and what it requires.")
    ] = None,
) -> None:
    """Build the runtime's archive for cluster nodes that are like this machine.

    Jobs build and ship one by themselves. Build your own, and name it as the slice's `pack`, to add packages or when
    the nodes have another system or Python version than Airflow's machine.
    """
    from airflow_amr.engines.hadoop.pack import own_label, write_pack

    packages = tuple(include or ())
    label = own_label(packages)
    try:
        with archive.open("wb") as target:
            write_pack(target, packages)
    except OSError as error:
        raise UsageError(f"Cannot write {archive}: {error}") from error
    typer.echo(f"Wrote {archive} ({archive.stat().st_size >> 20} MB) for {label.python} on {label.platform}.")
