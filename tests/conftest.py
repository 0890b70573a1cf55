import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from airflow_amr.tracing import Tracer
from tests.bench import Bench

pytest.register_assert_rewrite("tests.engines.contract")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Jobs say `python3` and `amr`, and must get this environment's.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
for name in [name for name in os.environ if name.startswith("AMR_") and not name.startswith("AMR_CLUSTER")]:
    del os.environ[name]


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as bench:
        yield bench


@pytest.fixture
def tracer(bench, monkeypatch):
    monkeypatch.chdir(bench.folder)
    return Tracer(bench.amr, refine_seconds=3600)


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
