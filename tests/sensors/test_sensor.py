"""The sensor and its trigger under `dag.test()`."""

from airflow_amr.model.verdict import Policy
from tests.bench import WORD_COUNT, prose
from tests.dag_bench import connection

TEXT = prose(3000, vocabulary=500)


def test_the_sensor_waits_for_enough_accountability(dags):
    dags.word_count(TEXT)
    run = dags.dag("""
        wait = dict(path=HERE + "/out", timeout=0.5, poke_interval=0.1)
        audited_job("count", accountability=0.99, **COUNT) >> [
            AuditedDatasetSensor(task_id="enough", accountability=0.99, **wait),
            AuditedDatasetSensor(task_id="poked", **wait),
            AuditedDatasetSensor(task_id="deferred", deferrable=True, retries=1, **wait),
            AuditedDatasetSensor(task_id="soft", deferrable=True, soft_fail=True, **wait),
        ]
    """)
    assert run.returned("enough") == str(dags.folder / "out")
    assert [run.states[name] for name in ("poked", "deferred", "soft")] == ["failed", "failed", "skipped"]
    assert (
        f"Waited 0.5 s for {dags.folder}/out, but it was audited with an accountability of 0.99, and 0.9999" in run.log
    )
    assert run.tries["deferred"] == 1


def test_by_default_the_sensor_refuses_an_audit_for_a_higher_tamper_rate(dags):
    dags.word_count(TEXT)
    dags.run(WORD_COUNT, Policy(tamper_rate=0.6))
    run = dags.dag("""
        wait = dict(path=HERE + "/out", timeout=0.5, poke_interval=0.1)
        AuditedDatasetSensor(task_id="default", **wait)
        AuditedDatasetSensor(task_id="lenient", tamper_rate=0.6, **wait)
    """)
    assert run.states == {"default": "failed", "lenient": "success"}
    assert "a tamper rate of 0.6, and 0.01 or less" in run.log


def test_the_sensor_waits_through_an_outage(dags):
    env = connection("its_ledger", "sqlite", host=str(dags.folder / "unmounted/ledger.db"))
    env |= connection("down", extra={"ledger_conn_id": "its_ledger"})
    run = dags.dag(
        """
        wait = dict(path="/out", amr_conn_id="down", timeout=0.5, poke_interval=0.1, soft_fail=True)
        AuditedDatasetSensor(task_id="poked", **wait)
        AuditedDatasetSensor(task_id="deferred", deferrable=True, **wait)
        """,
        env=env,
    )
    assert run.states == {"poked": "skipped", "deferred": "skipped"}
    assert "unable to open database file" in run.log
