"""How a wave becomes containers and properties."""

import random
import time
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from airflow_amr.engines import Wave
from airflow_amr.engines.hadoop.containers import count_containers, count_standby_containers, share_out
from airflow_amr.engines.hadoop.follower import should_give_way, why_stuck
from airflow_amr.engines.hadoop.wave_properties import chosen_properties, container_mb, eligible_nodes, wave_properties
from airflow_amr.engines.hadoop.yarn import Application, Node
from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import InputFile, Order, Split, task_name
from airflow_amr.model.recipe import placeholder
from tests.engines.hadoop.support import JOB

MB = 1 << 20
NODES = [Node("a", "/r1", 0, 4096), Node("b", "/r2", 1024, 1024), Node("gpu", "/r2", 0, 8192, 0, ["gpu"])]


def maps(sizes):
    file = InputFile("hdfs://nn/in", sum(sizes), "")
    return tuple(Order(JOB, task_name("map", index), 0, Split(file, 0, size)) for index, size in enumerate(sizes))


@pytest.mark.parametrize(
    ("sizes", "room", "expected"),
    [([1] * 4, 100, 4), ([1] * 10, 3, 3), ([1] * 320, 3, 10), ([127 * MB] * 40, 3, 20), ([900 * MB] * 4, 0, 4)],
)
def test_tasks_share_containers_only_when_they_would_queue(sizes, room, expected):
    assert count_containers(maps(sizes), room) == expected


@pytest.mark.parametrize("seed", range(20))
def test_sharing_out_is_complete_even_and_repeatable(seed):
    chance = random.Random(seed)
    orders = maps([chance.choice([0, MB, 128 * MB]) for _ in range(chance.randint(1, 40))])
    containers = chance.randint(1, len(orders))
    batches = share_out(orders, containers)
    assert sorted(order.task for batch in batches for order in batch) == [order.task for order in orders]
    assert all(batches)
    loads = [sum(order.split.length + MB for order in batch) for batch in batches]
    assert max(loads) - min(loads) <= 129 * MB
    assert share_out(chance.sample(orders, len(orders)), containers) == batches


@pytest.mark.parametrize(
    ("sizes", "reducers", "room", "expected"),
    [
        ([MB], 2, 9, 2),
        ([MB], 20, 3, 3),
        ([MB], 200, 3, 0),
        ([900 * MB], 3, 3, 3),
        ([900 * MB], 4, 3, 0),
        ([1], 1, 0, 0),
    ],
)
def test_reduces_stand_by_only_if_their_containers_fit_at_once(sizes, reducers, room, expected):
    reduces = [Order(JOB, task_name("reduce", index), 0) for index in range(reducers)]
    assert count_standby_containers(reduces, maps(sizes), room) == expected


def test_properties_for_the_cluster_pass_and_those_of_the_computation_do_not():
    passed = {"mapreduce.job.queuename": "reports", "mapreduce.map.memory.mb": "512", "site.billing": "a b=c"}
    kept = {
        "mapreduce.job.reduces": "7",
        "mapreduce.output.fileoutputformat.compress": "true",
        "mapreduce.job.output.key.comparator.class": "X",
        "stream.map.input": "typedbytes",
        "my.separator": "\x01",
    }
    wave = Wave("w", maps([1]), properties=passed | kept)
    assert chosen_properties(wave, {"mapreduce.job.queuename": "default", "a": "b"}) == passed | {"a": "b"}


def test_memory_is_what_was_asked_for_that_stage_or_leaves_room_to_sort():
    def memory(orders, properties):
        wave = Wave("w", orders, properties=properties)
        return container_mb(wave, chosen_properties(wave, {}), {}, NODES[:2])

    reduces = (Order(JOB, "r-00000", 0),)
    asked = {"mapreduce.map.memory.mb": "700", "mapreduce.reduce.memory.mb": "3000"}
    assert (memory(maps([1]), asked), memory(reduces, asked), memory(maps([1]), {})) == (700, 3000, 1424)
    assert memory(reduces, {"mapreduce.map.memory.mb": "700"}) == 1424
    with pytest.raises(UsageError, match="4096 MB at most"):
        memory(reduces, {"mapreduce.reduce.memory.mb": "5000"})
    with pytest.raises(UsageError, match="whole number"):
        memory(maps([1]), {"mapreduce.map.memory.mb": "2g"})


