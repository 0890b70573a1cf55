"""Reduces that stand by: what their containers do, and when the engine uses or ends them."""

from contextlib import nullcontext
from types import SimpleNamespace

import pyarrow as pa
import pytest
from msgspec.structs import replace

from airflow_amr.engines import Wave
from airflow_amr.engines.hadoop import standby
from airflow_amr.engines.hadoop.client import write_properties
from airflow_amr.engines.hadoop.wave_properties import job_tag
from airflow_amr.engines.hadoop.yarn import Application, Task
from airflow_amr.model.errors import DamagedError, OutageError
from airflow_amr.model.job import Order, Segment
from airflow_amr.runtime.shuffle.keys import partition_of
from airflow_amr.slice import Settings, Slice
from airflow_amr.storage.filesystems import LOCAL
from tests.engines.hadoop.support import JOB


@pytest.fixture
def orders(tmp_path):
    return [Order(replace(JOB, work=str(tmp_path)), f"r-0000{index}", 0) for index in range(3)]


def reading(order, name):
    return replace(order, segments=(Segment(f"{order.job.work}/{name}", 7, JOB.bundle),))


@pytest.mark.parametrize("containers", [1, 2, 31, 32, 1000, 40_000])
def test_every_reduce_task_gets_a_waking_key(containers):
    keys = pa.array(standby.key_for_each_reducer(containers), pa.large_binary())
    assert sorted(partition_of(keys, JOB.recipe.keys, containers)) == list(range(containers))


def test_a_container_takes_the_segments_of_its_own_orders(orders, monkeypatch):
    monkeypatch.setattr(standby, "PATIENCE_SECONDS", 0)
    with pytest.raises(OutageError, match="was given back"):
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


class Records:
    """YARN's, of an application whose maps have ended and whose reduces stand by. tests/cluster has the real one."""

    def __init__(self, avoid):
        tags = f"maps,{job_tag(JOB.id)},{standby.tag(JOB.id, avoid)}"
        self.application, self.reduces = Application("application_1_1", "RUNNING", 0, application_tags=tags), "RUNNING"

    def applications(self, tag):
        return [self.application] * (tag in self.application.tags)

    def tasks(self, _, kind):
        return [Task(f"task_1_1_{kind}_000000", self.reduces if kind == "r" else "SUCCEEDED")]

    def kill(self, _):
        self.application.state = "KILLED"

    def nodes(self):
        return []


@pytest.fixture
def reduces(orders):
    job = replace(orders[0].job, recipe=replace(JOB.recipe, reducers=len(orders)))
    return Wave("reduces", tuple(replace(order, job=job) for order in orders), avoid=frozenset({"a"}))


@pytest.fixture
def records():
    return Records(frozenset({"a"}))


@pytest.fixture
def engine(tmp_path, records):
    def another():
        write_properties(tmp_path / "core-site.xml", {"fs.defaultFS": "hdfs://nn"})
        settings = {"home": str(tmp_path), "engine": "hadoop", "cluster": {"conf_dir": str(tmp_path)}}
        opened = Slice(Settings.build(settings)).engine
        opened._yarn, opened._clear_staging = records, lambda _: None
        return opened

    return another


def test_the_first_reduces_go_to_their_standby_and_any_later_driver_finds_them_there(engine, records, reduces):
    first = engine()
    assert not first.attach(reduces)
    first.submit(reduces)
    assert (first.attach(reduces), engine().attach(reduces), records.application.state) == (True, True, "RUNNING")


@pytest.mark.parametrize("change", ["other hosts", "a rerun", "only some", "one host", "it gave up"])
def test_any_other_wave_ends_the_standby_and_is_started_by_itself(engine, records, reduces, change):
    records.reduces = "SUCCEEDED" if change == "it gave up" else "RUNNING"
    changes = {
        "other hosts": {"avoid": frozenset({"a", "b"})},
        "a rerun": {"orders": tuple(replace(order, number=1) for order in reduces.orders)},
        "only some": {"orders": reduces.orders[1:]},
        "one host": {"on": "b"},
    }
    # These records have no node to start it on. That ends a wave for one host, and is an outage for any other.
    with nullcontext() if change == "one host" else pytest.raises(OutageError):
        engine().submit(replace(reduces, **changes.get(change, {})))
    assert (records.application.state, standby.is_handed_over(LOCAL, reduces.orders)) == ("KILLED", False)


def test_killing_a_job_ends_its_standby_though_its_maps_are_done(engine, records, reduces):
    following = engine()
    following._followers["maps"] = SimpleNamespace(done=True)
    following.kill(JOB.id)
    assert records.application.state == "KILLED"
