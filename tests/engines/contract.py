"""What airflow_amr/engines/__init__.py asks of every engine. Each has a test class that inherits these."""

import pytest
from msgspec.structs import replace

from airflow_amr.audit.judge import pin
from airflow_amr.driver.tracking import TrackedJob
from airflow_amr.engines import Wave
from airflow_amr.model.job import Order
from airflow_amr.slice import Slice
from tests.bench import MAPPER, has_ended, prose
from tests.engines.gate import Gate, wait_for

FAILS_ONCE = "import os\nassert os.environ['mapreduce_task_partition'] != '1'\n"


def end_of(engine, wave):
    wait_for(lambda: engine.poll(wave).done)
    return engine.poll(wave)


def while_polling(engine, wave, condition):
    return wait_for(lambda: engine.poll(wave) and condition())


class EngineContract:
    """A subclass gives the fixture `bench`, whose engine has three workers."""

    def command(self, bench, text, maps):
        """Store the input, and return a map-only command that runs mapper.py on it."""
        raise NotImplementedError

    def maps(self, bench, mapper, count):
        """The first wave of a job that nothing drives."""
        bench.write("mapper.py", mapper)
        plan = TrackedJob(bench.amr, bench.submit(self.command(bench, prose(300), count))).plan
        orders = tuple(Order(plan.job, task, 0, split) for task, split in zip(plan.maps, plan.splits, strict=True))
        assert len(orders) == count
        return Wave(f"amr-{plan.job.id}-0", orders, properties=plan.properties)

    @pytest.fixture
    def gate(self, tmp_path):
        yield (gate := Gate(tmp_path))
        gate.open()

    def test_each_task_ends_once_off_the_avoided_worker_with_its_workers_receipt_even_if_it_fails(self, bench):
        engine = bench.amr.engine
        avoided = frozenset(engine.workers_in_use(frozenset())[:1])
        wave = replace(self.maps(bench, FAILS_ONCE + MAPPER, 4), avoid=avoided)
        assert not engine.attach(wave)
        engine.submit(wave)
        assert engine.attach(wave)
        ended = sorted(end_of(engine, wave).ended, key=lambda each: each.attempt)
        assert [each.attempt for each in ended] == [order.attempt for order in wave.orders]
        assert {each.worker for each in ended} <= set(engine.workers_in_use(avoided)) - avoided
        assert all(engine.has_worker(each.worker) and each.started <= each.ended for each in ended)
        assert not engine.has_worker("nobody")
        receipts = [
            pin(bench.amr.storage, order, each.worker, each.receipt, [])[1]
            for order, each in zip(wave.orders, ended, strict=True)
        ]
        assert [each.failure and each.failure.kind for each in receipts] == [None, "program", None, None]

    def test_a_wave_runs_on_its_named_worker_and_can_be_found_again_and_killed(self, bench, gate):
        engine = bench.amr.engine
        worker = engine.workers_in_use(frozenset())[1]
        wave = replace(self.maps(bench, gate.before(MAPPER), 1), on=worker)
        engine.submit(wave)
        waiting = while_polling(engine, wave, gate.waiting)
        assert list(waiting) == [worker]
        with Slice(bench.amr.settings) as retry:
            assert retry.engine.attach(wave) == engine.runs_detached
            killer = retry.engine if engine.runs_detached else engine
            killer.kill("19700101000000-0")
            assert not killer.poll(wave).done
            killer.kill(wave.job_id)
        wait_for(lambda: has_ended(waiting[worker]))
        assert not engine.attach(wave) or not any(each.receipt for each in end_of(engine, wave).ended)

    def test_a_worker_that_is_taken_off_a_live_wave_starts_no_more_of_its_tasks(self, bench, gate):
        engine, wave = bench.amr.engine, self.maps(bench, gate.before(MAPPER), 9)
        worker = engine.workers_in_use(frozenset())[1]
        engine.submit(wave)
        while_polling(engine, wave, lambda: len(gate.waiting()) == 3)
        engine.keep_off(wave, frozenset({worker}))
        gate.open()
        ended = end_of(engine, wave).ended
        assert len(ended) == 9
        assert [each.worker for each in ended if each.receipt].count(worker) == 1
        assert all(each.worker == worker and each.reason for each in ended if not each.receipt)
