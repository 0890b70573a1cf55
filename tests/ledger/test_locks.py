"""A ledger that another process has locked says so, is waited for, and delays no signal."""

import json
import os
import shlex
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.marks import slow
from tools.crashes import COPY


@pytest.mark.parametrize("lock", ["BEGIN IMMEDIATE", *slow("BEGIN EXCLUSIVE", "BEGIN; SELECT * FROM amr_ledger")])
@pytest.mark.parametrize("signalled", [False, True])
def test_a_locked_ledger_is_waited_for_until_a_signal(bench, lock, signalled):
    bench.write("in.txt", "a\t1\n")
    assert bench.amr.key
    command = ["amr", "run", *shlex.split(COPY), "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with closing(sqlite3.connect(bench.home / "ledger.db", isolation_level=None)) as other:
        for statement in lock.split(";"):
            other.execute(statement).fetchall()
        with subprocess.Popen(command, cwd=bench.folder, env=os.environ | {"AMR_HOME": bench.home}, **pipes) as job:
            try:
                assert "is locked by another process" in job.stderr.readline()
                job.terminate() if signalled else other.rollback()
                answer = json.loads(job.communicate(timeout=60)[0])  # the ledger would be waited for five times as long
            finally:
                job.kill()
    assert (job.returncode, answer["published"]) == ((128 + signal.SIGTERM, False) if signalled else (0, True))
