import atexit
import os
import shutil
import tempfile

import pytest

from tests.airflow.support import DagBench
from tools.airflow_home import AirflowHome

# Importing Airflow reads and writes its home, which must not be the developer's own.
os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="amr-airflow-")
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)


@pytest.fixture(scope="session")
def airflow(tmp_path_factory):
    with AirflowHome(tmp_path_factory.mktemp("airflow")) as home:
        yield home


@pytest.fixture
def dags(tmp_path, airflow):
    with DagBench(tmp_path, airflow) as bench:
        yield bench
