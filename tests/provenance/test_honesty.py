"""Rule 5 where it is easiest to break: files that go by several names, and readers that are easy to pass over."""

import json
import shutil
from pathlib import Path

import pytest

from airflow_amr.model.errors import UsageError
from airflow_amr.provenance.answer import FileId, export
from airflow_amr.slice import Settings
from airflow_amr.tracing import Tracer, trace
from tests.provenance.support import AWK_WORD_COUNT, RECOUNT, awk_job, job_at, kinds, numbers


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


def test_a_job_that_read_the_same_bytes_at_another_time_is_followed_and_any_other_is_named(bench, tracer):
    for output, text, maps in (
        ("a", "red fox\nhen\n", 1),
        ("b", "red fox\nhen\n", 1),
        ("c", "owl\nhen\n", 1),
        ("d", "red fox\nhen\n", 2),
    ):
        bench.word_count(text)
        bench.run(f"-input in.txt -output {output} {RECOUNT} -Dmapreduce.job.maps={maps}")
    answer = tracer.trace(FileId(job_at(bench, "a"), "input", 0), 1, forward=True)
    assert [Path(record.file).parent.name for record in answer] == list("aabbdd")
    assert not answer.complete and [job_at(bench, "c") in note.message for note in answer.notes] == [True]


def test_a_reader_that_has_been_replaced_is_named(bench, tracer):
    bench.word_count("red fox\n")
    bench.write("other.txt", "hen\n")
    for source in ("in.txt", "in.txt", "other.txt"):
        bench.run(f"-input {source} -output out {RECOUNT}", overwrite=True)
    answer = tracer.trace("in.txt", 1, forward=True)
    assert answer.count == 0 and [note.kind for note in answer.notes] == ["replaced"]


def test_a_line_whose_maker_was_deleted_is_not_its_own_source(bench, tracer):
    bench.word_count("red fox\n")
    bench.run(f"-input in.txt -output out {RECOUNT}")
    bench.run(f"-input out -output second {RECOUNT}")
    shutil.rmtree("out")
    answer = tracer.trace(FileId(job_at(bench, "second"), "input", 0), 1)
    assert (answer.count, answer.complete, kinds(answer)) == (0, False, {"gone"})


@pytest.mark.parametrize("side", ["out#table", "out/part-00000#table", "tables#table", "tables/plain.txt#table"])
def test_a_side_file_is_an_edge_in_traces_and_lineage(bench, tracer, side):
    bench.word_count("red fox\n")
    bench.write("tables/plain.txt", "fox\n")
    bench.write("names.txt", "hen\nowl\n")
    bench.run(f"-input in.txt -output out {RECOUNT}")
    bench.run(f"-input names.txt -output joined {RECOUNT},{side}")
    bench.run("-input joined -output last -mapper cat")
    is_published = side.startswith("out")

    forward = tracer.trace("in.txt" if is_published else "tables/plain.txt", 1, forward=True)
    found = [(Path(record.file).parent.name, record.exact) for record in forward]
    assert found == [("joined", False)] * 2 + [("last", False)] * 2 + [("out", True)] * 2 * is_published
    assert forward.complete and "may depend on its side file" in forward.notes[0].message
    (table,) = [each for each in tracer.trace("joined/part-00000", 1).context if each.name == "table"]
    assert (table.url, bool(table.dataset)) == (str(bench.folder / side.partition("#")[0]), is_published)
    steps = json.loads(bench.cli("lineage", "last", "--json").stdout)["jobs"]
    assert [step["name"] for step in steps] == ["out"] * is_published + ["joined", "last"]
    assert (len(steps[-2]["inputs"]), len(steps[-2]["side_files"])) == (1, 3)


def test_a_header_may_have_fed_every_row(bench, tracer):
    bench.write("in.csv", "name,city\n" + "".join(f"n{row},c{row}\n" for row in range(9)))
    bench.write("m.py", "import csv, sys\nfor row in csv.DictReader(sys.stdin):\n    print(row['city'])\n")
    bench.run("-input in.csv -output out -mapper 'python3 m.py' -file m.py -reducer NONE -Dmapreduce.job.maps=1")
    assert [(record.line, record.exact) for record in tracer.trace("in.csv", 3, forward=True)] == [(2, True)]
    assert [record.exact for record in tracer.trace("in.csv", 1, forward=True)] == [False] * 9


@pytest.mark.parametrize("use", ["-input out", "-input in.txt -files out#table"])
def test_the_readers_of_an_output_are_not_lost_when_it_is_made_again(bench, tracer, use):
    bench.write("in.txt", "a\t1\n")
    for command in ("-input in.txt -output out", f"{use} -output second", "-input in.txt -output out"):
        bench.run(f"{command} -mapper cat", overwrite=True)
    assert [record.text for record in tracer.trace("out/part-00000", 1, forward=True)] == ["a\t1"]
    bench.write("in.txt", "b\t1\n")
    bench.run("-input in.txt -output out -mapper cat", overwrite=True)
    answer = tracer.trace("out/part-00000", 1, forward=True)
    assert not answer.exact and job_at(bench, "second") in answer.notes[0].message
