"""Deferred tasks on a real scheduler and triggerer, whose jobs run on YARN."""

import json

import pytest

from tests.bench import MAPPER, prose
from tests.dag_bench import write_dag
from tools.airflow_home import AirflowHome

pytestmark = [pytest.mark.cluster, pytest.mark.servers]

TEXT = prose(2000, vocabulary=500)
TASKS = """
    audited_job(
        "count", streaming_args="{{ params.command }}", amr_conn_id="{{ params.slice }}", deferrable=True,
        poll_interval=0.5,
    )
"""


@pytest.fixture(scope="module")
def airflow(cluster, tmp_path_factory):
    with AirflowHome(tmp_path_factory.mktemp("airflow")) as home:
        home.dag_id = write_dag(home, home.folder, TASKS)
        yield home.start()


def trigger(airflow, bench, mapper):
    bench.put(TEXT)
    extra = {"engine": "hadoop", "home": str(bench.home), "root": bench.amr.root}
    airflow.rest("POST", "connections", {"connection_id": bench.tag, "conn_type": "amr", "extra": json.dumps(extra)})
    programs = f"-mapper 'python3 mapper.py' -files {bench.write('mapper.py', mapper)} -numReduceTasks 0"
    command = bench.command(f"-cmdenv API_TOKEN=hunter2 {programs}", properties=["mapreduce.job.maps=1"])
    return airflow.trigger(airflow.dag_id, {"slice": bench.tag, "command": command})


def wait_until_deferred(airflow, run_id, task, gate):
    airflow.wait(airflow.dag_id, run_id, task, ["deferred"])
    airflow.wait_until(gate.waiting, "the mapper to start")


def test_marking_a_deferred_job_failed_ends_its_application(airflow, bench, gate):
    run_id = trigger(airflow, bench, gate.before(MAPPER))
    wait_until_deferred(airflow, run_id, "count.job", gate)
    airflow.mark(airflow.dag_id, run_id, "count.job", "failed")
    airflow.wait_until(lambda: bench.applications()[0]["state"] == "KILLED", "the application to be killed")
    assert bench.last_report().record.state == "failed"


def test_a_deferred_job_that_is_cleared_ends_as_one_published_job(airflow, bench, gate):
    bench.quarantine("node1")  # From here on, it is the triggerer that gives a container its credentials.
    run_id = trigger(airflow, bench, gate.before(MAPPER))
    wait_until_deferred(airflow, run_id, "count.job", gate)
    airflow.clear(airflow.dag_id, run_id, "count.job")
    airflow.wait(airflow.dag_id, run_id, "count.job", ["deferred"])
    gate.open()
    assert airflow.wait(airflow.dag_id, run_id).states["count.audit"] == "success"
    assert bench.lines() == sorted(f"{word}\t1".encode() for word in TEXT.split())
    assert [each["finalStatus"] for each in bench.applications()] in (["KILLED", "SUCCEEDED"], ["SUCCEEDED"])
