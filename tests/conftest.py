import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import sqlalchemy as sa
from hypothesis import settings

from airflow_amr.tracing import Tracer
from tests.bench import Bench
from tests.dag_bench import DagBench
from tools import postgres
from tools.airflow_home import AirflowHome

pytest.register_assert_rewrite("tests.engines.contract")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Jobs say `python3` and `amr`, and must get this environment's.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
for name in [name for name in os.environ if name.startswith("AMR_") and not name.startswith("AMR_CLUSTER")]:
    del os.environ[name]
# Importing Airflow reads and writes its home, which must not be the developer's own.
os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="amr-airflow-")
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as bench:
        yield bench


@pytest.fixture
def tracer(bench, monkeypatch):
    monkeypatch.chdir(bench.folder)
    return Tracer(bench.amr, refine_seconds=3600)


@pytest.fixture(scope="session")
def airflow(tmp_path_factory):
    with AirflowHome(tmp_path_factory.mktemp("airflow")) as home:
        yield home


@pytest.fixture
def dags(tmp_path, airflow):
    with DagBench(tmp_path, airflow) as bench:
        yield bench


@pytest.fixture
def postgres_url():
    if not (programs := postgres.find_programs()):
        pytest.skip("PostgreSQL is not installed")
    with postgres.server(programs) as server:
        fields = (server[name] for name in ("login", "password", "host", "port", "schema"))
        yield sa.URL.create("postgresql+psycopg", *fields).render_as_string(hide_password=False)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


def _refuse_skip(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report
