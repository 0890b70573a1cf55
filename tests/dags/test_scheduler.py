"""What `dag.test()` hides: a real scheduler, API server and triggerer, with the ledger on a real PostgreSQL."""

import json
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from sqlalchemy import URL

from airflow_amr.driver.loop import finish
from airflow_amr.driver.report import report
from airflow_amr.model.errors import UsageError
from airflow_amr.slice import Settings, Slice
from airflow_amr.support.signing import SigningKey
from tests.bench import MAPPER, WORD_COUNT, Bench, cheating, count_words, has_ended, prose
from tests.dag_bench import connection, write_dag
from tools import postgres
from tools.airflow_home import AirflowHome, wait_until

pytestmark = pytest.mark.servers

TEXT = prose(3000, vocabulary=500)
STUCK = f"""
import os, pathlib, time
if os.environ["AMR_WORKER"] in os.environ["STUCK_ON"].split():
    pathlib.Path(os.environ["PIDS"], str(os.getpid())).touch()
    while os.path.exists(os.environ["PIDS"]):
        time.sleep(0.1)
{MAPPER}"""
STUCK_JOB = "**COUNT, amr_conn_id=dag.dag_id, env={'PIDS': HERE + '/pids', 'STUCK_ON': 'local-0 local-1'}"
DAGS = {
    "cheat": """
        def note(context):
            with open(HERE + "/notes", "a") as notes:
                print(context["conviction"]["worker"], file=notes)
        outlets = [Asset("counts"), AssetAlias("outputs")]
        count = audited_job("count", amr_conn_id=dag.dag_id, outlets=outlets, on_conviction=note, **COUNT)
        downstream(count.output)
    """,
    "blocked": "downstream(audited_job('count', amr_conn_id=dag.dag_id, retries=1, **COUNT | {'num_maps': 1}).output)",
    "killed": f"audited_job('count', {STUCK_JOB})",
    "timed_out": f"audited_job('count', {STUCK_JOB}, execution_timeout=timedelta(seconds=25))",
    "held": """
        job = StreamingMapReduceOperator(task_id="job", amr_conn_id=dag.dag_id, **COUNT)
        job >> AuditedDatasetSensor(
            task_id="gate", path=HERE + "/gate", amr_conn_id=dag.dag_id, deferrable=True, poke_interval=0.2
        ) >> AuditOperator(task_id="audit", job=job)
    """,
    "shared": "audited_job('count', amr_conn_id='on_postgres', shards=2, **COUNT)",
}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Airflow's servers and, for each DAG, a bench with the slice that the connection of the DAG's name opens."""
    with ExitStack() as stack:
        metrics = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        metrics.bind(("127.0.0.1", 0))
        metrics.setblocking(False)
        home = stack.enter_context(AirflowHome(tmp_path_factory.mktemp("real")))
        events = {"type": "file", "log_file_path": str(home.folder / "lineage.jsonl"), "append": True}
        home.env |= {
            "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(events),
            "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "120",
            "AIRFLOW__METRICS__STATSD_ON": "True",
            "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
            "AIRFLOW__METRICS__STATSD_PORT": str(metrics.getsockname()[1]),
            "AIRFLOW__METRICS__METRICS_ALLOW_LIST": "^amr",
            "AIRFLOW__CORE__TEST_CONNECTION": "Enabled",
            "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "1",
        }
        benches = {}
        for name, tasks in DAGS.items():
            bench = benches[name] = stack.enter_context(Bench(tmp_path_factory.mktemp(name)))
            bench.dag_id = write_dag(home, bench.folder, tasks)
            home.env |= connection(bench.dag_id, extra={"home": str(bench.home), "workers": 2})
        yield SimpleNamespace(home=home.start(), metrics=metrics, **benches)


def lineage_of(home, job_name, event_type):
    def found():
        events = map(json.loads, (home.folder / "lineage.jsonl").read_text().split("\n")[:-1])
        return next((e for e in events if (e["job"]["name"], e["eventType"]) == (job_name, event_type)), None)

    return wait_until(found, f"the {event_type} event of {job_name}")


def assertions_in(event):
    (audited,) = [each for each in event["inputs"] if each.get("inputFacets")]
    return {
        each["assertion"]: each["success"] for each in audited["inputFacets"]["dataQualityAssertions"]["assertions"]
    }


def received(listener):
    lines = []
    with suppress(BlockingIOError):
        while True:
            lines += listener.recv(65536).decode().split()
    return lines


def test_a_cheat_is_replaced_and_told_of_once_though_the_audit_is_cleared(real):
    home, bench = real.home, real.cheat
    bench.word_count(TEXT, mapper=cheating(MAPPER, "alter"))
    received(real.metrics)
    run = home.wait(bench.dag_id, home.trigger(bench.dag_id))
    first = bench.last_report()
    assert run.returned("downstream") == ["_SUCCESS", "_amr", "part-00000"]
    assert (bench.lines(), first.convicted) == (count_words(TEXT), ["local-1"])
    assert "local-1 is convicted" in run.log

    events = home.rest("GET", f"assets/events?source_dag_id={bench.dag_id}")["asset_events"]
    assert {each["uri"] for each in events} == {"counts", f"file://{bench.folder}/out"}
    assert {(each["extra"]["verdict"], each["extra"]["digest"]) for each in events} == {
        ("passed", first.dataset.digest)
    }
    event = lineage_of(home, f"{bench.dag_id}.count.audit", "COMPLETE")
    assert assertions_in(event) == {"amr_audit_passed": True, "amr_no_wrong_attempt": False}
    assert (event["inputs"][0]["name"], event["outputs"][0]["name"]) == (
        f"{bench.folder}/in.txt",
        f"{bench.folder}/out",
    )
    links = home.rest("GET", f"dags/{bench.dag_id}/dagRuns/{run.run_id}/taskInstances/count.audit/links")
    assert links["extra_links"]["MapReduce"].endswith("/tasks/count.audit/plugin/amr-task")

    home.clear(bench.dag_id, run.run_id, "count.audit", downstream=False)
    again = home.wait(bench.dag_id, run.run_id, "count.audit")
    assert (again.tries["count.audit"], again.returned("count.audit")) == (2, str(bench.folder / "out"))
    assert bench.last_report().dataset == first.dataset
    assert (bench.folder / "notes").read_text() == "local-1\n"
    metrics = received(real.metrics)
    for name in ("audits.wrong", "convictions", "jobs.published"):
        assert metrics.count(f"airflow.amr.{name}:1|c") == 1
    assert any(line.startswith("airflow.amr.audit_duration:") for line in metrics)


def test_when_every_worker_cheats_nothing_is_published_even_if_the_audit_is_marked_a_success(real):
    home, bench = real.home, real.blocked
    bench.word_count(TEXT, mapper=cheating(MAPPER, "drop", workers=None))
    run = home.wait(bench.dag_id, home.trigger(bench.dag_id))
    assert run.states == {"count.job": "success", "count.audit": "failed", "downstream": "upstream_failed"}
    assert run.tries["count.audit"] == 1
    assert not assertions_in(lineage_of(home, f"{bench.dag_id}.count.audit", "FAIL"))["amr_audit_passed"]
    home.mark(bench.dag_id, run.run_id, "count.audit", "success")
    home.wait(bench.dag_id, run.run_id, "downstream")
    assert (bench.last_report().record.state, (bench.folder / "out").exists()) == ("blocked", False)


@pytest.mark.parametrize("how", ["killed", "timed_out"])
def test_a_jobs_processes_end_with_its_task(real, how):
    home, bench = real.home, getattr(real, how)
    bench.word_count(TEXT, mapper=STUCK)
    pids = bench.folder / "pids"
    pids.mkdir()
    run_id = home.trigger(bench.dag_id)
    home.wait_until(lambda: len(list(pids.iterdir())) == 2, "both mappers to start")
    if how == "killed":
        home.mark(bench.dag_id, run_id, "count.job", "failed")
    assert home.wait(bench.dag_id, run_id, "count.job").states["count.job"] == "failed"
    wait_until(lambda: all(has_ended(int(path.name)) for path in pids.iterdir()), "the mappers to end", 60)
    wait_until(lambda: bench.last_report().record.state == "failed", "the job to be marked failed", 60)
    wait_until(lambda: not Path(bench.last_report().record.plan.job.work).exists(), "its files to go", 60)


def test_a_cleared_job_runs_afresh_and_a_deferred_sensor_wakes_only_for_an_audited_dataset(real):
    home, bench = real.home, real.held
    bench.word_count("old\n")
    run_id = home.trigger(bench.dag_id)
    older = home.wait(bench.dag_id, run_id, "gate", ["deferred"]).returned("job")["job"]
    gate = WORD_COUNT.replace("-output out", "-output gate")
    bench.run(gate, policy=None)
    home.wait_until(
        lambda: "published without an audit" in home.read_run(bench.dag_id, run_id).log, "the sensor to look again"
    )

    bench.word_count("new words\n")
    home.clear(bench.dag_id, run_id, "job", downstream=False)
    assert home.wait(bench.dag_id, run_id, "job").returned("job")["job"] != older
    bench.run(gate, overwrite=True)
    run = home.wait(bench.dag_id, run_id)
    assert (run.state, run.returned("gate")) == ("success", str(bench.folder / "gate"))
    assert bench.lines() == count_words("new words")
    with pytest.raises(UsageError, match="superseded"):
        finish(bench.amr, older)


def test_shards_share_a_ledger_on_postgresql_and_a_key_from_the_connection(real):
    if not (programs := postgres.find_programs()):
        pytest.skip("needs PostgreSQL's initdb")
    home, bench, key = real.home, real.shared, SigningKey.generate()
    bench.word_count(TEXT, mapper=cheating(MAPPER, "invent"))
    extra = {"ledger_conn_id": "ledger", "private_key": key.pem, "home": str(bench.home), "workers": 2}
    fields = {"connection_id": "on_postgres", "conn_type": "amr", "extra": json.dumps(extra)}
    with postgres.server(programs) as database:
        home.rest("POST", "connections", {"connection_id": "ledger"} | database)
        assert home.rest("POST", "connections/test", fields)["status"] is True
        home.rest("POST", "connections", fields)
        run = home.wait(bench.dag_id, home.trigger(bench.dag_id))
        assert (run.state, bench.lines()) == ("success", count_words(TEXT))
        assert not {"ledger.db", "auditor.key"} & {path.name for path in bench.home.iterdir()}
        place = (database[name] for name in ("login", "password", "host", "port", "schema"))
        url = URL.create("postgresql+psycopg", *place).render_as_string(hide_password=False)
        with Slice(Settings.build({"home": str(bench.home), "ledger_url": url})) as amr:
            assert report(amr, run.returned("count.job")["job"]).convicted == ["local-1"]
    assert not any(secret in run.log for secret in (database["password"][-16:], key.pem.split("\n")[1]))
    refusal = home.rest("POST", "connections/test", fields)
    assert (refusal["status"], database["password"][-16:] in refusal["message"]) == (False, False)
    assert "The ledger at" in refusal["message"]


def test_the_connection_has_a_form(real):
    headers = {"Authorization": f"Bearer {real.home.token()}"}
    forms = requests.get(f"{real.home.url}/ui/connections/hook_meta", headers=headers, timeout=120).json()
    (form,) = [each for each in forms if each["connection_type"] == "amr"]
    assert form["standard_fields"]["host"]["hidden"]
    assert form["extra_fields"]["engine"]["schema"]["enum"] == ["embedded", "hadoop"]
    assert form["extra_fields"]["private_key"]["schema"]["format"] == "password"
