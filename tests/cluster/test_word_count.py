"""One word count in which a node cheats, and what follows from it."""

import json
import shlex
import subprocess
import textwrap

import pytest

from airflow_amr.ledger import keys
from airflow_amr.support.signing import SigningKey
from tests.bench import MAPPER, REDUCER, cheating, prose
from tests.cluster.support import MAP_ONLY, MAP_REDUCE, ClusterBench, master_host, modes, site_with_umask
from tools.cluster.layout import NODES, STORAGE

pytestmark = pytest.mark.cluster

TEXT = prose(30_000) + "a needle\r\nno final newline é"
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def steady_cheat(link):
    """Nobody chooses where YARN puts a task, so the cheat is whichever node is first given the first map."""
    prelude = f"""
        import os
        link, worker = {str(link)!r}, os.environ["AMR_WORKER"]
        if worker != "auditor" and os.environ["mapreduce_task_partition"] == "0" and not os.path.islink(link):
            os.symlink(worker, link)
        if worker != "auditor" and not (os.path.islink(link) and os.readlink(link) == worker):
            os.environ["AMR_WORKER"] = "auditor"
    """
    return textwrap.dedent(prelude) + cheating(MAPPER, "drop", workers=None)


@pytest.fixture(scope="module")
def bench(tmp_path_factory, hdfs_folder):
    with ClusterBench(tmp_path_factory.mktemp("word-count"), hdfs_folder) as bench:
        bench.put(TEXT)
        bench.write("reducer.py", REDUCER)
        yield bench


@pytest.fixture(scope="module")
def run(bench):
    """As a person types it: paths without a scheme, and nothing set but PATH and HADOOP_CONF_DIR."""
    bench.write("mapper.py", steady_cheat(bench.folder / "cheat"))
    command = bench.command(MAP_REDUCE).replace("hdfs://localhost:8020", "")
    done = bench.cli("run", "--engine", "hadoop", "--json", *shlex.split(command))
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def cheat(run):
    (name,) = json.loads(run.stdout)["convicted"]
    return name


def test_a_cheating_node_is_convicted_within_its_job_and_its_task_redone_on_another(bench, run, cheat):
    attempts = [(each["task"], each["worker"], each["verdict"]) for each in json.loads(run.stdout)["attempts"]]
    first, second = [attempt[1:] for attempt in attempts if attempt[0] == "m-00000"]
    assert first == (cheat, "wrong")
    assert second in {(node, "passed") for node in NODES if node != cheat}
    assert cheat not in [worker for task, worker, _ in attempts if task.startswith("r")]
    assert bench.standings() == {cheat: "quarantined"}


def test_each_waves_tracking_url_is_shown(bench, run):
    assert [f"/proxy/{application['id']}/" in run.stderr for application in bench.applications()[:3]] == [True] * 3


def test_reduces_that_stood_by_for_the_false_map_were_ended_and_their_orders_removed(bench, run):
    first = bench.applications()[0]
    assert ("amr-standby-" in first["applicationTags"], first["state"]) == (True, "KILLED")
    staging = f"hdfs://localhost:8020/tmp/staging/{first['user']}/.staging"
    assert STORAGE.exists(staging)
    assert not STORAGE.exists(f"{staging}/{first['id'].replace('application', 'job')}/files")


def test_the_output_is_plain_hadoop_streamings(bench, run):
    bench.write("mapper.py", MAPPER)
    jvms = ("mapreduce.map.java.opts", "mapreduce.reduce.java.opts", "yarn.app.mapreduce.am.command-opts")
    options = [f"-D{name}=-Xmx256m {QUICK_JVM}" for name in jvms]
    programs = ["-mapper", "python3 mapper.py", "-reducer", "python3 reducer.py", "-numReduceTasks", "2"]
    paths = ["-input", f"{bench.data}/in.txt", "-output", f"{bench.data}/plain"]
    plain = ["mapred", "streaming", *options, "-files", "mapper.py,reducer.py", *programs, *paths]
    subprocess.run(plain, cwd=bench.folder, check=True, capture_output=True, timeout=600)
    assert len(bench.parts()) == 2
    assert bench.parts() == bench.parts("plain")


def test_a_line_on_hdfs_traces_to_its_input(bench, run):
    ((name, number),) = [
        (name, part.splitlines().index(b"needle\t1") + 1)
        for name, part in bench.parts().items()
        if b"needle\t1" in part.splitlines()
    ]
    done = bench.cli("trace", f"{bench.data}/out/{name}:{number}", "--json")
    assert done.returncode == 0, done.stderr
    (found,) = map(json.loads, done.stdout.splitlines())
    expected = {"file": f"{bench.data}/in.txt", "line": 30_001, "offset": TEXT.index("a needle"), "text": "a needle"}
    assert found.items() >= (expected | {"exact": True}).items()


def test_the_next_job_keeps_off_that_node_and_nodes_sign_with_their_own_keys(cluster, bench, cheat):
    with bench.amr.ledger.writing() as db:
        for node in NODES:
            keys.enrol(db, node, SigningKey.load_or_create(bench.folder / f"{node}.key").public)
    bench.write("mapper.py", f"{MAPPER}\nprint('reporter:counter:tasks,maps,1', file=sys.stderr)")
    site = site_with_umask(cluster, bench.folder, 0o027)
    settings = {"node_key": f"{bench.folder}/{{host}}.key", "command": "hadoop", "conf_dir": site}
    properties = ["mapred.job.queue.name=reports", "mapreduce.job.maps=7", "mapreduce.map.memory.mb=1280"]
    with ClusterBench(bench.folder, bench.data, cluster=settings) as later:
        report = later.run(later.command(MAP_ONLY, "words", properties))
        (application,) = later.applications()
    # A receipt without the enrolled key's signature would be damaged.
    assert [attempt.state for attempt in report.attempts] == ["passed"] * 7
    assert cheat not in {master_host(application), *(attempt.worker for attempt in report.attempts)}
    assert application["queue"] == "root.reports"
    assert set(modes(f"{bench.data}/words").values()) == {0o750, 0o640}
    assert report.counters == {"tasks": {"maps": 7}}
    assert bench.lines("words") == sorted(f"{word}\t1".encode() for word in TEXT.split())
