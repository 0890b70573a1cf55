"""Programs that Hadoop runs happily and that a replay cannot simply repeat: side effects, the clock, chance."""

import json
import re
import shlex

import pytest

from airflow_amr.model.errors import AuditError
from airflow_amr.model.verdict import Policy, replay_modes
from airflow_amr.replay import confine
from tests.support import MAPPER, REDUCER, WORD_COUNT, count_words, prose

TEXT = prose(3000, vocabulary=5000)
JOB = WORD_COUNT + " -D mapreduce.job.maps=1"
WITHOUT_LANDLOCK = """
import platform
platform.machine = lambda: "one that Landlock is not used on"
"""
SAMPLING = Policy(tamper_rate=0.05)


@pytest.fixture
def runs(bench):
    """A word count whose mapper also appends a line to this file, to say how much it has read."""
    log = bench.folder / "runs.log"
    counting = f"import io, sys\ntext = sys.stdin.read()\nopen('{log}', 'a').write(f'{{len(text)}}\\n')\n"
    bench.word_count(TEXT, mapper=f"{counting}sys.stdin = io.StringIO(text)\n{MAPPER}")
    return lambda: list(map(int, log.read_text().split()))


def assert_nobody_is_blamed(bench):
    report = bench.last_report()
    assert report.convicted == report.suspects == []


@pytest.mark.parametrize("by_system", [True, False], ids=["system", "shim"])
def test_a_default_audit_repeats_no_side_effect_and_names_both_ways_out(bench, runs, by_system):
    if by_system and not confine.can_confine():
        pytest.skip("needs Landlock")
    bench.write("site/sitecustomize.py", WITHOUT_LANDLOCK)
    done = bench.cli("run", *shlex.split(JOB), env={} if by_system else {"PYTHONPATH": str(bench.folder / "site")})
    assert done.returncode == 1
    assert ("a replay may not change" in done.stderr) != by_system
    assert 'replay="unconfined"' in done.stderr and "replay=False" in done.stderr
    assert runs() == [len(TEXT)]
    assert bench.parts() == {}
    assert_nobody_is_blamed(bench)


@pytest.mark.parametrize(("mode", "times", "method"), [("unconfined", 2, "whole"), ("off", 1, "scan")])
def test_both_ways_out_publish_and_never_run_a_part_of_the_input(bench, runs, mode, times, method):
    report = bench.run(JOB, Policy(tamper_rate=0.05, replay=replay_modes({"map": mode})))
    assert bench.lines() == count_words(TEXT)
    assert runs() == [len(TEXT)] * times
    methods = {stage.stage: stage.method for attempt in report.attempts for stage in attempt.verdict.stages}
    assert methods == {"map": method, "reduce": "sample"}


def test_a_file_that_a_reducer_saves_is_not_overwritten_with_a_samples_result(bench):
    saved = bench.folder / "saved.txt"
    saving = f"import sys\nsys.stdout = open('{saved}', 'w')\n"
    bench.word_count(TEXT, reducer=saving + REDUCER)
    with pytest.raises(AuditError, match="unconfined"):
        bench.run(JOB.replace("-numReduceTasks 2", ""), SAMPLING)
    assert sorted(saved.read_bytes().splitlines()) == count_words(TEXT)


def test_scratch_files_are_no_side_effect(bench):
    bench.write("in.txt", TEXT)
    bench.write("run.sh", "cat > $TMPDIR/all; sort $TMPDIR/all > sorted; echo sorted > /dev/stderr; cat sorted")
    assert bench.run("-input in.txt -output out -files run.sh -mapper run.sh -reducer NONE").published


def test_printing_the_time_is_unverifiable_with_the_lines_and_the_way_out(bench):
    bench.write("in.txt", "\n")
    # Within one second, a whole replay of `date` would rightly agree with the worker.
    arguments = ("-input", "in.txt", "-output", "out", "-mapper", 'sh -c "sleep 1; date +%s"', "-reducer", "NONE")
    done = bench.cli("run", *arguments)
    said = done.stdout + done.stderr
    assert done.returncode == 1
    assert "the clock" in said and "-cmdenv" in said and "replay=False" in said
    assert len(set(re.findall(r"\b\d{10}\b", said))) >= 2
    assert bench.parts() == {}
    assert_nobody_is_blamed(bench)
    assert json.loads(bench.cli("run", *arguments, "--replay", "off", "--json").stdout)["published"]


def test_random_numbers_with_no_seed_of_the_scripts_own_can_be_replayed(bench):
    bench.word_count(TEXT, mapper="import random, sys\nfor line in sys.stdin: print(f'{random.randrange(9)}\\t1')")
    report = bench.run(JOB, SAMPLING)
    assert {attempt.state for attempt in report.attempts} == {"passed"}
    assert sum(int(line.split()[1]) for line in bench.lines()) == 3000


def test_lines_in_an_order_that_varies_pass_as_a_multiset(bench):
    bench.write("in.txt", TEXT)
    report = bench.run("-input in.txt -output out -mapper 'sort -R' -reducer NONE")
    assert [attempt.verdict.stages[0].unordered for attempt in report.attempts] == [True, True]
    assert bench.lines() == sorted(f"{line}\t".encode() for line in TEXT.splitlines())
