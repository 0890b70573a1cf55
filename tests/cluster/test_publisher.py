"""A slice that reaches HDFS through WebHDFS as one user, and submits as another."""

import time

import pytest

from airflow_amr.model.manifest import Owner
from airflow_amr.slice.loop import finish, run_tasks
from airflow_amr.slice.report import report
from airflow_amr.storage import filesystems
from tests.cluster.support import MAP_REDUCE, ClusterBench, ask, wait_for
from tests.support import MAPPER, REDUCER, count_words, prose

pytestmark = pytest.mark.cluster

TEXT = prose(300)
TIMEOUT_SECONDS = 12


def storage_as(user):
    return {"webhdfs": {"endpoints": ["http://localhost:9870"], "serves": "hdfs://localhost:8020", "user": user}}


def test_a_retry_reattaches_to_a_long_silent_wave_and_publishes_out_of_the_workers_reach(tmp_path, hdfs_folder, gate):
    filesystems.make_folder(hdfs_folder, 0o1777)
    root = f"{hdfs_folder}/amr"
    timeouts = {
        "mapreduce.task.timeout": str(TIMEOUT_SECONDS * 1000),
        "mapreduce.task.timeout.check-interval-ms": "500",
    }
    settings = {
        "root": root,
        "storage": storage_as("publisher"),
        "cluster": {"user": "submitter", "properties": timeouts},
    }
    owner = Owner(dag_id="dag", task_id="count", run_id="run")
    with ClusterBench(tmp_path, f"{hdfs_folder}/data", **settings) as first:
        first.put(TEXT)
        first.word_count("", gate.before(MAPPER), REDUCER)
        command = first.command(MAP_REDUCE)
        job_id = first.submit(command, owner=owner)
        assert not run_tasks(first.amr, job_id, detach=True)
    wait_for(gate.waiting)
    time.sleep(TIMEOUT_SECONDS + 2)

    with ClusterBench(tmp_path, first.data, **settings) as retry:
        assert retry.submit(command, owner=owner) == job_id
        gate.open()
        finish(retry.amr, job_id)
        attempts = report(retry.amr, job_id).attempts
    assert [(attempt.state, attempt.verdict.trust) for attempt in attempts] == [("passed", "hostile-workers")] * 4
    assert first.lines() == count_words(TEXT)
    assert filesystems.list_names(f"{root}/work") == []

    maps, reduces = first.applications()
    assert (maps["user"], reduces["user"]) == ("submitter", "submitter")
    history = ask(f"http://localhost:19888/ws/v1/history/mapreduce/jobs/{maps['id'].replace('application', 'job')}")
    assert history["job"]["failedMapAttempts"] == 0, "a task was timed out for want of heartbeats"

    filesystems.configure(storage_as("submitter"))
    with pytest.raises(PermissionError):
        filesystems.open_write(f"{first.data}/out/part-00000").close()
