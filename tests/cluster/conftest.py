import secrets

import pytest

from tests.cluster.support import ClusterBench
from tests.engines.gate import Gate
from tools.cluster.fixtures import cluster, hdfs_folder

__all__ = ["cluster", "hdfs_folder"]


@pytest.fixture
def data(hdfs_folder):
    return f"{hdfs_folder}/{secrets.token_hex(4)}"


@pytest.fixture
def bench(tmp_path, data):
    with ClusterBench(tmp_path, data) as bench:
        yield bench


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()
