from pathlib import Path

import pytest

from airflow_amr import slice as slices
from tests.provenance.small_blocks import SIZES


@pytest.fixture
def small_blocks(monkeypatch):
    for setting in SIZES:
        monkeypatch.setattr(*setting)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setattr(slices, "_PRELOADED", ("small_blocks", *slices._PRELOADED))
