import re
import shutil

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from airflow_amr.history.retention import collect
from airflow_amr.model.errors import UsageError
from airflow_amr.model.manifest import Owner
from airflow_amr.provenance.answer import FileId, export
from airflow_amr.provenance.traversal import WithheldError
from airflow_amr.slice import Settings, Slice
from airflow_amr.tracing import Tracer, trace
from tests.bench import WORD_COUNT, Bench, prose
from tests.provenance.support import RECOUNT, job_at, kinds, lines_holding, numbers

TEXT = "red fox\nblue fox\n\nred hen\n"
SECOND = f"-input out -output second {RECOUNT}"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Big enough to be sampled, and to have several pages and column blocks."""
    text = "".join(f"{line} the\n" for line in prose(80_000).splitlines())
    with Bench(tmp_path_factory.mktemp("large")) as bench:
        bench.word_count(text)
        bench.run(WORD_COUNT)
        yield bench, text, Tracer(bench.amr)


def test_a_word_gives_exactly_the_lines_that_hold_it(large):
    bench, text, tracer = large
    lines = text.split("\n")
    for word in ("w0", "w777", "w19999", "the"):
        answer = tracer.trace(bench.folder / "out", pattern=f"^{word}\t")
        assert answer.exact and numbers(answer) == lines_holding(text, word)
        assert all(text.startswith(lines[each.line - 1] + "\n", each.offset) for each in answer)
        assert all(each.text == lines[each.line - 1] for each in answer)


def test_a_hot_key_is_counted_unread_and_paged(large, monkeypatch):
    bench, text, tracer = large
    answer = tracer.trace(bench.folder / "out", pattern="^the\t")
    with monkeypatch.context() as unreadable:
        unreadable.delattr("airflow_amr.provenance.files.PagedFile.read")
        assert answer.count == 80_000
    assert numbers(answer.records(39_990, 20)) == list(range(39_991, 40_011))
    assert numbers(answer.records(79_999, 20)) == [80_000]
    table = answer.table()
    assert table.column_names == ["file", "line", "offset", "text", "exact"]
    assert table["text"].to_pylist() == text.encode().splitlines() and all(table["exact"].to_pylist())


def test_an_offset_names_the_line_that_it_falls_in(large):
    bench, text, tracer = large
    for offset in (0, len(text) // 2 - 1, len(text) // 2, len(text) // 2 + 1, len(text) - 1):
        fed = tracer.trace(bench.folder / "in.txt", offsets=offset, forward=True)
        line = text.split("\n")[text.count("\n", 0, offset)]
        assert {record.text.split("\t")[0] for record in fed} == set(line.split())
    with pytest.raises(UsageError, match="no line at offset"):
        tracer.trace(bench.folder / "in.txt", offsets=len(text), forward=True)


@pytest.mark.parametrize("bound", [{"limit": 7}, {"max_bytes": 1, "limit": 10_000}])
def test_a_bounded_search_resumes_where_it_ended(large, bound):
    bench, text, tracer = large
    file, found, line, rounds = FileId(job_at(bench, "out"), "input", 0), [], 1, 0
    while line:
        matches, line = tracer.search(file, "^W1.3 ", regex=True, ignore_case=True, from_line=line, **bound)
        found, rounds = found + numbers(matches), rounds + 1
    assert found == [number for number, each in enumerate(text.split("\n"), 1) if re.match("w1.3 ", each)]
    assert rounds > 3


def test_mistaken_questions_are_refused(large):
    bench, _, tracer = large
    job, part = job_at(bench, "out"), bench.folder / "out/part-00000"
    for where, options, message in [
        (part, {"lines": 0}, "has no line 0"),
        (part, {"lines": 10**30}, "has no line"),
        (part, {}, "Say which lines"),
        (part, {"pattern": "("}, "RE2"),
        (bench.folder / "out", {"lines": 1}, "is a folder"),
        (bench.folder / "in.txt", {"lines": 1}, "--forward"),
        (bench.folder / "nothing", {"lines": 1}, "does not exist"),
        (bench.write("unread.txt", "a\n"), {"lines": 1, "forward": True}, "No published job"),
        (FileId(job, "output", -1), {"lines": 1}, "no output file"),
        (FileId("../out", "output", 0), {"lines": 1}, "No job or dataset with that id"),
    ]:
        with pytest.raises(UsageError, match=message):
            tracer.trace(where, **options)


def test_files_as_people_save_them(bench, tracer):
    bench.word_count(b"\xef\xbb\xbfred fox\r\nblue fox\r\r\nred hen")
    bench.run(WORD_COUNT)
    found = [(each.line, each.offset, each.text) for each in tracer.trace("out", pattern="^(red|blue)\t")]
    assert found == [(1, 0, "red fox"), (2, 12, "blue fox"), (4, 23, "red hen")]


def test_a_header_and_side_files_are_context_and_a_heading_has_no_source(bench, tracer):
    bench.write("in.txt", "name,age\nann,3\nbob,4\ncy,5\n")
    bench.write("m.py", "import csv, sys\nprint('AGES')\nfor row in csv.DictReader(sys.stdin):\n    print(row['age'])")
    bench.run("-D mapreduce.job.maps=1 -input in.txt -output out -mapper 'python3 m.py' -files m.py -reducer NONE")
    heading, answer = tracer.trace("out/part-00000", 1), tracer.trace("out/part-00000", 3)
    assert (heading.count, heading.exact) == (0, True)
    assert answer.exact and [record.text for record in answer] == ["bob,4"]
    context = [(each.kind, each.record.text if each.record else each.name) for each in answer.context]
    assert context == [("header", "name,age"), ("side file", "m.py")]
    assert [path.read_text() for path in export(answer, "few")] == ["name,age\nbob,4\n"]
    assert tracer.trace("in.txt", 1, forward=True).context[0].kind == "header"


def test_text_from_a_changed_page_is_never_shown(small_blocks, bench, tracer):
    text = "".join(f"fox number{index:03}\n" for index in range(40))
    bench.word_count(text)
    bench.run(WORD_COUNT)
    bench.write("in.txt", text.replace("number020", "SECRET020"))
    answer = tracer.trace("out", pattern="^fox\t")
    texts = [record.text for record in answer]
    assert texts[20] is None and texts[0] == "fox number000" and texts[39] == "fox number039"
    assert kinds(answer) == {"changed"} and answer.table()["text"].null_count == texts.count(None)
    with pytest.raises(UsageError, match="nothing was exported"):
        export(answer, "few")
    assert not (bench.folder / "few").exists()

    stale = tracer.trace("in.txt", 21, forward=True)
    assert (stale.count, stale.exact, kinds(stale)) == (0, False, {"changed"})
    assert tracer.trace("in.txt", 1, forward=True).count == 2
    as_read = tracer.trace(FileId(job_at(bench, "out"), "input", 0), 21, forward=True)
    assert {record.text for record in as_read} == {"fox\t40", "number020\t1"}

    (bench.folder / "in.txt").unlink()
    assert [record.text for record in tracer.trace("out", pattern="^fox\t")] == [None] * 40
    bench.write("out/part-00000", b"added\t1\n" + bench.parts()["part-00000"])
    with pytest.raises(UsageError, match="has changed"):
        tracer.trace("out/part-00000", 1)


def test_an_unaudited_output_has_no_provenance(bench, tracer):
    bench.word_count(TEXT)
    bench.run(WORD_COUNT, policy=None)
    bench.run(SECOND)
    with pytest.raises(UsageError, match="unaudited"):
        tracer.trace("out/part-00000", 1)
    back, forward = tracer.trace("second", pattern="^fox"), tracer.trace("in.txt", 1, forward=True)
    assert [record.text for record in back] == ["fox\t2"]
    assert kinds(back) == kinds(forward) == {"unaudited"} and not back.exact and not forward.exact
    (fox,) = back
    assert "fox\t1" in [record.text for record in tracer.trace(fox.file, fox.line, forward=True)]


def test_traces_pass_through_a_replaced_output(bench, tracer):
    bench.word_count(TEXT)
    bench.run(WORD_COUNT)
    bench.run(SECOND)
    bench.write("other.txt", "fox fox fox\nred\nred red\n")
    bench.run(WORD_COUNT.replace("in.txt", "other.txt"), overwrite=True)
    answer = tracer.trace("second", pattern="^fox")
    assert answer.complete and [record.text for record in answer] == ["red fox", "blue fox"]
    assert not answer.exact and "not confirmed for second, " in answer.assumptions[1]  # what that job read is gone
    assert [record.text for record in tracer.trace("second", pattern="^fox", one_step=True)] == [None]
    forward = tracer.trace("in.txt", 2, forward=True)
    assert sorted(record.text.split("\t")[0] for record in forward) == ["1", "2", "blue", "fox"]
    assert {record.file for record in forward} == {str(bench.folder / "second/part-00000")}
    assert kinds(forward) == {"replaced"}


def test_a_trace_says_what_is_gone(bench, tracer):
    bench.word_count(TEXT)
    bench.run(WORD_COUNT)
    bench.run(SECOND)
    shutil.rmtree("out")
    back, forward = tracer.trace("second", pattern="^fox"), tracer.trace("in.txt", 1, forward=True)
    assert [record.text for record in back] == [None]
    assert "gone" in kinds(back) & kinds(forward) and not back.exact and not forward.exact


def test_a_moved_output_traces_without_its_slice(bench, tracer):
    bench.word_count(TEXT)
    bench.run(WORD_COUNT)
    shutil.move("out", "moved")
    nowhere = Settings.build({"home": "nowhere"})
    assert numbers(trace("moved", pattern="^red", settings=nowhere)) == [1, 4]
    assert not (bench.folder / "nowhere").exists()


def test_a_part_that_is_read_with_another_delimiter_still_links(bench, tracer):
    bench.word_count("a\nb\nc\nd\n")
    bench.run(WORD_COUNT.replace("Tasks 2", "Tasks 1"))
    bench.run(f"-D textinputformat.record.delimiter=c {SECOND}")
    assert numbers(tracer.trace("second", pattern="^a\t")) == [1, 2, 3]
    assert numbers(tracer.trace("second", pattern="^d\t")) == [3, 4]
    assert "a\t1" not in [record.text for record in tracer.trace("in.txt", 4, forward=True)]


def test_a_refused_job_is_withheld_on_every_hop(bench, tracer):
    bench.word_count(TEXT)
    for dag, command in (("raw", WORD_COUNT), ("secret", SECOND), ("top", f"-input second -output top {RECOUNT}")):
        bench.run(command, owner=Owner(dag, "count", "run"))
    limited = Tracer(bench.amr, allow=lambda job: job.owner.dag_id != "secret")
    raw, secret, top = (job_at(bench, name) for name in ("out", "second", "top"))
    back = [limited.trace(FileId(top, "output", 0), 1, one_step=step) for step in (False, True)]
    forward = limited.trace(FileId(raw, "input", 0), 1, forward=True)
    assert [answer.count for answer in back] == [0, 0]
    assert {record.id.job for record in forward} == {raw}
    for answer in (*back, forward):
        assert answer.withheld and not answer.exact
        assert not re.search(f"{secret}|second", repr((answer.notes, answer.jobs, answer.context)))
    assert limited.files(top, "input") == [] != tracer.files(top, "input")
    for refused in (FileId(secret, "output", 0), FileId(secret, "input", 0), FileId(top, "input", 0)):
        for ask in (limited.lines, lambda file: limited.search(file, "fox"), lambda file: limited.trace(file, 1)):
            with pytest.raises(WithheldError):
                ask(refused)
    with pytest.raises(WithheldError):
        limited.trace("second/part-00000", 1)


class Vault(MemoryFileSystem):
    """Somebody else's storage, which needs an option of its own."""

    protocol, store, pseudo_dirs = "vault", {}, [""]

    def __init__(self, token):
        super().__init__()
        assert token == "sesame"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("vault://"))