def test_the_master_is_kept_to_allowed_nodes_of_the_partition():
    wave = Wave("w", maps([1]), avoid=frozenset({"a"}))
    assert eligible_nodes(NODES, wave, {"mapreduce.job.node-label-expression": "gpu"}) == NODES[2:]
    properties = wave_properties(wave, {}, {}, eligible_nodes(NODES, wave, {}), 1024)
    assert properties["mapreduce.job.am.strict-locality"] == "/r2/b"


def test_a_sites_garbage_collector_is_not_doubled():
    site = {"mapreduce.admin.map.child.java.opts": "-XX:+UseG1GC"}
    properties = wave_properties(Wave("w", maps([1])), {}, site, NODES, 1024)
    assert "SerialGC" not in properties["mapreduce.map.java.opts"]
    assert "SerialGC" in properties["yarn.app.mapreduce.am.command-opts"]


def test_a_wave_on_one_host_runs_in_a_master_that_has_what_the_task_asked_for():
    wave = Wave("w", maps([1]), on="gpu")
    asked = {"node-label-expression": "gpu", "cpu.vcores": "3", "resource.yarn.io/gpu": "1", "env": "A=b"}
    chosen = {f"mapreduce.map.{name}": value for name, value in asked.items()}
    properties = wave_properties(wave, chosen, {}, eligible_nodes(NODES, wave, chosen), 1024)
    names = ("resource.mb", "resource.cpu-vcores", "resource.yarn.io/gpu", "env")
    assert [properties[f"yarn.app.mapreduce.am.{name}"] for name in names] == ["1280", "3", "1", "A=b"]
    assert properties["mapreduce.job.am.node-label-expression"] == "gpu"
    assert properties["mapreduce.job.am.strict-locality"] == "/r2/gpu"


@pytest.mark.parametrize(
    ("host", "containers", "minutes", "reason"),
    [
        ("a", 0, 9, None),
        ("a", 0, 11, "YARN started nothing on a in 10 minutes. The queue is full."),
        ("b", 0, 0, "b has no room for a container of 1680 MB, since other applications have filled it."),
        ("b", 1, 11, None),
        ("gone", 1, 0, "gone has no running NodeManager that this job may use."),
    ],
)
def test_a_wave_on_one_host_is_stranded_only_for_a_true_reason(host, containers, minutes, reason):
    started = int((time.time() - minutes * 60) * 1000)
    application = Application("id", "ACCEPTED", started, "", "The queue is full.", running_containers=containers)
    assert why_stuck(Wave("w", maps([1]), on=host), application, SimpleNamespace(nodes=lambda: NODES), {}, {}) == reason


def test_a_jvm_option_that_holds_a_credential_is_left_out():
    job = replace(JOB, recipe=replace(JOB.recipe, credentials=("pw",)))
    options = f"-Xmx1g -Dpw={placeholder('pw')} -Dlogin='bob {placeholder('pw')} x' -Da=b"
    wave = Wave(
        "w", (Order(job, "r-00000", 0).given({"pw": "hunter2"}),), properties={"mapred.child.java.opts": options}
    )
    assert chosen_properties(wave, {})["mapred.child.java.opts"].split() == ["-Xmx1g", "-Da=b"]


def test_only_the_youngest_wave_yields_and_only_when_masters_that_wait_fill_the_hosts():
    def job(name, tags="w,amr-wave", containers=1, wanted=1):
        running = {"runningContainers": containers, "resourceRequests": [{"numContainers": wanted}]}
        fields = {"id": name, "state": "RUNNING", "startedTime": 0, "applicationTags": tags, "masterNodeId": "a:8041"}
        return msgspec.convert(fields | running, Application)

    old, young, foreign = job("old"), job("young"), job("foreign", tags="")
    full = [Node("a", "/r", 1536, 512, num_containers=3)]
    assert [should_give_way(each, full, [old, young, foreign]) for each in (old, young)] == [False, True]
    assert not should_give_way(young, full, [job("old", containers=2), young, foreign])
    assert not should_give_way(young, full, [job("old", wanted=0), young, foreign])
