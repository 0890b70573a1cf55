"""Whole jobs whose programs are functions."""

import json
import os
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from airflow_amr.functions import batch
from airflow_amr.model.errors import ProgramError
from tests.bench import WORD_COUNT, Bench, count_words, prose
from tests.runtime.functions.running import findings, run, sources

TEXT = prose(14_000) + '123 "quoted" back\\slash caf\udce9 true ␉\n'


def words(_, line):
    for word in line.split():
        yield word, 1


def total(word, counts):
    yield word, sum(counts)


@batch
def batch_words(rows):
    lists = pc.ascii_split_whitespace(rows["line"])
    flat = pc.list_flatten(lists)
    table = pa.table({"word": flat, "count": pa.repeat(1, len(flat)), "source_row": pc.list_parent_indices(lists)})
    return table.filter(pc.not_equal(flat, ""))


@batch
def batch_total(rows):
    return (
        rows.group_by("key")
        .aggregate([("value", "sum"), ("source_row", "max")])
        .rename_columns(["word", "count", "source_row"])[::-1]
    )


@pytest.fixture(scope="module")
def scripts_parts(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("scripts")) as bench:
        bench.word_count(TEXT.encode(errors="surrogateescape"))
        bench.run(WORD_COUNT, policy=None)
        assert bench.lines() == count_words(TEXT)
        return bench.parts()


@pytest.mark.parametrize(("mapper", "reducer"), [(words, total), (batch_words, batch_total)])
def test_word_count_gives_the_scripts_parts_with_sampled_audits_and_exact_traces(bench, scripts_parts, mapper, reducer):
    bench.write("in.txt", TEXT.encode(errors="surrogateescape"))
    report = run(bench, "-input in.txt -output out -numReduceTasks 2", mapper=mapper, combiner=reducer, reducer=reducer)

    assert bench.parts() == scripts_parts
    assert findings(report) == {(stage, "sample", True) for stage in ("map", "combine", "reduce")}
    for number in (1, 3000):
        word = scripts_parts["part-00000"].split(b"\n")[number - 1].split(b"\t")[0].decode(errors="surrogateescape")
        expected = [index for index, line in enumerate(TEXT.split("\n"), 1) if word in line.split()]
        assert [record["line"] for record in sources(bench, f"out/part-00000:{number}")] == expected


@pytest.mark.slow
def test_a_worker_that_cheats_inside_a_batch_function_is_convicted(bench):
    @batch
    def cheat(rows):
        honest = batch_words(rows)
        return honest.filter(np.arange(len(honest)) % 50 > 0) if os.environ["AMR_WORKER"] == "local-1" else honest

    bench.write("in.txt", text := prose(14_000))
    report = run(bench, "-input in.txt -output out", mapper=cheat, reducer=total)
    assert list(report.convicted) == ["local-1"]
    assert bench.lines() == count_words(text)


@pytest.mark.parametrize("reducer", [total, batch_total])
def test_a_group_may_be_larger_than_a_chunk(bench, reducer):
    bench.write("in.txt", text := "a b\n" + "hot hot hot hot z\n" * 100_000 + "y\n")
    report = run(bench, "-input in.txt -output out", mapper=batch_words, reducer=reducer)
    assert bench.lines() == count_words(text)
    assert {exact for _, _, exact in findings(report)} == {True}


def test_types_reach_the_reducer_and_the_part_is_plain_text(bench):
    def mapper(_, line):
        print("not a record")
        yield from [(1, 1.0), ("1", "1.0"), ((line, 2), {"tab\t": (None, b"\xff")}), (None, "a\nb")]

    def reducer(key, values):
        yield repr(key), ascii(next(values))  # and leaves the other values unread
        if key is None:
            yield from [(None, "only a value"), ("only a key", None), (("a", 1), (2.5, [1, "x"]))]

    bench.write("in.txt", "x\nx\n")
    run(bench, "-input in.txt -output out", mapper=mapper, reducer=reducer)
    assert bench.parts()["part-00000"].decode().splitlines() == [
        "'1'\t'1.0'",
        "1\t1.0",
        "None\t'a\\nb'",
        "only a value",
        "only a key",
        'a\t1\t2.5\t[1, "x"]',
        "('x', 2)\t{'tab\\t': (None, b'\\xff')}",
    ]


def add_texts(word, counts):
    yield word, sum(map(int, counts))


