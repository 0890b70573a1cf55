import os
import subprocess
import sys
import threading
from types import ModuleType

import pytest

from airflow_amr.functions import batch
from airflow_amr.model.errors import UsageError
from airflow_amr.planning.dialect import parse
from airflow_amr.storage.filesystems import LOCAL

JOB = """
import dataclasses, enum, functools, re
from collections import namedtuple

STOP = {"a", "an", "the", "of", "and", "or"}
Pair = namedtuple("Pair", "word size")
Size = enum.Enum("Size", "SHORT LONG")

@dataclasses.dataclass
class Rule:
    longest: int = 3

@functools.cache
def size_of(word, rule=Rule):
    return size_of(word[:-1]) if word[-1] == "s" else Size.LONG if len(word) > rule().longest else Size.SHORT

def make(pattern):
    def mapper(_, line):
        for word in pattern.findall(line):
            if word not in STOP and word not in {"x", "y", "z", "the"}:
                yield Pair(word, size_of(word).name)
    return mapper

mapper = make(re.compile("[a-z]+"))
"""
SNAPSHOT = """
import job, sys
from airflow_amr.planning.functions import snapshot
sys.stdout.buffer.write(snapshot(job.mapper, ""))
"""
USE = """
import sys
from airflow_amr.runtime.functions.protocol import SnapshotReader
print(*map(tuple, SnapshotReader(sys.stdin.buffer).load()(None, "the cats of x purred")))
"""


def python(code, folder, seed="0", **options):
    environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment, **options)


def request(tmp_path, options="", **functions):
    return parse(LOCAL, f"-input a -output b {options}", files_base=str(tmp_path), data_base="/", functions=functions)


def test_a_snapshot_is_the_same_in_every_process_and_needs_no_source(tmp_path):
    source = tmp_path / "job.py"
    source.write_text(JOB)
    # The first compiles the module, and the others load its bytecode.
    (snapshot,) = {python(SNAPSHOT, tmp_path, seed) for seed in "123"}
    source.write_text(JOB.replace("int = 3", "int = 30"))
    assert python(SNAPSHOT, tmp_path) != snapshot
    assert python(USE, "/", input=snapshot) == b"('cats', 'SHORT') ('purred', 'LONG')\n"


def test_the_decorator_imports_nothing_heavy():
    code = "import sys, airflow_amr.functions; print({'pyarrow', 'numpy', 'msgspec'} & set(sys.modules))"
    assert python(code, "/") == b"set()\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def words(k, v): yield Variable.get('a'), v", "The mapper words uses Variable, from airflow.sdk"),
        ("def words(k, v): yield helper()\ndef helper(): return [x for x in sdk.conf]", "uses sdk, from airflow.sdk"),
        ("def words(k, v):\n from airflow.sdk import conf", "The mapper words imports airflow.sdk"),
        ("ALL = [Variable('a')]\ndef words(k, v): yield ALL", "uses a Variable, from airflow.sdk"),
    ],
)
def test_a_function_that_needs_airflow_is_refused_by_name(tmp_path, source, message):
    from airflow import sdk

    dag_file = vars(ModuleType("unusual_prefix_dag")) | {"Variable": sdk.Variable, "sdk": sdk}
    exec(source, dag_file)
    with pytest.raises(UsageError, match=message):
        request(tmp_path, mapper=dag_file["words"])


@pytest.mark.parametrize(
    ("options", "functions", "message"),
    [
        ("", {"mapper": lambda line: ()}, "takes two arguments"),
        ("", {"reducer": batch(lambda key, values: ())}, "takes one argument"),
        ("", {"mapper": lambda key, value, lock=threading.Lock(): ()}, "cannot be sent to workers .*lock"),  # noqa: B008
        ("-mapper cat", {"mapper": lambda key, value: ()}, "-mapper is given as both"),
        ("-mapper py:words", {}, "py:module:function"),
        ("-mapper py:no_such_module:words", {}, "No module named 'no_such_module'"),
        ("-reducer py:json:total", {}, "has no attribute 'total'"),
        ("-reducer py:math:pi", {}, "must be a function"),
    ],
)
def test_a_mistake_is_refused_before_the_start(tmp_path, options, functions, message):
    with pytest.raises(UsageError, match=message):
        request(tmp_path, options, **functions)
