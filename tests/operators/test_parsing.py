"""What happens when a DAG file is parsed."""

import subprocess
import sys
from pathlib import Path

import pytest
from airflow.sdk import DAG, Asset, task

from airflow_amr.model.errors import UsageError
from airflow_amr.operators.arguments import command_words
from airflow_amr.operators.audit import AuditOperator, audited_job
from airflow_amr.operators.streaming import StreamingMapReduceOperator
from airflow_amr.planning.dialect import parse
from airflow_amr.sensors import AuditedDatasetSensor
from airflow_amr.storage.filesystems import LOCAL

JOB = {"input_paths": "/in", "output_path": "/out", "mapper": "cat"}
NO_PATHS = {"input_paths": None, "output_path": None}


@pytest.fixture(autouse=True)
def dag():
    with DAG("parsed") as dag:
        yield dag


def test_parsing_a_dag_imports_neither_pyarrow_nor_the_ledger():
    script = (
        "import runpy, sys, airflow_amr.sensors, airflow_amr.hooks\n"
        f"runpy.run_path({str(Path(__file__).parents[2] / 'dags/word_count.py')!r})\n"
        "print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "airflow_amr.operators.audit" in modules
    assert not {"pyarrow", "numpy", "airflow_amr.ledger", "airflow_amr.slice", "airflow_amr.storage"} & set(modules)


def test_typed_arguments_give_the_request_that_the_command_gives():
    typed = {
        "input_paths": ["/a", "/b/*.{gz,bz2}"],
        "output_path": "/out",
        "mapper": "python3 m.py 'two words'",
        "combiner": "cat",
        "reducer": "uniq -c",
        "files": ["m.py", "list.txt#stop"],
        "archives": "lib.zip",
        "num_reducers": 3,
        "num_maps": "5",
        "group_fields": 1,
        "properties": {"mapreduce.output.fileoutputformat.compress": True, "stream.num.map.output.key.fields": 2},
        "env": {"NAME": "a b=c"},
        "partitioner": "org.apache.hadoop.mapred.lib.KeyFieldBasedPartitioner",
        "input_format": "org.apache.hadoop.mapred.KeyValueTextInputFormat",
        "output_format": "org.apache.hadoop.mapred.TextOutputFormat",
    }
    command = """hadoop jar s.jar -D mapreduce.job.maps=5 -D amr.reduce.group.fields=1
        -D mapreduce.output.fileoutputformat.compress=true -D stream.num.map.output.key.fields=2
        -files m.py,list.txt#stop -archives lib.zip -input '/a,/b/*.{gz,bz2}' -output /out
        -mapper "python3 m.py 'two words'" -combiner cat -reducer 'uniq -c' -numReduceTasks 3 -cmdenv 'NAME=a b=c'
        -partitioner org.apache.hadoop.mapred.lib.KeyFieldBasedPartitioner
        -inputformat org.apache.hadoop.mapred.KeyValueTextInputFormat
        -outputformat org.apache.hadoop.mapred.TextOutputFormat"""
    first, second = (
        parse(LOCAL, command_words(given), files_base="/dags", data_base="/data")
        for given in (typed, {"streaming_args": command})
    )
    assert first == second
    assert (first.recipe.reducers, first.recipe.keys.group_fields, len(first.inputs)) == (3, 1, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_paths": None}, "no input"),
        ({"input_paths": []}, "no input"),
        ({"output_path": None}, "no output"),
        ({"input_paths": ["/a", ""]}, "empty"),
        ({"num_reducers": -1}, "whole number"),
        ({"mapper": ["python3", "m.py"]}, "one value"),
        ({"env": ["A=1"]}, "dict"),
        ({"streaming_args": "-reducr cat"}, "Did you mean -reducer"),
        ({"streaming_args": "-input /logs/{{ ds }} -reducr cat"}, "Did you mean -reducer"),
        ({"streaming_args": "-mapper wc"}, "both 'wc' and 'cat'"),
        ({"streaming_args": "-reducer cat | sort"}, "needs a shell"),
        ({"overwrite": "maybe"}, "True or False"),
        ({"audit": "{{ params.audit }}"}, "cannot be templates"),
        ({"online": True, "audit": False}, "online"),
        ({"audit": False, "accountability": 1}, "would do nothing"),
        ({"audit": False, "drill": "local-1"}, "wrong output"),
        ({"drill": {"workers": ["local-1"], "misbehaviour": "sulk"}}, "no drill named"),
        ({"drill": {"workers": ["local-1"], "rat": 1}}, "no 'rat'"),
        ({"replay": "sometimes"}, "replay is"),
        ({"replay": False, "audit_args": {"replay": True}}, "different values"),
        ({"accountability": 99.99}, "chance of catching"),
        ({"tamper_rate": "1%"}, "give a number"),
        ({"shards": 0}, "shards"),
        ({"deadline": "soon"}, "deadline"),
        ({"on_conviction": "ops@example.com"}, "notifier"),
    ],
)
def test_a_mistake_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        audited_job("job", **JOB | arguments)


