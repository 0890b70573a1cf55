"""A slice that reaches HDFS through WebHDFS as one user, and submits as another."""

import pytest

from airflow_amr.driver.loop import finish, run_tasks
from airflow_amr.driver.report import report
from airflow_amr.model.manifest import Owner
from airflow_amr.storage.filesystems import Storage
from tests.bench import MAPPER, REDUCER, count_words, prose
from tests.cluster.support import MAP_REDUCE, ClusterBench, ask, modes, site_with_umask
from tests.engines.gate import wait_for
from tools.cluster.layout import STORAGE

pytestmark = pytest.mark.cluster

TEXT = prose(300)


def storage_as(user):
    return {"webhdfs": {"endpoints": ["http://localhost:9870"], "serves": "hdfs://localhost:8020", "user": user}}


def heartbeats(application):
    """What the master last heard from the first container, whose program is silent."""
    job = application["id"].replace("application", "job")
    tasks = ask(f"{application['trackingUrl']}ws/v1/mapreduce/jobs/{job}/tasks")["tasks"]["task"]
    return [task["status"] for task in tasks[:1] if task["status"].startswith("running m-")]


def test_a_retry_reattaches_to_a_silent_wave_and_publishes_out_of_the_workers_reach(
    tmp_path, cluster, hdfs_folder, gate
):
    site = site_with_umask(cluster, tmp_path, 0o077)
    STORAGE.make_folder(hdfs_folder, 0o1777)
    root = f"{hdfs_folder}/amr"
    settings = {
        "root": root,
        "storage": storage_as("publisher"),
        "cluster": {"user": "submitter", "conf_dir": site},
    }
    owner = Owner(dag_id="dag", task_id="count", run_id="run")
    with ClusterBench(tmp_path, f"{hdfs_folder}/data", **settings) as first:
        first.amr.storage.share_folder(f"{first.data}/in", "submitter")
        first.put(TEXT, "in/text")
        first.word_count("", gate.before(MAPPER), REDUCER)
        command = first.command(MAP_REDUCE).replace("in.txt", "in")
        job_id = first.submit(command, owner=owner)
        assert not run_tasks(first.amr, job_id, detach=True)
    wait_for(gate.waiting)
    heard = set()
    wait_for(lambda: heard.update(heartbeats(first.applications()[0])) or len(heard) >= 2)

    with ClusterBench(tmp_path, first.data, **settings) as retry:
        assert retry.submit(command, owner=owner) == job_id
        gate.open()
        finish(retry.amr, job_id)
        attempts = report(retry.amr, job_id).attempts
    assert [(attempt.state, attempt.verdict.trust) for attempt in attempts] == [("passed", "hostile-workers")] * 4
    assert first.lines() == count_words(TEXT)
    assert STORAGE.list_names(f"{root}/work") == []
    assert {STORAGE.mode_of(f"{first.data}/out"), *modes(f"{first.data}/out").values()} == {0o700, 0o600}

    assert [application["user"] for application in first.applications()] == ["submitter"]

    with pytest.raises(PermissionError), Storage(storage_as("submitter")).open_write(f"{first.data}/out/part-00000"):
        pass
