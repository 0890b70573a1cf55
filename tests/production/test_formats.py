"""What any release has stored opens in this one, and what a newer one has stored is refused clearly."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from airflow_amr.ledger import tables
from airflow_amr.model.errors import UsageError
from airflow_amr.support.signing import Envelope

SAMPLES = sorted(Path(__file__).with_name("formats").iterdir())


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, bench):
    shutil.copytree(request.param, bench.folder, dirs_exist_ok=True)
    with closing(sqlite3.connect(bench.home / "ledger.db")) as ledger:
        ledger.executescript((bench.folder / "ledger.sql").read_text())
    return bench


def test_a_stored_ledger_opens_whole(sample):
    outcome = sample.last_report()
    assert (outcome.published, outcome.convicted, outcome.dataset.rows) == (True, ["local-1"], 8)
    assert sorted(attempt.verdict.outcome for attempt in outcome.attempts) == ["passed"] * 4 + ["wrong"]
    assert sample.cli("verify", "--ledger", "--key", "auditor.pub").returncode == 0


@pytest.mark.parametrize("stored", ["out", "evidence"])
def test_a_stored_output_and_stored_evidence_verify(sample, stored):
    done = sample.cli("verify", stored, "--key", "auditor.pub")
    assert done.returncode == 0, done.stderr


def test_stored_provenance_traces(sample):
    done = sample.cli("trace", "out", "--match", r"^be\t", "--json")
    assert [found["line"] for found in map(json.loads, done.stdout.splitlines())] == [1, 2]
    assert "2 records in 1 file, as recorded." in done.stderr  # a sample has no programs to confirm it with


def test_a_newer_ledger_is_refused(sample):
    with closing(sqlite3.connect(sample.home / "ledger.db")) as ledger, ledger:
        ledger.execute("update amr_version set version_num = '9999'")
    with pytest.raises(UsageError, match=r"has version 9999.*Upgrade airflow-amr"):
        sample.last_report()


def test_a_newer_manifest_is_refused(sample):
    path = sample.folder / "out/_amr/manifest.json"
    envelope = msgspec.json.decode(path.read_bytes(), type=Envelope)
    newer = re.sub(rb":manifest:\d+", b":manifest:9999", envelope.payload)
    path.write_bytes(msgspec.json.encode(msgspec.structs.replace(envelope, payload=newer)))
    done = sample.cli("trace", "out/part-00000:1")
    assert done.returncode == 2
    assert "newer format" in done.stderr


@pytest.mark.parametrize("sample", SAMPLES[:1], indirect=True)
def test_a_job_that_kept_only_its_side_files_names_is_named_by_a_forward_trace(sample):
    with sample.amr.ledger.writing() as db:
        db.execute(tables.datasets.update().values(metadata_folder=str(sample.folder / "out/_amr")))
    sample.write("mapper.py", "print()\n")
    assert "had a side file named mapper.py" in sample.cli("trace", "mapper.py:1", "--forward").stderr
