"""The user's own `mapred` or `hadoop` command."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from airflow_amr.engines.hadoop import conf
from airflow_amr.model.cluster import ClusterSettings
from airflow_amr.model.errors import OutageError, UsageError

_TIMEOUT_SECONDS = 600
_OUTAGE = re.compile(r"ConnectException|ConnectTimeout|SocketTimeout|NoRouteToHost|SafeMode|safe mode|Standby|EOFExc")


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
    raise UsageError(f"Found no command {' or '.join(names)}. Put Hadoop's on PATH, or set the slice's command.")


def _streaming(settings: ClusterSettings, command: Path) -> list[str]:
    if command.name == "mapred":
        return ["streaming"]
    home = Path(os.environ.get("HADOOP_HOME") or command.resolve().parents[1])
    jar = settings.streaming_jar or min(home.glob("share/hadoop/tools/lib/hadoop-streaming-*.jar"), default=None)
    return ["jar", str(Path(jar).absolute())] if jar else ["org.apache.hadoop.streaming.HadoopStreaming"]


def _run(settings: ClusterSettings, argv: list[str], folder: Path) -> None:
    overrides = {
        "HADOOP_CONF_DIR": str(conf.conf_dir(settings)),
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