def test_what_only_a_run_will_know_is_let_through(dag):
    given = task(lambda: None, task_id="given")()
    for number, arguments in enumerate(
        [
            NO_PATHS | {"streaming_args": "{{ params.command }}"},
            NO_PATHS | {"streaming_args": "{% for day in params.days %} -input /{{ day }} {% endfor %} -output /o"},
            NO_PATHS | {"streaming_args": "-input /{{ macros.ds_add(ds, -1) | replace('-', '/') }} -output /o"},
            NO_PATHS | {"streaming_args": given},
            {"streaming_args": ["-D{{ params.pair }}", "{{ params.option }}", "value"]},
            {"num_maps": lambda context, jinja_env: 2, "drill": "{'workers': ['local-1'], 'stage': None}"},
            {"input_paths": given, "properties": given, "num_reducers": "{{ params.n }}", "overwrite": given},
            {"accountability": "{{ params.p }}", "drill": {"workers": ["{{ params.worker }}"]}},
        ]
    ):
        audited_job(f"job{number}", **JOB | arguments)
    assert dag.get_task("job6.job").upstream_task_ids == {"given"}


def test_only_an_audited_job_can_be_audited_and_outlets_belong_to_its_audit():
    with pytest.raises(UsageError, match="has audit=False"):
        AuditOperator(task_id="a", job=StreamingMapReduceOperator(task_id="plain", audit=False, **JOB))
    with pytest.raises(UsageError, match="not a StreamingMapReduceOperator"):
        AuditOperator(task_id="b", job=AuditedDatasetSensor(task_id="sensor", path="/in"))
    with pytest.raises(UsageError, match="give the StreamingMapReduceOperator"):
        AuditOperator(task_id="c", job="count")
    with pytest.raises(UsageError, match="Move outlets"):
        StreamingMapReduceOperator(task_id="d", outlets=[Asset("counts")], **JOB)


def test_a_group_shares_out_its_arguments_and_downstream_waits_for_the_audit(dag):
    before, after = (task(lambda: None, task_id=name)() for name in ("before", "after"))
    group = audited_job(
        "count", **JOB, retries=3, trigger_rule="all_done", outlets=[Asset("a")], shards=2, audit_args={"queue": "safe"}
    )
    before >> group >> after
    job, shard, audit = (dag.get_task(f"count.{name}") for name in ("job", "audit_shard", "audit"))
    assert [each.queue for each in (job, shard, audit)] == ["default", "safe", "safe"]
    assert [each.retries for each in (job, shard, audit)] == [3, 3, 3]
    assert (job.trigger_rule, audit.trigger_rule, job.outlets, len(audit.outlets)) == ("all_done", "all_success", [], 1)
    assert audit.upstream_task_ids == {"count.job", "count.audit_shard"}
    assert (job.upstream_task_ids, after.operator.upstream_task_ids) == ({"before"}, {"count.audit"})


def test_deferrable_follows_airflows_setting(monkeypatch):
    assert not audited_job("first", **JOB).job.deferrable
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "True")
    group = audited_job("second", **JOB)
    assert [group.job.deferrable, group.audit.deferrable] == [True, True]
    assert AuditedDatasetSensor(task_id="sensor", path="/in").deferrable
