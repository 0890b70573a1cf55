"""Pytest fixtures for tests marked `cluster`, which run under `python -m tools.cluster exec pytest -m cluster`."""

import fcntl
import secrets
from collections.abc import Iterator

import pytest

from tools.cluster import network, servers
from tools.cluster.layout import STORAGE, Layout


@pytest.fixture(scope="module")
def cluster() -> Iterator[Layout]:
    """The running cluster, whole, and for one test module at a time: some kill its nodes, and all fill its cores."""
    layout = Layout()
    if not network.is_inside(layout):
        pytest.skip("needs Hadoop: run `make cluster`, then `python -m tools.cluster exec pytest -m cluster`")
    with (layout.home / "tests.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        servers.start(layout, servers.SERVERS)
        servers.wait_until_ready(layout)
        yield layout


@pytest.fixture(scope="module")
def hdfs_folder(cluster: Layout) -> Iterator[str]:
    """The URL of a new folder on HDFS."""
    url = f"hdfs://{cluster.master}:8020/tmp/test-{secrets.token_hex(4)}"
    STORAGE.make_folder(url)
    yield url
    STORAGE.remove(url)
