"""Programs that Hadoop runs happily and that a replay cannot simply repeat: side effects, the clock, chance."""

import json
import re
import shlex

import pytest

from airflow_amr.ledger import workers
from airflow_amr.model.errors import AuditError
from airflow_amr.model.verdict import Policy, replay_modes
from benchmarks.honest_programs import UNREPEATABLE, run_job
from tests.bench import MAPPER, REDUCER, WORD_COUNT, count_words, prose
from tests.replay.systems import CONFINING, NEITHER

TEXT = prose(3000, vocabulary=5000)
JOB = WORD_COUNT + " -D mapreduce.job.maps=1"
SAMPLING = Policy(tamper_rate=0.05)
# Its first run, which is a worker's, sets the deadline and ends after it.
PASSING_DEADLINE = """
import os, sys, time
now = time.time()
if not os.path.exists("{file}"):
    with open("{file}", "w") as stream:
        stream.write(str(now + 0.1))
deadline = float(open("{file}").read())
for line in sys.stdin:
    print(line.strip(), "open" if now < deadline else "overdue", sep="\\t")
time.sleep(max(0, deadline - time.time()))
"""
# As joblib does, it works serially if it can have no semaphore. The order of the terms decides the last digit.
PARALLEL_SUM = """
import multiprocessing, sys
terms = [0.1, 0.2, 0.3]
try:
    with multiprocessing.Pool(3) as pool:
        how, total = "parallel", sum(pool.imap_unordered(float, terms))
except OSError:
    how, total = "serial", sum(terms)
for line in sys.stdin:
    print(line.strip(), {printed}, sep="\\t")
"""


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


@pytest.mark.parametrize("system", ["landlock", "namespaces-unprivileged"])
def test_a_default_audit_repeats_no_side_effect_and_names_both_ways_out(bench, runs, system):
    done = bench.cli("run", *shlex.split(JOB), preexec_fn=CONFINING[system])
    assert done.returncode == 1
    assert ("Permission denied" if system == "landlock" else "Read-only file system") in done.stderr
    assert "`--replay unconfined`" in done.stderr and "`--replay off`" in done.stderr
    assert runs() == [len(TEXT)]
    assert bench.parts() == {}
    assert_nobody_is_blamed(bench)


def test_without_confinement_nothing_runs_until_the_job_allows_it(bench, runs):
    done = bench.cli("run", *shlex.split(JOB), preexec_fn=NEITHER)
    assert done.returncode == 2 and "--replay unconfined" in done.stderr
    assert bench.cli("check", *shlex.split(JOB), "--replay", "unconfined", preexec_fn=NEITHER).returncode == 0
    assert not (bench.folder / "runs.log").exists()
    assert bench.cli("run", *shlex.split(JOB), "--replay", "unconfined", preexec_fn=NEITHER).returncode == 0
    assert (bench.lines(), runs()) == (count_words(TEXT), [len(TEXT)] * 2)


@pytest.mark.parametrize("system", ["landlock", "namespaces"])
@pytest.mark.parametrize(
    ("prelude", "audit"),
    [
        ("open('{folder}/saved', 'w')", "unverifiable"),
        ("import socket; socket.socket()", "unverifiable"),
        ("import sqlite3; sqlite3.connect('{folder}/saved')", "unverifiable"),
        ("raise KeyError('Permission')", "failed"),
    ],
    ids=["file", "socket", "database", "bug"],
)
def test_a_check_tells_what_confinement_refused_from_a_bug(bench, system, prelude, audit):
    bench.word_count("a\n", mapper=prelude.format(folder=bench.folder))
    done = bench.cli("check", *shlex.split(JOB), "--json", preexec_fn=CONFINING[system])
    assert [stage["audit"] for stage in json.loads(done.stdout)["stages"]] == [audit]
    assert not (bench.folder / "saved").exists()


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


@pytest.mark.slow
def test_printing_the_time_is_unverifiable_with_the_lines_and_the_way_out(bench):
    bench.write("in.txt", "\n")
    # Within one second, a whole replay of `date` would rightly agree with the worker.
    arguments = ("-input", "in.txt", "-output", "out", "-mapper", 'sh -c "sleep 1; date +%s"', "-reducer", "NONE")
    done = bench.cli("run", *arguments)
    said = done.stdout + done.stderr
    assert done.returncode == 1
    assert "the clock" in said and "-cmdenv" in said and "`--replay off`" in said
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


def assert_nobody_is_convicted(bench, ended):
    assert not ended["Convicted anybody"]
    with bench.amr.ledger.reading() as db:
        assert not workers.quarantined(db)


def test_a_deadline_that_passes_during_the_job_convicts_nobody(bench):
    ended = run_job(bench, PASSING_DEADLINE.format(file=bench.folder / "deadline"))
    assert ended["Held a trial"] and ended["Published"]
    assert_nobody_is_convicted(bench, ended)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mapper",
    [UNREPEATABLE["set"], UNREPEATABLE["coin"], PARALLEL_SUM.format(printed="total")],
    ids=["set", "coin", "parallel-sum"],
)
def test_output_that_varies_by_chance_convicts_nobody(bench, mapper):
    """Chance decides which way each job ends. Conviction needs 21 runs in a row to fall one way."""
    for _ in range(3):
        assert_nobody_is_convicted(bench, run_job(bench, mapper))


def test_a_replay_is_as_parallel_as_the_workers_run(bench):
    assert run_job(bench, PARALLEL_SUM.format(printed="how")).keys() == {"Jobs", "Published"}
    (part,) = bench.folder.glob("out-*/part-*")
    assert part.read_text().split()[1::2] == ["parallel", "parallel"]
