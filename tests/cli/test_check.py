"""`amr check` foretells what the audit of the same job does, and says why."""

import json
import shlex

import pytest

from tests.bench import MAPPER, WORD_COUNT, prose


def check(bench, *more):
    return bench.cli("check", *shlex.split(WORD_COUNT), *more)


def test_it_reads_only_a_sample_and_leaves_nothing(bench):
    bench.word_count("a few words\n" * 1_000_000)
    before = set(bench.folder.rglob("*"))
    done = check(bench, "-D", "mapred.job.nam=x", "--json")
    answer = json.loads(done.stdout)
    assert done.returncode == 0
    assert [(each["stage"], each["audit"], each["exact"]) for each in answer["stages"]] == [
        ("map", "sampled", True),
        ("reduce", "sampled", True),
    ]
    assert 0 < answer["stages"][0]["units"] < 250_000
    assert "misspelling of mapred.job.name" in answer["warnings"][0]
    assert not [path for path in set(bench.folder.rglob("*")) - before if path.is_file() or path.name == "out"]


@pytest.mark.parametrize(
    ("prelude", "code", "said"),
    [
        ("import time; print('%d\\t1' % time.time())", 1, ["such as the clock", "first  run: ", "second run: "]),
        ("open('{folder}/saved', 'w')", 1, ["outside its folder", "--replay unconfined", "--replay off"]),
        ("1 / 0", 2, ["failed", "ZeroDivisionError"]),
    ],
)
def test_what_would_stop_the_job_is_explained(bench, prelude, code, said):
    bench.word_count(prose(50), mapper=f"{prelude.format(folder=bench.folder)}\n{MAPPER}")
    done = check(bench)
    assert done.returncode == code
    assert [words for words in said if words not in done.stdout] == []
    assert not (bench.folder / "saved").exists()


def test_every_option_that_is_not_supported_is_named(bench):
    done = check(bench, "-io", "typedbytes", "-partitioner", "com.example.ByDay")
    assert done.returncode == 2
    assert "typedbytes" in done.stderr and "com.example.ByDay" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "code", "audits"),
    [
        ("--workers 3 --overwrite --accountability=1 --engine embedded --drill drop", 1, ["unverifiable", "sampled"]),
        ("--replay map=off,reduce=unconfined", 0, ["scanned", "whole"]),
    ],
)
def test_it_takes_the_options_of_amr_run_and_foretells_their_effect(bench, options, code, audits):
    bench.word_count(prose(50), f"import time; print('%d\\t1' % time.time())\n{MAPPER}")
    done = check(bench, *options.split(), "--json")
    assert (done.returncode, [each["audit"] for each in json.loads(done.stdout)["stages"]]) == (code, audits)
