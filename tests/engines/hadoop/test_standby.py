"""Reduces that stand by: what their containers do, and when the loop uses or ends them."""

import pyarrow as pa
import pytest
from msgspec.structs import replace

from airflow_amr.engines.hadoop import standby
from airflow_amr.model.errors import DamagedError, OutageError, ProgramError
from airflow_amr.model.job import Order, Segment
from airflow_amr.model.manifest import Owner
from airflow_amr.runtime.keys import partition_of
from airflow_amr.slice.loop import finish, stop, waves_done
from airflow_amr.slice.report import report
from airflow_amr.storage.filesystems import LOCAL
from tests.engines.hadoop.test_waves import JOB
from tests.support import MAPPER, WORD_COUNT, Bench, cheating, count_words, prose

TEXT = prose(400)


@pytest.fixture
def orders(tmp_path):
    return [Order(replace(JOB, work=str(tmp_path)), f"r-0000{index}", 0) for index in range(3)]


def reading(order, name):
    return replace(order, segments=(Segment(f"{order.job.work}/{name}", 7, JOB.bundle),))


@pytest.mark.parametrize("containers", [1, 2, 31, 32, 1000, 40_000])
def test_every_reduce_task_gets_a_waking_key(containers):
    keys = pa.array(standby.waking_keys(containers), pa.large_binary())
    assert sorted(partition_of(keys, JOB.recipe.keys, containers)) == list(range(containers))


def test_a_container_takes_the_segments_of_its_own_orders(orders, monkeypatch):
    monkeypatch.setattr(standby, "PATIENCE_SECONDS", 0)
    with pytest.raises(OutageError, match="Gave up its container"):
        standby.await_segments(LOCAL, orders, 1)
    whole = [reading(order, f"m-00000.0/{order.task[-1] * 64}") for order in orders]
    standby.hand_over(LOCAL, whole)
    assert standby.await_segments(LOCAL, orders[1:], 1) == whole[1:]


@pytest.mark.parametrize("url", ["{work}/../elsewhere", "own.txt", "simplecache::/own.txt", "{work}/a::/own.txt"])
def test_a_container_follows_no_path_out_of_the_work_folder(orders, url):
    standby.hand_over(
        LOCAL, [replace(orders[0], segments=(Segment(url.format(work=orders[0].job.work), 0, JOB.bundle),))]
    )
    with pytest.raises(DamagedError, match="outside the job's work folder"):
        standby.await_segments(LOCAL, orders[:1], 1)


class Standing:
    """The embedded engine, keeping standbys as a cluster does."""

    def __init__(self, engine):
        self._engine, self.waiting, self.submitted, self.patient = engine, set(), [], True

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def submit(self, wave):
        assert self.waiting == ({wave.id} if wave.is_standby else set())
        self.waiting = {wave.standby.id} if wave.standby else set()
        self.submitted.append(wave.is_standby)
        self._engine.submit(wave)

    def stands_by(self, wave_id):
        return self.patient and wave_id in self.waiting

    def kill(self, wave_id):
        self.waiting.discard(wave_id)
        self._engine.kill(wave_id)


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as bench:
        bench.amr.engine = Standing(bench.amr.engine)
        bench.word_count(TEXT)
        yield bench


@pytest.mark.parametrize("patient", [True, False])
def test_the_reduces_use_their_standby_if_it_still_waits_even_under_another_driver(bench, patient):
    job_id = bench.submit(WORD_COUNT)
    bench.amr.engine.patient = patient
    while not finish(bench.amr, job_id, detach=True):
        while not waves_done(bench.amr, job_id):
            bench.amr.pool.wait(0.1)
    assert (bench.amr.engine.submitted, bench.lines()) == ([False, patient], count_words(TEXT))


def test_a_rerouted_map_ends_the_standby(bench):
    bench.write("mapper.py", cheating(MAPPER, "drop"))
    bench.run(WORD_COUNT)
    assert (any(bench.amr.engine.submitted), bench.lines()) == (False, count_words(TEXT))


def test_a_job_that_fails_or_is_stopped_ends_the_standby(bench):
    job_id = bench.submit(WORD_COUNT)
    finish(bench.amr, job_id, detach=True)
    assert bench.amr.engine.waiting
    stop(bench.amr, job_id)
    assert not bench.amr.engine.waiting
    bench.write("mapper.py", "raise ValueError")
    with pytest.raises(ProgramError):
        bench.run(f"-D mapreduce.map.maxattempts=1 {WORD_COUNT}")
    assert not bench.amr.engine.waiting


def test_a_handover_that_was_cut_short_is_abandoned_and_run_afresh(bench, monkeypatch):
    engine = bench.amr.engine

    def submit(wave):
        if wave.is_standby:
            raise OutageError("The NameNode is away.")
        Standing.submit(engine, wave)

    monkeypatch.setattr(engine, "submit", submit)
    job_id = bench.submit(WORD_COUNT, owner=Owner(dag_id="dag", task_id="count", run_id="run"))
    with pytest.raises(OutageError):
        finish(bench.amr, job_id)
    finish(bench.amr, job_id)
    states = [attempt.state for attempt in report(bench.amr, job_id).attempts if attempt.task == "r-00000"]
    assert (states, bench.lines()) == (["abandoned", "passed"], count_words(TEXT))
