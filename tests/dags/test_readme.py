"""The README's examples, as written."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.bench import REPOSITORY, count_words
from tools.airflow_home import AirflowHome

README = (REPOSITORY / "README.md").read_text()
EXAMPLE = REPOSITORY / "dags/word_count"


def lines_in(output):
    return sorted(line for part in Path(output).glob("part-*") for line in part.read_bytes().splitlines())


@pytest.mark.slow
def test_its_dag_publishes_the_days_counts(tmp_path):
    with AirflowHome(tmp_path) as home:
        shutil.copytree(EXAMPLE, home.dags, dirs_exist_ok=True)
        (home.dags / "nightly_counts.py").write_text(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1])
        shutil.copytree(EXAMPLE, home.amr_home / "logs/2026-02-03")
        run = home.test("nightly_counts", logical_date="2026-02-03T00:00:00+00:00")
    assert run.states == dict.fromkeys(("count", "audit", "report"), "success"), run.log
    assert lines_in(run.returned("audit")) == count_words((EXAMPLE / "sample.txt").read_text())


def test_its_commands_run_trace_and_verify(tmp_path):
    (script,) = re.findall(r"```sh\n(cd .*?)```", README, re.DOTALL)
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    printed = subprocess.check_output(["sh", "-ec", script], cwd=REPOSITORY, env=environment, text=True)
    assert lines_in(tmp_path / "amr-counts") == count_words((EXAMPLE / "sample.txt").read_text())
    assert f"{EXAMPLE}/sample.txt:" in printed
    assert "amr-counts verifies" in printed
