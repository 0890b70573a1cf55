import pytest

from airflow_amr.driver.loop import finish, run_tasks
from airflow_amr.driver.report import report
from airflow_amr.model.errors import OutageError
from airflow_amr.model.manifest import Owner
from airflow_amr.storage.blobs import file_chunks
from tests.bench import Bench
from tools.cluster import servers
from tools.cluster.layout import STORAGE

pytestmark = pytest.mark.cluster


def test_a_namenode_outage_during_the_audit_blames_nobody_and_a_retry_publishes(cluster, tmp_path, hdfs_folder):
    with STORAGE.open_write(f"{hdfs_folder}/in.txt") as stream:
        stream.write(b"b\t2\na\t1\n")
    with Bench(tmp_path, root=f"{hdfs_folder}/amr") as bench:
        command = f"-input {hdfs_folder}/in.txt -output {hdfs_folder}/out -mapper cat"
        job_id = bench.submit(command, owner=Owner("nightly", "sort", "scheduled__1"))
        run_tasks(bench.amr, job_id)
        servers.stop(cluster, ["namenode"])
        try:
            with pytest.raises(OutageError):
                finish(bench.amr, job_id)
        finally:
            servers.start(cluster, ["namenode"])
            servers.wait_until_ready(cluster)
        finish(bench.amr, job_id)
        assert [attempt.state for attempt in report(bench.amr, job_id).attempts] == ["passed"] * 3
    assert b"".join(file_chunks(STORAGE, f"{hdfs_folder}/out/part-00000")) == b"a\t1\nb\t2\n"
