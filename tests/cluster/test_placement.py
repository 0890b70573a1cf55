"""Which hosts get a wave's tasks, and its credentials."""

import zipfile

import pytest
from msgspec.structs import replace

from airflow_amr.driver.loop import finish
from airflow_amr.driver.report import report
from airflow_amr.engines.hadoop import follower
from airflow_amr.model.job import Drill
from tests.bench import MAPPER, REDUCER, count_words, prose
from tests.cluster.support import MAP_ONLY, MAP_REDUCE, master_host
from tests.engines.contract import EngineContract, end_of
from tests.engines.gate import wait_for
from tools.cluster.layout import STORAGE

pytestmark = pytest.mark.cluster

TEXT = prose(300)
SECRET = "correct-horse-battery"
NEEDS_SECRET = f"import os\nassert os.environ['API_TOKEN'] == {SECRET!r}\n"


class TestHadoopEngine(EngineContract):
    def command(self, bench, text, maps):
        bench.put(text)
        return bench.command(MAP_ONLY, properties=[f"mapreduce.job.maps={maps}"])

    def test_a_wave_on_a_host_that_is_full_or_down_is_lost(self, bench, gate, monkeypatch):
        monkeypatch.setattr(follower, "_ONE_HOST_GRACE_SECONDS", 1)
        engine, first = bench.amr.engine, replace(self.maps(bench, gate.before(MAPPER), 1), on="node2")
        engine.submit(first)
        wait_for(gate.waiting)
        for host, reason in (("node2", "node2 has no room"), ("node9", "node9 has no running NodeManager")):
            engine.submit(wave := replace(first, id=f"{bench.tag}-{host}", on=host))
            status = end_of(engine, wave)
            assert (status.ended, reason in status.reason) == ((), True)
        engine.kill(first.job_id)
        assert "is KILLED" in end_of(engine, first).reason


def test_a_drill_is_convicted_within_its_job_by_a_trial_whose_runs_get_their_credentials(bench):
    bench.quarantine("node1")
    bench.put(TEXT)
    bench.write("mapper.py", NEEDS_SECRET + MAPPER)
    command = bench.command(f"-cmdenv API_TOKEN={SECRET} {MAP_ONLY}", properties=["mapreduce.job.maps=1"])
    assert bench.run(command, drill=Drill(("node3",))).convicted == ["node3"]
    assert bench.lines() == sorted(f"{word}\t1".encode() for word in TEXT.split())


def test_an_excluded_host_is_sent_no_credentials_and_the_others_get_them(bench, gate):
    bench.quarantine("node1")
    bench.put(TEXT)
    bench.word_count("", gate.before(NEEDS_SECRET + MAPPER), NEEDS_SECRET + REDUCER)
    properties = ["mapreduce.job.maps=2", f"mapreduce.map.java.opts=-DkeyStorePassword={SECRET}"]
    job_id = bench.start(bench.command(f"-cmdenv API_TOKEN={SECRET} {MAP_REDUCE}", properties=properties))
    wait_for(lambda: finish(bench.amr, job_id, detach=True) or gate.waiting())

    # YARN copies these to any host on which it starts a container.
    (application,) = bench.applications()
    job = application["id"].replace("application", "job")
    filesystem, staging = STORAGE.locate(f"hdfs://localhost:8020/tmp/staging/{application['user']}/.staging/{job}")
    with filesystem.open(f"{staging}/files/batches.zip") as file, zipfile.ZipFile(file) as batches:
        sent = [*map(batches.read, batches.namelist()), filesystem.cat_file(f"{staging}/job.xml")]
    assert [(b"API_TOKEN" in each, SECRET.encode() in each) for each in sent[:-1]] == [(True, False)] * 4
    assert SECRET.encode() not in sent[-1]

    gate.open()
    finish(bench.amr, job_id)
    attempts = report(bench.amr, job_id).attempts
    assert [attempt.state for attempt in attempts] == ["passed"] * 4
    assert "node1" not in {master_host(application), *(attempt.worker for attempt in attempts)}
    assert (bench.lines(), len(bench.applications())) == (count_words(TEXT), 1)
