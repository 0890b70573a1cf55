"""amr verify, amr key and amr workers, as ops use them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from airflow_amr.cli.main import app
from airflow_amr.ledger import chain, keys
from airflow_amr.model.errors import AuditError, UsageError
from airflow_amr.support.signing import SigningKey
from tests.bench import MAPPER, WORD_COUNT, Bench, cheating, count_words, prose

TEXT = prose(300)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A slice that has convicted local-1, and published `out`."""
    with Bench(tmp_path_factory.mktemp("verify")) as bench:
        bench.word_count(TEXT)
        bench.run(WORD_COUNT.replace("-output out", "-output earlier"))
        bench.word_count(TEXT, cheating(MAPPER, "alter"))
        bench.run(WORD_COUNT)
    return bench.folder


@pytest.fixture
def copy(original, tmp_path, monkeypatch):
    shutil.copytree(original, tmp_path, dirs_exist_ok=True, symlinks=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AMR_HOME", str(tmp_path / "home"))
    return tmp_path


def amr(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).stdout


def sql(statement, *values):
    with closing(sqlite3.connect("home/ledger.db")) as db, db:
        return db.execute(statement, values).fetchall()


def test_an_output_verifies_wherever_it_is_copied(copy):
    said = amr("verify", "out")
    assert f"its {len(count_words(TEXT))} lines match the signed manifest" in said
    assert "still has every entry" in said


def test_exit_codes(copy):
    bench = Bench(copy)
    codes = [bench.cli("verify", target).returncode for target in ("out", "in.txt", "nothing")]
    assert codes == [0, 1, 2]


@pytest.mark.parametrize(
    ("spoil", "breach"),
    [
        (lambda out: (out / "part-00000").write_text("x\t1\n"), "part-00000 does not match"),
        (lambda out: (out / "part-00001").unlink(), "lacks part-00001"),
        (lambda out: (out / "part-00002").touch(), "does not list: part-00002"),
        (lambda out: (out / "_SUCCESS").unlink(), "lacks _SUCCESS"),
        (lambda out: (out / "_amr/statements.jsonl").write_text(""), "statements.jsonl does not match"),
        (lambda out: next(out.glob("_amr/" + "?" * 64)).write_text("x"), "does not match its digest"),
        (lambda out: (out / "_amr/manifest.json").write_text("{}"), "envelope has been changed"),
        (lambda out: shutil.rmtree(out / "_amr"), "not an output that a job published"),
    ],
)
def test_a_changed_output_fails(copy, spoil, breach):
    spoil(copy / "out")
    with pytest.raises(AuditError, match=breach):
        amr("verify", "out")


def test_another_slices_key_fails_and_a_file_that_is_no_key_is_refused(copy):
    Path("other.pem").write_text(SigningKey.generate().public.pem)
    with pytest.raises(AuditError, match="valid signature"):
        amr("verify", "out", "--key", "other.pem")
    for name, message in (("home/auditor.key", "not an Ed25519 public key"), ("absent", "Cannot read the key file")):
        with pytest.raises(UsageError, match=message):
            amr("verify", "out", "--key", name)


def test_the_ledger_verifies(copy):
    assert f"{sql('select count(*) from amr_chain')[0][0]} entries" in amr("verify", "--ledger")


@pytest.mark.parametrize(
    "statement",
    [
        "update amr_chain set envelope = (select envelope from amr_chain where position = 1) where position = 3",
        "delete from amr_chain where position = 2",
        "delete from amr_chain where position = (select max(position) from amr_chain)",
        "delete from amr_chain",
        "update amr_ledger set id = 'another'",
    ],
)
def test_a_changed_ledger_fails(copy, statement):
    sql(statement)
    with pytest.raises(AuditError, match="The ledger does not verify"):
        amr("verify", "--ledger")


def cut_the_last_job_out():
    ((job, first),) = sql("select job_id, min(receipt_entry) from amr_attempts group by 1 order by 2 desc limit 1")
    sql("delete from amr_chain where position >= ?", first)
    for table in ("amr_attempts", "amr_datasets"):
        sql(f"delete from {table} where job_id = ?", job)


def test_a_tidy_truncation_fails_even_after_more_jobs(copy):
    cut_the_last_job_out()
    with pytest.raises(AuditError, match="cut or rewritten"):
        amr("verify", "--ledger")
    with Bench(copy) as bench:
        bench.run(WORD_COUNT.replace("-output out", "-output later") + " -combiner cat")
        bench.run(WORD_COUNT.replace("-output out", "-output latest"))
    with pytest.raises(AuditError, match="cut or rewritten"):
        amr("verify", "--ledger")


def test_a_manifest_shows_a_rewritten_chain_when_the_signed_head_is_gone_too(copy):
    shutil.rmtree("home/heads")
    last_hash, rows = "", sql("select position, envelope from amr_chain order by 1")
    for position, envelope in [(1, rows[1][1]), (2, rows[0][1]), *rows[2:]]:
        last_hash = chain.link(last_hash, envelope)
        sql("update amr_chain set envelope = ?, hash = ? where position = ?", envelope, last_hash, position)
    for target, breach in (("--ledger", "the manifest of"), ("out", "the ledger has lost or changed entries")):
        with pytest.raises(AuditError, match=breach):
            amr("verify", target)


def test_what_an_old_key_signed_verifies_after_rotation(copy):
    old, old_private = amr("key"), Path("home/auditor.key").read_text()
    amr("key", "rotate")
    with Bench(copy) as bench:
        bench.run(WORD_COUNT.replace("-output out", "-output later"))
    Path("old.pem").write_text(old)
    Path("all.pem").write_text(amr("key"))
    for target in ("out", "later", *Path("home/evidence").iterdir(), "--ledger"):
        assert "verifies" in amr("verify", target, "--key", "all.pem")
    with pytest.raises(AuditError, match="valid signature"):
        amr("verify", "later", "--key", "old.pem")
    with Bench(copy, signing_key=old_private) as bench, pytest.raises(UsageError, match="has been replaced"):
        bench.run(WORD_COUNT, overwrite=True)


def test_a_second_slice_on_one_ledger_is_refused_and_the_same_slice_elsewhere_is_not(copy):
    shared = {"ledger_url": f"sqlite:///{copy}/home/ledger.db"}
    with (
        Bench(copy / "tenant", **shared) as bench,
        pytest.raises(UsageError, match="already used with another signing key"),
    ):
        bench.word_count("a\n")
        bench.run(WORD_COUNT)
    with Bench(copy / "twin", signing_key=Path("home/auditor.key").read_text(), **shared) as bench:
        bench.word_count("a\n")
        assert bench.run(WORD_COUNT).published


def test_a_nodes_key_is_made_private_and_enrolled_in_place_of_its_last(copy):
    for name in ("first", "second"):
        Path(f"{name}.pem").write_text(amr("key", "new", f"{name}.key"))
        amr("key", "enrol", "node-7", f"{name}.pem")
    assert Path("first.key").stat().st_mode & 0o077 == 0
    with Bench(copy) as bench, bench.amr.ledger.reading() as db:
        assert [key.id for key in keys.held_by(db, "node-7")] == [SigningKey.load("second.key").public.id]
    for args, message in (
        (("new", "first.key"), "never overwritten"),
        (("enrol", "node-8", "second.pem"), "already node-7's"),
        (("enrol", "", "first.pem"), "Give a worker's name"),
    ):
        with pytest.raises(UsageError, match=message):
            amr("key", *args)


def test_workers_shows_standing_and_datasets_and_records_a_release(copy):
    convicted = next(each for each in json.loads(amr("workers", "--json")) if each["name"] == "local-1")
    assert (convicted["standing"], convicted["wrong"], len(convicted["evidence"])) == ("quarantined", 1, 1)
    assert [Path(each["output"]).name for each in convicted["datasets"]] == ["earlier"]
    assert convicted["datasets"][0]["output"] in amr("workers")

    released = json.loads(amr("workers", "release", "local-1", "--by", "ops", "--reason", "new disk", "--json"))
    assert released["standing"] == "trusted"
    assert "trusted, by ops: new disk" in amr("workers", "show", "local-1")
    with pytest.raises(UsageError, match="neither quarantined nor a suspect"):
        amr("workers", "release", "local-1")


def test_a_drill_is_marked_and_leaves_no_standing(bench):
    bench.word_count(TEXT)
    command = ["-input", "in.txt", "-output", "out", "-files", "mapper.py,reducer.py"]
    done = bench.cli(
        "run", *command, "-mapper", "python3 mapper.py", "-reducer", "python3 reducer.py", "--drill", "drop", "--json"
    )
    said = json.loads(done.stdout)
    assert (done.returncode, said["drill"], said["convicted"]) == (0, True, ["local-0"])
    assert bench.lines() == count_words(TEXT)
    assert "This is a drill" in bench.cli("verify", *said["evidence"]).stdout
    assert json.loads(bench.cli("workers", "--json").stdout) == []
