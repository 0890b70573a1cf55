"""Where the cluster keeps its files, and what its hosts are called."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from airflow_amr.storage.filesystems import Storage

REPOSITORY = Path(__file__).parents[2]
NODES = ("node1", "node2", "node3")
STORAGE = Storage({})
"""HDFS as HADOOP_CONF_DIR describes it, for this process's own user."""


def _default_home() -> Path:
    return Path(os.environ.get("AMR_CLUSTER_HOME", REPOSITORY / ".cluster")).resolve()


@dataclass(frozen=True)
class Layout:
    home: Path = field(default_factory=_default_home)
    master: str = field(default_factory=lambda: os.environ.get("AMR_CLUSTER_MASTER", "localhost"))
    """The host of every server but the NodeManagers. Only the containers of docker/ name another."""

    @property
    def conf(self) -> Path:
        return self.home / "conf"

    @property
    def lib(self) -> Path:
        return self.home / "lib"

    @property
    def logs(self) -> Path:
        return self.home / "logs"

    @property
    def data(self) -> Path:
        return self.home / "data"

    @property
    def hadoop(self) -> Path:
        return self.home / "bin" / "hadoop"

    @property
    def java(self) -> Path:
        found = shutil.which("java")
        if not found:
            raise SystemExit("Hadoop needs Java 17, and there is no `java` on PATH.")
        return Path(found).resolve()

    @property
    def java_flags(self) -> list[str]:
        """For every JVM. On one machine, a hosts file that only Java reads gives each node a name of its own."""
        flags = ["-Djava.net.preferIPv4Stack=true", "--add-opens=java.base/java.lang=ALL-UNNAMED"]
        return [*flags, f"-Djdk.net.hosts.file={self.conf}/hosts"] if self.master == "localhost" else flags

    def client_environment(self) -> dict[str, str]:
        return {"PATH": f"{self.hadoop.parent}{os.pathsep}{os.environ['PATH']}", "HADOOP_CONF_DIR": str(self.conf)}
