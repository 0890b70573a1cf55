import re

import pytest

from airflow_amr.model.recipe import OWN_PYTHON, Program, Recipe
from airflow_amr.model.wording import _OPERATOR_ARGUMENTS, for_operator, name_from_path
from tests.bench import REPOSITORY


@pytest.mark.parametrize(
    ("in_a_shell", "in_airflow"),
    [
        ("Use `--replay unconfined`, or `--replay off`.", 'Use `replay="unconfined"`, or `replay=False`.'),
        ("Ship it with `-files`, or use `--overwrite`.", "Ship it with `files`, or use `overwrite=True`."),
        ("Add `-D amr.reduce.group.fields=2`.", 'Add `properties={"amr.reduce.group.fields": "2"}`.'),
        ("Add `-inputformat parquet` and `-numReduceTasks 0`.", 'Add `input_format="parquet"` and `num_reducers=0`.'),
        ("The mapper `gcc -D x` exited. -files needs a value.", "The mapper `gcc -D x` exited. -files needs a value."),
    ],
)
def test_advice_is_respelt_for_an_operator_once(in_a_shell, in_airflow):
    assert for_operator(in_a_shell) == for_operator(in_airflow) == in_airflow


def test_each_respelling_is_an_argument_that_the_operator_has():
    source = (REPOSITORY / "airflow_amr/operators/streaming.py").read_text()  # importing it would need an Airflow home
    arguments = re.findall(r"^        (\w+): ", source[source.index("def __init__") :].partition(") -> None")[0], re.M)
    assert {each.partition("=")[0] for each in _OPERATOR_ARGUMENTS.values()} <= set(arguments)


@pytest.mark.parametrize(
    ("output", "others", "name"),
    [
        ("/data/counts", [], "counts"),
        ("/data/clicks/dt=2026-03-05", [], "clicks/dt=2026-03-05"),
        ("hdfs://nn:8020/logs/2026/03/05", [], "logs/2026/03/05"),
        ("/eu/clicks/dt=1", ["/us/clicks/dt=1", "/eu/clicks/dt=1", "/eu/views/dt=1"], "eu/clicks/dt=1"),
        ("/b/out", ["/a/b/out"], "/b/out"),
        ("/2026", [], "/2026"),
        ("/x/run_2026-W10", [], "x/run_2026-W10"),
    ],
)
def test_a_job_is_named_by_enough_of_its_path(output, others, name):
    assert name_from_path(output, others) == name


def test_jobs_whose_outputs_end_alike_get_different_names(bench):
    bench.write("in.txt", "a\n")
    outputs = ["clicks/dt=2026-03-05", "views/dt=2026-03-05", "eu/clicks/dt=2026-03-05"]
    reports = [bench.run(f"-input in.txt -output {output} -numReduceTasks 0") for output in outputs]
    assert [each.record.plan.name for each in reports] == outputs
    traced = bench.cli("lineage", outputs[2]).stdout
    assert traced.startswith(f"{outputs[2]}: published")


@pytest.mark.parametrize(
    ("argv", "name"),
    [
        (("python3", "-u", "lib/sample.py", "other.py"), "the mapper `sample.py`"),
        (("/usr/bin/awk", "{ print $1 }"), "the mapper `awk`"),
        (("bash", "-c", "sort | ./count.sh"), "the mapper `bash`"),
        ((OWN_PYTHON, "-m", "airflow_amr.runtime.functions", "mapper", "words"), "the mapper `words`"),
        ((), "the identity mapper"),
    ],
)
def test_a_program_is_named_by_its_file(argv, name):
    assert Recipe(Program(argv)).program_name("map") == name
