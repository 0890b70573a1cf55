"""What can be checked of docker/ without an engine."""

import json
import os
import re
import shutil
import subprocess

import pytest

from airflow_amr.provider import CONNECTION_FIELDS
from tests.bench import REPOSITORY
from tools.cluster.servers import SERVERS


def test_the_compose_file_is_valid_and_runs_every_server():
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose 2.23 or later, which conda-forge has")
    command = ["docker-compose", "--file", REPOSITORY / "docker/compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env=os.environ | {"POSTGRES_PASSWORD": "x"}))["services"]
    served = [name for service in services.values() for name in (service.get("command") or [])[4:]]
    assert sorted(served) == sorted(SERVERS)
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", [])] == ["127.0.0.1"]
    connection = json.loads(services["airflow"]["environment"]["AIRFLOW_CONN_AMR_HADOOP"])
    assert connection["extra"].keys() <= CONNECTION_FIELDS.keys()


def test_the_image_copies_what_exists_and_is_not_ignored():
    copied = re.findall(r"^COPY (.+) \S+$", (REPOSITORY / "docker/Dockerfile").read_text(), re.MULTILINE)
    sources = {source for line in copied for source in line.split()}
    admitted = re.findall(r"^!(.+)$", (REPOSITORY / "docker/Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert sources == set(admitted)
    assert all((REPOSITORY / source).exists() for source in sources)
