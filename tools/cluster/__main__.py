"""A real Hadoop on one machine: HDFS, YARN with three nodes, and the history server.

Its files are in .cluster/, or in $AMR_CLUSTER_HOME.
"""

import os
import subprocess
import sys
import time

import typer

from tools.cluster import network, servers
from tools.cluster.install import install
from tools.cluster.layout import REPOSITORY, Layout

app = typer.Typer(help=__doc__, add_completion=False)


@app.command()
def jars() -> None:
    """Resolve the jars and print the `hadoop` command, which also serves as Hadoop's local runner."""
    layout = Layout()
    install(layout)
    print(layout.hadoop)


@app.command()
def up() -> None:
    """Start whatever is not running, in a network namespace of its own."""
    layout = Layout()
    install(layout)
    network.create(layout)
    inside = [*network.enter(layout), sys.executable, "-m", "tools.cluster", "serve", "--detach", *servers.SERVERS]
    if subprocess.run(inside, cwd=REPOSITORY).returncode:
        raise typer.Exit(1)
    print("Hadoop is up in a network namespace of its own. Run commands there with `python -m tools.cluster exec`.")


@app.command()
def down() -> None:
    """Stop the servers. What HDFS holds stays for the next `up`."""
    servers.stop(Layout(), [*servers.SERVERS, network.HOLDER])


@app.command("exec", context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def run_inside(command: list[str]) -> None:
    """Run a command in the cluster's network, with `hadoop` on PATH and HADOOP_CONF_DIR set."""
    layout = Layout()
    command = [*network.enter(layout), *command]
    os.execvpe(command[0], command, os.environ | layout.client_environment())


@app.command(hidden=True)
def serve(names: list[str], detach: bool = False) -> None:
    """Run servers in this process's own network: the namespace, or a container of docker/."""
    layout = Layout()
    servers.start(layout, names)
    if "namenode" in names:
        servers.wait_until_ready(layout)
        servers.open_to_all_users(layout)
    while not detach:
        if ended := [name for name in names if not servers.find(layout, name)]:
            raise SystemExit(f"The server {ended[0]} has ended. See {layout.logs}.")
        time.sleep(5)


app()
