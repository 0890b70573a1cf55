"""Jobs on a cluster where something goes wrong."""

import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from airflow_amr.driver.loop import finish, stop
from airflow_amr.driver.report import report
from airflow_amr.model.errors import AuditError, OutageError, ProgramError, UsageError
from tests.bench import MAPPER, REDUCER, count_words, prose
from tests.cluster.support import MAP_ONLY, MAP_REDUCE, ClusterBench, master_host
from tests.engines.gate import wait_for
from tools.cluster import servers
from tools.cluster.layout import NODES

pytestmark = pytest.mark.cluster

TEXT = prose(300)
WORDS = sorted(f"{word}\t1".encode() for word in TEXT.split())


@pytest.fixture
def kill_node(cluster):
    yield lambda node: servers.stop(cluster, [node])
    servers.start(cluster, NODES)
    servers.wait_until_ready(cluster)


def start(bench, mapper, *properties, programs=MAP_ONLY):
    bench.put(TEXT)
    bench.write("mapper.py", mapper)
    return bench.start(bench.command(programs, properties=properties))


def test_a_node_killed_mid_job_costs_no_correctness_even_with_the_master_on_it(bench, gate, kill_node):
    bench.write("reducer.py", REDUCER)
    job_id = start(bench, gate.before(MAPPER), "mapreduce.job.maps=3", programs=MAP_REDUCE)
    wait_for(lambda: len(gate.waiting()) == 3)
    victim = master_host(bench.applications()[0])
    kill_node(victim)
    gate.open()
    finish(bench.amr, job_id)
    passed = [attempt.worker for attempt in report(bench.amr, job_id).attempts if attempt.state == "passed"]
    assert (len(passed), victim in passed) == (5, False)
    assert (bench.lines(), bench.standings(), len(bench.applications())) == (count_words(TEXT), {}, 1)


def test_a_job_whose_last_host_dies_fails_and_says_so(bench, gate, kill_node):
    bench.quarantine("node1", "node2")
    job_id = start(bench, gate.before(MAPPER))
    kill_node("node3")
    with pytest.raises(AuditError, match=r"No worker is left.*in quarantine: node1, node2"):
        finish(bench.amr, job_id)
    assert "No host is left" in report(bench.amr, job_id).attempts[0].reason
    wait_for(lambda: [application["state"] for application in bench.applications()] == ["KILLED"])


def test_two_jobs_whose_masters_fill_the_last_host_both_finish(bench, data):
    bench.quarantine("node1", "node2")
    with ClusterBench(bench.folder, f"{data}/other") as other, ThreadPoolExecutor() as threads:
        bench.write("mapper.py", MAPPER)
        for each in (bench, other):
            each.put(TEXT)
        list(threads.map(lambda each: each.run(each.command(MAP_ONLY)), (bench, other)))
    assert bench.lines() == other.lines() == WORDS


def test_with_every_host_quarantined_nothing_is_submitted(bench):
    bench.quarantine(*NODES)
    with pytest.raises(AuditError, match="No worker is left"):
        start(bench, MAPPER)
    assert bench.applications() == []


def test_a_bug_in_a_mapper_is_shown_and_blacklists_no_host(bench):
    bench.quarantine("node1")  # From here on, one container that fails would cost its host.
    once = [f"mapreduce.{stage}.maxattempts=1" for stage in ("map", "reduce")]
    job_id = start(bench, "raise ValueError('an ordinary bug')", *once, "mapreduce.job.maps=4")
    with pytest.raises(ProgramError, match="ValueError: an ordinary bug"):
        finish(bench.amr, job_id)
    failed = [attempt for attempt in report(bench.amr, job_id).attempts if attempt.state == "failed"]
    assert failed
    assert {attempt.worker for attempt in failed} <= {"node2", "node3"}
    assert "lost" not in [attempt.state for attempt in report(bench.amr, job_id).attempts]
    assert bench.standings() == {"node1": "quarantined"}


def test_a_node_without_python_says_so(tmp_path, data):
    with ClusterBench(tmp_path, data, cluster={"python": "python2.99"}) as bench:
        job_id = start(bench, MAPPER, "mapreduce.job.maps=1")

        def lost():
            finish(bench.amr, job_id, detach=True)
            return [attempt for attempt in report(bench.amr, job_id).attempts if attempt.state == "lost"]

        attempt = wait_for(lost)[0]
        stop(bench.amr, job_id)
    assert attempt.worker in NODES
    assert "python2.99: not found" in attempt.reason


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("mapreduce.job.queuename=nowhere", "unknown queue: nowhere"),
        ("mapreduce.map.memory.mb=9999", "2048 MB at most"),
    ],
)
def test_a_job_that_the_cluster_cannot_take_is_refused(bench, definition, message):
    with pytest.raises(UsageError, match=message):
        start(bench, MAPPER, definition)


def test_a_dead_resource_manager_is_an_outage(tmp_path, data):
    properties = {"yarn.resourcemanager.webapp.address": "localhost:8089"}
    with (
        ClusterBench(tmp_path, data, cluster={"properties": properties}) as bench,
        pytest.raises(OutageError, match=r"Cannot reach the ResourceManager.*8089"),
    ):
        start(bench, MAPPER)


def test_ending_the_command_ends_its_application(bench, gate):
    bench.put(TEXT)
    bench.write("mapper.py", gate.before(MAPPER))
    command = ["amr", "run", "--engine", "hadoop", *shlex.split(bench.command(MAP_ONLY))]
    with subprocess.Popen(command, cwd=bench.folder, env=os.environ | {"AMR_HOME": str(bench.home)}) as process:
        try:
            mappers = wait_for(gate.waiting).values()
        finally:
            process.terminate()
    wait_for(lambda: [application["state"] for application in bench.applications()] == ["KILLED"])
    wait_for(lambda: not any(map(psutil.pid_exists, mappers)))
