"""Rule 5 where it is easiest to break: state that a sample misses, and files that go by several names."""

import pytest

from airflow_amr.model.errors import UsageError
from airflow_amr.model.verdict import Policy
from airflow_amr.slice.settings import Settings
from airflow_amr.tracing import FileId, Tracer, export, trace
from tests.provenance.support import AWK_WORD_COUNT, RECOUNT, awk_job, job_at, kinds, numbers

STALE_AFTER_A_BAD_LINE = """
import sys
key = value = ""
for line in sys.stdin:
    if "," in line:
        key, value = line.split(",")
    print(key, value.strip(), sep="\\t")
"""
MAP_ONLY = "-input in.csv -output out -mapper 'python3 m.py' -file m.py -numReduceTasks 0 -D mapreduce.job.maps=1"


def write_rows(bench, bad=None):
    bench.write("in.csv", "".join("bad\n" if line == bad else f"k{line},{line}\n" for line in range(1, 8001)))
    bench.write("m.py", STALE_AFTER_A_BAD_LINE)


def test_a_trace_says_when_exact_rests_on_a_sample(bench):
    write_rows(bench)
    bench.run(MAP_ONLY)
    said = bench.cli("trace", "out/part-00000:5000").stderr
    assert "1 record in 1 file, exact" in said
    assert "Exact if no state is kept between records or groups by the mapper of out" in said


@pytest.mark.parametrize("policy", [Policy(0.9999, 1e-9), Policy(1, 1e-320)])
def test_a_tiny_tamper_rate_finds_state_that_one_record_sets_off(bench, policy):
    write_rows(bench, bad=5000)
    bench.run(MAP_ONLY, policy)
    answer = Tracer(bench.amr).trace(bench.folder / "out/part-00000", 5000)
    assert {4999, 5000} <= set(numbers(answer))
    assert not answer.exact and not answer.assumptions


@pytest.fixture
def linked(bench):
    bench.word_count("red fox\n")
    (bench.folder / "latest").symlink_to("in.txt")
    bench.run(f"-input latest -output out {RECOUNT}")
    return bench


@pytest.mark.parametrize("name", ["in.txt", "latest"])
def test_a_forward_trace_finds_a_job_that_read_through_a_link(linked, name):
    answer = Tracer(linked.amr).trace(linked.folder / name, 1, forward=True)
    assert [record.text for record in answer] == ["fox\t1", "red\t1"]
    assert answer.exact and not answer.assumptions


def test_a_link_that_now_leads_elsewhere_leaves_the_answer_incomplete(linked):
    (linked.folder / "latest").unlink()
    (linked.folder / "latest").symlink_to(linked.write("next.txt", "blue hen\n"))
    by_path = Tracer(linked.amr).trace(linked.folder / "in.txt", 1, forward=True)
    by_job = Tracer(linked.amr).trace(FileId(job_at(linked, "out"), "input", 0), 1, forward=True)
    assert by_job.count == 2
    for answer in (by_path, by_job):
        assert not answer.complete and kinds(answer) == {"changed"}


def test_a_failed_export_leaves_the_users_folder(linked):
    answer = Tracer(linked.amr).trace(linked.folder / "out/part-00000", 1)
    linked.write("in.txt", "changed\n")
    (linked.folder / "mine").mkdir()
    with pytest.raises(UsageError, match="has changed"):
        export(answer, linked.folder / "mine")
    assert list((linked.folder / "mine").iterdir()) == []


def test_without_the_ledger_a_wide_span_is_a_superset_and_no_error(bench):
    awk_job(bench, "red fox\nblue hen\n")
    bench.run(f"{AWK_WORD_COUNT} -D mapreduce.job.maps=1")
    stranger = Settings.build({"home": str(bench.write("elsewhere/ledger.db", "no database " * 20).parent)})
    answer = trace(bench.folder / "out/part-00000", 1, settings=stranger)
    assert numbers(answer) == [1, 2] and kinds(answer) == {"inexact"}