def test_provenance_on_a_third_partys_storage(tmp_path):
    fsspec.register_implementation("vault", Vault, clobber=True)
    with Bench(tmp_path, provenance="vault://shelf/indexes", storage={"vault": {"token": "sesame"}}) as bench:
        bench.word_count(TEXT)
        bench.run(WORD_COUNT)
        bench.run(SECOND)
        assert {path.name for path in (tmp_path / "out/_amr").iterdir()} == {"manifest.json", "statements.jsonl"}
        bench.run(WORD_COUNT, overwrite=True)
        assert {"/audit/" in each.url for each in collect(bench.amr, 0, dry_run=False)} == {True}
        assert numbers(trace(tmp_path / "second", pattern="^fox", settings=bench.amr.settings)) == [1, 2]

        shutil.rmtree(tmp_path / "second")
        list(collect(bench.amr, 0, dry_run=False))
        assert {name.split("/")[3] for name in Vault.store} == {job_at(bench, "out")}
        Vault.store.clear()
        with pytest.raises(UsageError, match="damaged or gone"):
            trace(tmp_path / "out/part-00000", 1, settings=bench.amr.settings)


def test_a_part_that_was_read_through_a_link_still_links_when_that_has_gone(bench, tracer):
    bench.word_count(TEXT)
    bench.run(WORD_COUNT.replace("Tasks 2", "Tasks 1"))
    link = bench.folder / "latest"
    link.symlink_to("out/part-00000")
    bench.run(f"-input latest -output second {RECOUNT}")
    link.unlink()
    assert numbers(tracer.trace("second", pattern="^hen")) == [4]
    assert "hen\t1" in [each.text for each in tracer.trace("in.txt", 4, forward=True) if "second" in each.file]


def test_two_slices_in_one_process_keep_their_own_credentials(tmp_path):
    fsspec.register_implementation("vault", Vault, clobber=True)
    right, wrong = (
        Slice(Settings.build({"home": str(tmp_path / token), "storage": {"vault": {"token": token}}})).storage
        for token in ("sesame", "barley")
    )
    assert not right.exists("vault://nothing")
    with pytest.raises(AssertionError):
        wrong.exists("vault://nothing")
    assert not right.exists("vault://nothing")
