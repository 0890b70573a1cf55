import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from airflow_amr.engines.pool import ProcessPool
from airflow_amr.model.errors import OutageError, UsageError
from airflow_amr.model.value import Value
from airflow_amr.storage.filesystems import LOCAL
from tests.bench import REPOSITORY, has_ended


class Wish(Value):
    what: str = ""


def work(wish: Wish, storage, scratch: Path):
    if wish.what == "fail":
        raise UsageError(str(os.getpid()))
    if wish.what == "hang":
        (scratch / "pids.new").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        (scratch / "pids.new").rename(scratch / "pids")
        time.sleep(600)
    return subprocess.Popen(["sleep", "600"]).pid if wish.what == "litter" else os.getpid()


def audit(wish: Wish, storage, scratch: Path):
    return os.getpid()


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    pool = ProcessPool(tmp_path, (), LOCAL)
    yield pool
    pool.close()


def start(pool, function="work", what=""):
    return pool.start(f"tests.engines.test_pool:{function}", Wish(what))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_process_is_used_again_but_a_worker_never_becomes_an_auditor(pool):
    first = start(pool).result(int)
    assert start(pool).result(int) == first
    assert start(pool, "audit").result(int) != first


def test_a_process_that_has_failed_is_not_used_again(pool):
    with pytest.raises(UsageError) as failure:
        start(pool, what="fail").result(int)
    assert start(pool).result(int) != int(str(failure.value))


def test_one_that_died_while_idle_costs_no_attempt(pool):
    os.kill(first := start(pool).result(int), signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(first))
    assert start(pool).result(int) != first


def test_what_a_call_leaves_running_ends_with_it(pool):
    first = start(pool).result(int)
    left = start(pool, what="litter").result(int)
    wait_until(lambda: has_ended(left))
    assert start(pool).result(int) == first


@pytest.mark.parametrize("killed", [False, True])
def test_a_later_call_that_is_cancelled_or_killed_leaves_no_process(pool, killed):
    start(pool).result(int)
    call = start(pool, what="hang")
    wait_until((pool.scratch / "pids").exists)
    pids = [int(word) for word in (pool.scratch / "pids").read_text().split()]
    if killed:
        os.kill(pids[0], signal.SIGKILL)
        with pytest.raises(OutageError, match="killed"):
            call.result(int)
    else:
        call.cancel()
    wait_until(lambda: all(map(has_ended, pids)))
