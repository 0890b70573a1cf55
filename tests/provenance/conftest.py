from pathlib import Path

import pytest

from airflow_amr.slice import slice as slices
from airflow_amr.tracing import Tracer
from tests.provenance.small_blocks import SIZES


@pytest.fixture
def small_blocks(monkeypatch):
    for setting in SIZES:
        monkeypatch.setattr(*setting)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setattr(slices, "_PRELOADED", ("small_blocks", *slices._PRELOADED))


@pytest.fixture
def tracer(bench, monkeypatch):
    monkeypatch.chdir(bench.folder)
    return Tracer(bench.amr, refine_seconds=3600)
