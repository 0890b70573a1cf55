"""This machine's Hadoop client: its configuration, the addresses in that, and its `mapred` or `hadoop` command."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from airflow_amr.model.cluster import ClusterSettings
from airflow_amr.model.errors import OutageError, UsageError
from airflow_amr.storage import filesystems
from airflow_amr.storage.hadoop_site import SITES, read_site

_TIMEOUT_SECONDS = 600
# The command's exit code is 1 or 5 whatever went wrong. This is the one place where its text becomes a type.
_OUTAGE = re.compile(r"ConnectException|ConnectTimeout|SocketTimeout|NoRouteToHost|SafeMode|safe mode|Standby|EOFExc")


def write_properties(path: Path, properties: Mapping[str, str]) -> None:
    root = ElementTree.Element("configuration")
    for name, value in properties.items():
        entry = ElementTree.SubElement(root, "property")
        ElementTree.SubElement(entry, "name").text = name
        ElementTree.SubElement(entry, "value").text = value
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8")


def conf_dir(settings: ClusterSettings) -> Path:
    folder = settings.conf_dir or os.environ.get("HADOOP_CONF_DIR")
    if not folder:
        raise UsageError("Set HADOOP_CONF_DIR, or the connection's conf_dir, to the folder that holds core-site.xml.")
    if not Path(folder, SITES[0]).exists():
        raise UsageError(f"{folder} has no core-site.xml. Set HADOOP_CONF_DIR to the cluster's configuration.")
    return Path(folder).absolute()


def load_site(settings: ClusterSettings) -> dict[str, str]:
    """The site's properties, overridden by those of the settings."""
    return read_site(conf_dir(settings), settings.properties)


def default_filesystem(settings: ClusterSettings) -> str:
    """Such as `hdfs://namenode:8020`."""
    site = load_site(settings)
    url = site.get("fs.defaultFS") or site.get("fs.default.name", "file:///")
    if url.startswith("file:") or "://" not in url:
        raise UsageError(
            f"fs.defaultFS in {conf_dir(settings)} is {url}, which nodes cannot share. "
            "Point HADOOP_CONF_DIR at a cluster's configuration, or use the embedded engine."
        )
    return filesystems.split_origin(url)[0]


def home_folder(settings: ClusterSettings) -> str:
    """The HDFS home of this process's user, who publishes."""
    prefix = load_site(settings).get("dfs.user.home.dir.prefix", "/user").rstrip("/")
    return f"{default_filesystem(settings)}{prefix}/{filesystems.login_user()}"


def uses_kerberos(site: Mapping[str, str]) -> bool:
    return site.get("hadoop.security.authentication", "").lower() == "kerberos"


def resource_managers(site: Mapping[str, str]) -> list[str]:
    """The web address of each ResourceManager. With high availability there are several, of which one is active."""
    secure = site.get("yarn.http.policy") == "HTTPS_ONLY"
    scheme, name, port = ("https", "webapp.https.address", 8090) if secure else ("http", "webapp.address", 8088)
    suffixes = [""]
    if site.get("yarn.resourcemanager.ha.enabled", "").lower() == "true":
        suffixes = [f".{manager.strip()}" for manager in site.get("yarn.resourcemanager.ha.rm-ids", "").split(",")]
    return [
        _web_address(
            scheme,
            site.get(f"yarn.resourcemanager.{name}{suffix}", f"0.0.0.0:{port}"),
            site.get(f"yarn.resourcemanager.address{suffix}") or site.get(f"yarn.resourcemanager.hostname{suffix}"),
        )
        for suffix in suffixes
    ]


def history_server(site: Mapping[str, str]) -> str:
    secure = site.get("mapreduce.jobhistory.http.policy") == "HTTPS_ONLY"
    scheme, name, port = ("https", "webapp.https.address", 19890) if secure else ("http", "webapp.address", 19888)
    address = site.get(f"mapreduce.jobhistory.{name}", f"0.0.0.0:{port}")
    return _web_address(scheme, address, site.get("mapreduce.jobhistory.address"))


def _web_address(scheme: str, address: str, rpc_address: str | None) -> str:
    """A server that listens on every interface is reached at the host of its RPC address."""
    host = (rpc_address or "localhost").partition(":")[0]
    return f"{scheme}://{re.sub(r'^0[.]0[.]0[.]0', host, address)}"


def submit_streaming(settings: ClusterSettings, arguments: Sequence[str], folder: Path) -> None:
    command = _command(settings)
    _run(settings, [str(command), *_streaming(settings, command), *arguments, "-background"], folder)


def kill_job(settings: ClusterSettings, job: str, folder: Path) -> None:
    _run(settings, [str(_command(settings)), "job", "-kill", job], folder)


def _command(settings: ClusterSettings) -> Path:
    names = [settings.command] if settings.command else ["hadoop"] if settings.streaming_jar else ["mapred", "hadoop"]
    for name in names:
        if found := shutil.which(name):
            return Path(found).absolute()
    raise UsageError(
        f"Cannot find Hadoop's command {' or '.join(names)}. Put it on PATH, or give its path in the connection's "
        "command field."
    )


def _streaming(settings: ClusterSettings, command: Path) -> list[str]:
    if command.name == "mapred":
        return ["streaming"]
    home = Path(os.environ.get("HADOOP_HOME") or command.resolve().parents[1])
    jar = settings.streaming_jar or min(home.glob("share/hadoop/tools/lib/hadoop-streaming-*.jar"), default=None)
    return ["jar", str(Path(jar).absolute())] if jar else ["org.apache.hadoop.streaming.HadoopStreaming"]


def _run(settings: ClusterSettings, argv: list[str], folder: Path) -> None:
    overrides = {
        "HADOOP_CONF_DIR": str(conf_dir(settings)),
        "HADOOP_CLIENT_OPTS": f"-XX:TieredStopAtLevel=1 {os.environ.get('HADOOP_CLIENT_OPTS', '')}",
        "HADOOP_USER_NAME": settings.user,
        "KRB5CCNAME": settings.ticket_cache,
    }
    environment = os.environ | {name: value for name, value in overrides.items() if value}
    try:
        done = subprocess.run(
            argv,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OutageError(f"{argv[0]} did not finish in {_TIMEOUT_SECONDS} s. Is the cluster running?") from None
    if done.returncode:
        lines = [line for line in done.stdout.splitlines() if not re.search(r"^\s+(at |\.\.\. )| (INFO|WARN) ", line)]
        said = "\n".join(lines[:12])
        raise (OutageError if _OUTAGE.search(said) else UsageError)(
            f"{argv[0]} ended with code {done.returncode}:\n{said}"
        )
