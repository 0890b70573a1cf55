"""The example DAG, in Airflow, on the cluster."""

import json
import threading

import pytest

from airflow_amr.storage import filesystems
from tests.bench import REPOSITORY, count_words, prose
from tests.engines.gate import wait_for
from tools.airflow_home import AirflowHome
from tools.cluster.layout import STORAGE

pytestmark = pytest.mark.cluster

TEXT = prose(300)


def test_the_example_waits_for_its_input_then_runs_and_audits(cluster, bench, tmp_path):
    pytest.importorskip("airflow.providers.apache.hdfs", reason="needs the extra `hdfs`")
    slice_fields = {
        "engine": "hadoop",
        "command": str(cluster.hadoop),
        "conf_dir": str(cluster.conf),
        "root": bench.amr.root,
        "webhdfs_conn_id": "webhdfs_default",
    }
    webhdfs = {"conn_type": "webhdfs", "host": "localhost", "port": 9870, "login": filesystems.login_user()}
    env = {
        "HADOOP_CONF_DIR": "",
        "AIRFLOW_CONN_AMR_HADOOP": json.dumps({"conn_type": "amr", "extra": slice_fields}),
        "AIRFLOW_CONN_WEBHDFS_DEFAULT": json.dumps(webhdfs),
    }
    folder = filesystems.split_origin(bench.data)[1]

    def deliver_once_the_sensor_has_looked():
        wait_for(lambda: f"{folder}/_SUCCESS" in (cluster.logs / "namenode.log").read_text())
        bench.put(TEXT)
        with STORAGE.open_write(f"{bench.data}/_SUCCESS"):
            pass

    threading.Thread(target=deliver_once_the_sensor_has_looked, daemon=True).start()
    with AirflowHome(tmp_path / "airflow", dags=REPOSITORY / "dags", env=env) as home:
        run = home.test("hdfs_word_count", conf={"input": folder, "output": f"{folder}-out"})
    assert run.states == {"wait": "success", "count": "success", "audit": "success"}, run.log
    assert run.returned("audit") == f"{bench.data}-out"
    assert bench.lines(f"../{folder.rpartition('/')[2]}-out") == count_words(TEXT)
    assert "DEFERRED" in run.log
    assert "tracking URL http://localhost:8088/proxy/" in run.log
