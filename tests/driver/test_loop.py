"""The loop when its driver detaches, crashes, is stopped, or shares the audit."""

import pytest

from airflow_amr.driver.loop import WaveWatcher, audit_share, finish, run_tasks, stop
from airflow_amr.driver.report import report
from airflow_amr.ledger import attempts
from airflow_amr.model.errors import AuditError, OutageError, StoppedError, UsageError
from airflow_amr.model.manifest import Owner
from airflow_amr.model.verdict import Policy
from airflow_amr.slice import Slice
from tests.bench import MAPPER, WORD_COUNT, cheating, count_words, prose
from tools.airflow_home import wait_until

TEXT = prose(1500, vocabulary=300)
COMMAND = f"{WORD_COUNT} -D mapreduce.job.maps=2"
OWNER = Owner("dag", "count", "run")


@pytest.fixture
def driver(bench):
    """Opens the slice as another process would. Its engine is the bench's, which like a cluster outlives a driver."""
    opened = []

    def another(same_engine=True):
        opened.append(Slice(bench.amr.settings))
        if same_engine:
            opened[-1].engine = bench.amr.engine
        return opened[-1]

    yield another
    for amr in opened:
        amr.close()


def submitted(bench, **programs):
    bench.word_count(TEXT, **programs)
    return bench.submit(COMMAND, owner=OWNER)


def detaching(step, driver, job_id):
    """Take the step as a deferred task does, and return how often it was deferred."""
    deferrals = 0
    while not step(driver(), job_id, detach=True):
        deferrals += 1
        wait_until(WaveWatcher(driver(), job_id).has_news, "the wave")
    return deferrals


def states(bench, job_id):
    return [attempt.state for attempt in report(bench.amr, job_id).attempts]


@pytest.mark.slow
def test_a_job_detaches_for_each_wave_and_its_audit_for_each_reroute(bench, driver):
    job_id = submitted(bench, mapper=cheating(MAPPER, "alter"))
    assert detaching(run_tasks, driver, job_id) == 2
    assert (states(bench, job_id), bench.parts()) == (["unaudited"] * 4, {})
    assert detaching(finish, driver, job_id) >= 1
    assert (bench.lines(), report(bench.amr, job_id).convicted) == (count_words(TEXT), ["local-1"])


def test_a_watcher_decodes_the_jobs_attempts_once_however_often_it_polls(bench, driver, monkeypatch):
    gate = bench.folder / "go"
    job_id = submitted(bench, reducer=f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.05)\n")
    assert not run_tasks(driver(), job_id, detach=True)
    wait_until(WaveWatcher(driver(), job_id).has_news, "the maps")
    assert not run_tasks(driver(), job_id, detach=True)
    decoded, unseal = [], attempts.unseal
    monkeypatch.setattr(attempts, "unseal", lambda *args: decoded.append(args) or unseal(*args))
    watcher = WaveWatcher(driver(), job_id)
    assert [watcher.has_news() for _ in range(5)] == [False] * 5
    gate.touch()
    wait_until(watcher.has_news, "the reduces")
    assert len(decoded) == 2


def test_a_retry_reattaches_to_the_same_job(bench, driver):
    job_id = submitted(bench)
    assert not run_tasks(driver(), job_id, detach=True)
    assert bench.submit(COMMAND, owner=OWNER) == job_id
    assert run_tasks(driver(), job_id)
    assert states(bench, job_id) == ["unaudited"] * 4


def test_a_retry_with_other_programs_kills_the_job_and_submits_again(bench, driver):
    older = submitted(bench)
    assert not run_tasks(driver(), older, detach=True)
    assert submitted(bench, mapper=f"{MAPPER}# mended\n") != older
    assert (report(bench.amr, older).record.state, states(bench, older)) == ("superseded", ["abandoned"] * 2)
    assert WaveWatcher(driver(), older).has_news()


