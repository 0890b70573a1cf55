"""The cluster's network namespace, which has only a loopback interface.

Hadoop's shuffle service and ApplicationMasters listen on every interface and take no password, so on the host's
network they would let anyone who can reach it run programs.
"""

import os
import subprocess
from pathlib import Path

from tools.cluster import servers
from tools.cluster.layout import Layout

HOLDER = "network"
"""The name of the process that keeps the namespace alive."""


def create(layout: Layout) -> None:
    if servers.find(layout, HOLDER):
        return
    as_user = ["--user", "--map-current-user", "--keep-caps"] if os.geteuid() else []
    script = "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && echo up && exec sleep infinity >/dev/null 2>&1"
    holder = subprocess.Popen(
        ["unshare", *as_user, "--net", "sh", "-c", script],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    said = holder.stdout.read().strip()
    if said != "up":
        raise SystemExit(f"Cannot make a network namespace ({said}). It needs iproute2, and root or user namespaces.")
    layout.logs.mkdir(exist_ok=True)
    servers.remember(layout, HOLDER, holder.pid)


def is_inside(layout: Layout) -> bool:
    holder = servers.find(layout, HOLDER)
    return bool(holder) and Path(f"/proc/{holder.pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink()


def enter(layout: Layout) -> list[str]:
    """What to put before a command to run it in the namespace."""
    holder = servers.find(layout, HOLDER)
    if not holder:
        raise SystemExit("The cluster is not running. Start it with `make cluster`.")
    if is_inside(layout):
        return []
    as_user = ["--user", "--preserve-credentials"] if os.geteuid() else []
    return ["nsenter", f"--target={holder.pid}", *as_user, "--net"]