@pytest.mark.parametrize(
    ("options", "functions"),
    [
        ("-reducer 'python3 reducer.py'", {"mapper": words, "combiner": total}),
        ("-mapper 'python3 mapper.py'", {"combiner": add_texts, "reducer": batch_total}),
        ("-combiner 'python3 reducer.py'", {"mapper": batch_words, "reducer": add_texts}),
        ("-D mapreduce.job.maps=1", {"mapper": words, "combiner": total}),
    ],
)
def test_functions_mix_with_scripts_and_the_identity(bench, options, functions):
    bench.word_count(text := prose(200, vocabulary=50) + '7 "a"\n')
    run(bench, f"-input in.txt -output out -files mapper.py,reducer.py {options}", policy=None, **functions)
    assert bench.lines() == count_words(text)


def test_key_field_options_see_a_tuples_members(bench):
    def mapper(key, value, factor):
        yield (key, int(value) * factor), None

    bench.write("in.txt", "".join(f"{name}\t{number}\n" for number in (9, 100, -1) for name in "abc"))
    options = (
        "-inputformat KeyValueTextInputFormat -numReduceTasks 2 -partitioner KeyFieldBasedPartitioner "
        "-D mapreduce.job.output.key.comparator.class=KeyFieldBasedComparator "
        "-D mapreduce.partition.keypartitioner.options=-k1,1 -D 'mapreduce.partition.keycomparator.options=-k1,1 -k2nr'"
    )
    run(bench, f"-input in.txt -output out {options}", policy=None, mapper=partial(mapper, factor=2))
    by_name = {name: "".join(f"{name}\t{number}\n" for number in (200, 18, -2)).encode() for name in "abc"}
    assert set(bench.parts().values()) == {by_name["a"] + by_name["c"], by_name["b"]}


def test_a_batch_function_can_use_pandas_but_does_not_pay_for_it_otherwise(bench):
    pytest.importorskip("pandas")

    @batch
    def mapper(rows):
        import sys

        rows.group_by("line").aggregate([])
        loaded = "pandas" in sys.modules
        return pa.Table.from_pandas(rows.to_pandas().assign(loaded=loaded))

    bench.write("in.txt", "a\n")
    run(bench, "-input in.txt -output out -numReduceTasks 0 -D mapreduce.job.maps=1", policy=None, mapper=mapper)
    assert bench.lines() == [b"a\tfalse"]


@pytest.mark.slow
def test_a_generator_runs_without_numpy_and_may_yield_more_than_a_chunk(bench):
    def mapper(_, line):
        import sys

        yield from ((line, "numpy" in sys.modules) for _ in range(200_000))

    bench.write("in.txt", "first\nsecond\n")
    report = run(bench, "-input in.txt -output out -numReduceTasks 0 -D mapreduce.job.maps=1", mapper=mapper)
    assert bench.parts() == {"part-00000": b"first\tfalse\n" * 200_000 + b"second\tfalse\n" * 200_000}
    assert findings(report) == {("map", "whole", True)}


def divide(_, line):
    yield line, 1 / int(line)


def imports_airflow_by_stealth(_, line):
    yield __import__("airflow").__name__, 1


@pytest.mark.parametrize(
    ("mapper", "message"),
    [
        (divide, r"(?s)in.txt at offset 4\..*in divide.*ZeroDivisionError"),
        (lambda _, line: ("ab", "cd"), "gave a str that is not a pair"),
        (imports_airflow_by_stealth, "imports Airflow, which workers do not have"),
        (batch(lambda rows: rows.select(["line"])), "returned the columns line. Return a key, any values, and source"),
        (batch(lambda rows: {"key": ["a"], "source_row": [len(rows)]}), "not the number of one of its 4 input rows"),
    ],
)
def test_a_mistake_is_named(bench, mapper, message):
    bench.write("in.txt", "1\n2\n0\n4\n")
    once = "-D mapreduce.job.maps=1 -D mapreduce.map.maxattempts=1 -D mapreduce.reduce.maxattempts=1"
    with pytest.raises(ProgramError, match=message):
        run(bench, f"-input in.txt -output out {once}", mapper=mapper)


def test_the_command_line_names_functions_and_ships_the_modules_that_they_use(bench):
    bench.write("in.txt", "a B b\n")
    bench.write("tidy/case.py", "def fold(word):\n    return word.lower()\n")
    bench.write(
        "count.py",
        "import tidy.case\n"
        "def words(_, line):\n    return [(tidy.case.fold(word), 1) for word in line.split()]\n"
        "def total(word, counts):\n    yield word, sum(counts)\n",
    )
    done = bench.cli(
        "run",
        *["-input", "in.txt", "-output", "out", "-mapper", "py:count:words", "-reducer", "py:count:total", "--json"],
    )
    assert json.loads(done.stdout)["published"], done.stderr
    assert bench.lines() == [b"a\t1", b"b\t2"]