def test_a_wave_that_died_with_its_driver_runs_again(bench, driver):
    job_id = submitted(bench)
    crashed = driver(same_engine=False)
    assert not run_tasks(crashed, job_id, detach=True)
    crashed.close()
    assert finish(driver(), job_id)
    assert (bench.lines(), states(bench, job_id).count("abandoned")) == (count_words(TEXT), 2)


def test_stopping_a_detached_job_ends_it_unless_another_driver_has_come(bench, driver):
    job_id = submitted(bench)
    first, second = driver(), driver()
    assert not run_tasks(first, job_id, detach=True)
    assert not run_tasks(second, job_id, detach=True)
    stop(driver(), job_id, first.holder)
    assert report(bench.amr, job_id).record.state == "running"
    stop(driver(), job_id, second.holder)
    assert report(bench.amr, job_id).record.state == "failed"
    assert "running" not in states(bench, job_id)
    assert not list((bench.home / "work").iterdir())


def test_an_audit_that_is_stopped_publishes_nothing_and_can_be_resumed(bench, driver):
    job_id = submitted(bench)
    run_tasks(driver(), job_id, online=True)
    stopped = driver()
    stopped.stopping.set()
    with pytest.raises(StoppedError):
        finish(stopped, job_id)
    assert (report(bench.amr, job_id).record.state, bench.parts()) == ("blocked", {})
    assert finish(driver(), job_id)
    stop(driver(), job_id)
    assert (report(bench.amr, job_id).published, bench.lines()) == (True, count_words(TEXT))


@pytest.mark.parametrize(
    ("signalled", "error", "state"), [(False, OutageError, "running"), (True, StoppedError, "failed")]
)
def test_an_outage_leaves_the_job_for_a_retry_unless_a_stop_caused_it(
    bench, driver, monkeypatch, signalled, error, state
):
    job_id, amr = submitted(bench), driver()

    def submit(wave):
        if signalled:
            amr.stopping.set()
        raise OutageError("The client ended.")

    monkeypatch.setattr(amr.engine, "submit", submit)
    with pytest.raises(error):
        run_tasks(amr, job_id)
    assert report(bench.amr, job_id).record.state == state


def test_a_blocked_audit_passes_when_it_is_resumed_with_the_way_out(bench, driver):
    job_id = submitted(bench, mapper=f"open({str(bench.folder / 'side')!r}, 'w')\n{MAPPER}")
    run_tasks(driver(), job_id)
    with pytest.raises(AuditError, match="could not check task"):
        finish(driver(), job_id)
    assert finish(driver(), job_id, Policy(replay={"map": "unconfined"}))
    assert (bench.lines(), states(bench, job_id)) == (count_words(TEXT), ["passed"] * 4)


@pytest.mark.slow
def test_shards_audit_apart_and_finish_reroutes_what_they_found(bench, driver):
    job_id = submitted(bench, mapper=cheating(MAPPER, "drop"))
    run_tasks(driver(), job_id)
    audit_share(driver(), job_id, Policy(), 1, 2)
    assert states(bench, job_id) == ["unaudited", "wrong", "unaudited", "passed"]
    audit_share(driver(), job_id, Policy(), 0, 2)
    assert (states(bench, job_id), bench.parts()) == (["passed", "wrong", "passed", "passed"], {})
    assert finish(driver(), job_id)
    assert (bench.lines(), report(bench.amr, job_id).convicted) == (count_words(TEXT), ["local-1"])
    audit_share(driver(), job_id, Policy(accountability=1), 0, 2)
    assert report(bench.amr, job_id).record.policy == Policy()


def test_a_superseded_job_can_be_neither_audited_nor_published(bench, driver):
    older = submitted(bench)
    run_tasks(driver(), older)
    assert bench.submit(COMMAND, owner=OWNER) != older
    with pytest.raises(UsageError, match="superseded"):
        audit_share(driver(), older, Policy(), 0, 1)
    with pytest.raises(UsageError, match="superseded"):
        finish(driver(), older)
