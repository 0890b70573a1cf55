"""Starting and stopping the cluster's servers, in the network that this process is in."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from airflow_amr.storage.webhdfs import new_session
from tools.cluster.layout import NODES, STORAGE, Layout

SERVERS = {
    "namenode": "org.apache.hadoop.hdfs.server.namenode.NameNode",
    "datanode": "org.apache.hadoop.hdfs.server.datanode.DataNode",
    "resourcemanager": "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager",
    "history": "org.apache.hadoop.mapreduce.v2.hs.JobHistoryServer",
} | dict.fromkeys(NODES, "org.apache.hadoop.yarn.server.nodemanager.NodeManager")

_SMALL_JVM = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
_START_SECONDS = 300


def remember(layout: Layout, name: str, pid: int) -> None:
    (layout.logs / f"{name}.pid").write_text(f"{pid} {_start_ticks(pid)}")


def find(layout: Layout, name: str) -> psutil.Process | None:
    """The live process that was remembered under `name`, and never a later one with the same id."""
    with suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
        pid, ticks = (layout.logs / f"{name}.pid").read_text().split()
        process = psutil.Process(int(pid))
        if _start_ticks(process.pid) == ticks and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _start_ticks(pid: int) -> str:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]


def start(layout: Layout, names: Iterable[str]) -> None:
    """Start those of the servers that are not running."""
    layout.logs.mkdir(exist_ok=True)
    for name in names:
        if name == "namenode" and not (layout.data / "dfs" / "name").exists():
            _launch(layout, name, "-format", "-nonInteractive").wait()
        if not find(layout, name):
            remember(layout, name, _launch(layout, name).pid)


def stop(layout: Layout, names: Iterable[str]) -> None:
    """Kill servers and their containers at once, as a power cut would."""
    for name in names:
        if server := find(layout, name):
            for process in [server, *server.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        while find(layout, name):
            time.sleep(0.05)


def _launch(layout: Layout, name: str, *arguments: str) -> subprocess.Popen[bytes]:
    classpath = f"{layout.conf / name}:{layout.conf}:{layout.lib}/*"
    environment = {
        # Nodes get this Python without its packages, as real ones have none of ours.
        "PATH": f"{Path(sys.executable).resolve().parent}:{os.defpath}",
        "LANG": "C.UTF-8",
        "JAVA_HOME": str(layout.java.parents[1]),
        "HADOOP_HOME": str(layout.home),
    }
    with (layout.logs / f"{name}.log").open("ab") as log:
        return subprocess.Popen(
            [layout.java, *_SMALL_JVM, *layout.java_flags, "-cp", classpath, SERVERS[name], *arguments],
            cwd=layout.home,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def wait_until_ready(layout: Layout) -> None:
    session = new_session(kerberos=False, verify=True)

    def get(port: int, path: str):
        return session.get(f"http://{layout.master}:{port}/{path}", timeout=10).json()

    def hdfs_takes_writes() -> bool:
        beans = get(9870, "jmx?qry=Hadoop:service=NameNode,name=FSNamesystemState")["beans"]
        return any(bean["FSState"] == "Operational" and bean["NumLiveDataNodes"] for bean in beans)

    _wait(layout, "HDFS", hdfs_takes_writes)
    _wait(layout, "YARN", lambda: get(8088, "ws/v1/cluster/metrics")["clusterMetrics"]["activeNodes"] == len(NODES))
    _wait(layout, "The history server", lambda: get(19888, "ws/v1/history/info"))


def open_to_all_users(layout: Layout) -> None:
    """Let any user submit jobs and make a home."""
    for folder in ("/tmp", "/tmp/staging", "/tmp/staging/history", "/user"):
        STORAGE.make_folder(f"webhdfs://{layout.master}:9870{folder}", 0o1777)


def _wait(layout: Layout, what: str, is_ready: Callable[[], object]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            if is_ready():
                return
        for name in SERVERS:
            if (layout.logs / f"{name}.pid").exists() and not find(layout, name):
                raise SystemExit(f"The server {name} has ended. See {layout.logs / name}.log.")
        time.sleep(0.5)
    raise SystemExit(f"{what} was not ready after {_START_SECONDS} s. See {layout.logs}.")
