"""No credential reaches a job's description, a program, a log, the ledger, the output or evidence."""

import json

import pytest

from airflow_amr.driver.loop import finish, run_tasks
from airflow_amr.model.errors import UsageError
from airflow_amr.model.manifest import Owner
from airflow_amr.slice import Slice
from airflow_amr.support.signing import SigningKey
from tests.bench import prose
from tests.canaries import CANARY, CANARY_MAPPER, CANARY_OPTIONS, canary_output, files_with

SECRET = "hunter2-hunter2"
TEXT = prose(300)
COMMAND = ["-input", "in.txt", "-output", "out", "-files", "mapper.py", "-reducer", "cat", *CANARY_OPTIONS]


@pytest.mark.slow
def test_a_convicted_job_leaves_no_credential_and_its_evidence_replays_when_given_them(bench):
    key = SigningKey.generate().pem
    bench.word_count(TEXT, CANARY_MAPPER)
    environment = {
        "AMR_SIGNING_KEY": key,
        "AIRFLOW__CORE__FERNET_KEY": f"{CANARY}-host",
        "AIRFLOW_CONN_WAREHOUSE": f"postgres://etl:{CANARY}-host@warehouse/sales",
        "AWS_SECRET_ACCESS_KEY": f"{CANARY}-host",
    }
    done = bench.cli("run", *COMMAND, "--json", env=environment)
    assert done.returncode == 0, done.stderr
    assert bench.lines() == canary_output(TEXT)
    (evidence,) = json.loads(done.stdout)["evidence"]

    checked = bench.cli("check", *COMMAND, "--overwrite", env=environment)
    plain, short = bench.cli("verify", evidence), bench.cli("verify", evidence, "--replay")
    given = ["verify", evidence, "--replay", "--credential", "SALT_SECRET"]
    right = bench.cli(*given, env={"SALT_SECRET": f"{CANARY}-salt"})
    unasked = bench.cli("verify", evidence, "--replay", env={"SALT_SECRET": f"{CANARY}-salt"})
    assert [each.returncode for each in (checked, plain, short, right, unasked)] == [0, 0, 2, 0, 2]
    assert "--credential SALT_SECRET" in short.stderr
    assert not any(CANARY in each.stdout + each.stderr for each in (done, checked, plain, short, right))
    assert files_with(CANARY, bench.folder) == files_with(key.splitlines()[1], bench.folder) == []
    assert bench.cli("gc", "--retention-days", 0).returncode == 0
    assert not list(bench.home.glob("audit/*/credentials*"))
    assert evidence in map(str, files_with("[credential:SALT_SECRET]", bench.folder))  # the search sees into envelopes


def test_a_staged_job_holds_them_only_encrypted_and_another_process_audits_with_them(bench):
    bench.word_count(TEXT, CANARY_MAPPER)
    job_id = bench.submit(COMMAND)
    run_tasks(bench.amr, job_id)
    assert list(bench.home.glob("work/*/m-*/*"))
    assert files_with(CANARY, bench.folder) == []
    with Slice(bench.amr.settings) as other:
        finish(other, job_id)
    assert bench.lines() == canary_output(TEXT)


def test_a_changed_credential_makes_another_job_and_a_rotated_key_is_named(bench):
    bench.write("in.txt", "a\n")
    first, same, changed = (
        bench.submit(f"-input in.txt -output out -cmdenv TOKEN={value}", owner=Owner("dag", "task", "run"))
        for value in ("one", "one", "two")
    )
    assert first == same != changed
    assert bench.cli("key", "rotate").returncode == 0
    with Slice(bench.amr.settings) as other, pytest.raises(UsageError, match="key has been replaced"):
        finish(other, changed)


@pytest.mark.parametrize("mapper", ["awk -v pass=2 '{ print $1, pass }'", "awk '{ print $1, ENVIRON[\"HMAC_KEY\"] }'"])
def test_a_value_that_is_taken_for_a_credential_changes_neither_output_nor_trace(bench, mapper):
    bench.write("in.txt", "a\nb\n")
    bench.run(
        ["-input", "in.txt", "-output", "out", "-Dmapreduce.job.maps=1", "-cmdenv", "HMAC_KEY=2", "-mapper", mapper]
    )
    assert bench.lines() == [b"a 2\t", b"b 2\t"]
    traced = map(json.loads, bench.cli("trace", "out/part-00000:1", "--json").stdout.splitlines())
    assert [(each["line"], each["exact"]) for each in traced] == [(1, True)]


def test_a_secret_comes_from_the_environment_by_its_name(bench):
    bench.write("in.txt", "a\n")
    command = ["run", "-input", "in.txt", "-output", "out", "-mapper", "awk '{ print length(ENVIRON[\"LOGIN\"]) }'"]
    missing = bench.cli(*command, "--secret", SECRET)
    assert (missing.returncode, SECRET in missing.stderr, "--secret takes a name" in missing.stderr) == (2, False, True)
    assert bench.cli(*command, "--secret", "LOGIN", env={"LOGIN": SECRET}).returncode == 0
    assert bench.lines() == [b"%d\t" % len(SECRET)]
    assert files_with(SECRET, bench.folder) == []


def test_a_failed_program_is_quoted_without_them(bench):
    bench.word_count("a\n", "import os, sys\nsys.exit(f'{sys.argv} {os.environ[\"SALT_SECRET\"]}')")
    done = bench.cli("run", *COMMAND, "-Dmapreduce.map.maxattempts=1", "-Dmapreduce.reduce.maxattempts=1")
    assert (done.returncode, CANARY in done.stdout + done.stderr) == (2, False)
    assert "'--token', '***', '-p***'] ***" in done.stderr
    assert files_with(CANARY, bench.folder) == []


def test_whoever_reads_an_output_learns_no_argument_variable_or_property_and_no_stderr(bench):
    bench.write("in.txt", f"b\t1{CANARY}a\t2")
    bench.write("tag.awk", '{ print "bad row: private" > "/dev/stderr"; print $1 "\\t" length(ENVIRON["TENANT"]) }')
    with (bench.folder / "tag.awk").open("a") as program:
        program.write('{ print "reporter:counter:rows," ENVIRON["TENANT"] ",1" > "/dev/stderr" }')
    properties = ("mapreduce.job.name", "textinputformat.record.delimiter", "stream.map.input.field.separator", "mine")
    outcome = bench.run(
        f"-input in.txt -output out -Dmapreduce.map.env=OTHER={CANARY} -cmdenv TENANT={CANARY} -file tag.awk "
        f"-mapper 'awk -v u=bob:{CANARY} -f tag.awk' {' '.join(f'-D{name}={CANARY}' for name in properties)}"
    )
    assert outcome.counters == {"rows": {CANARY: 2}}
    assert "bad row: private" in "".join(each.stderr for each in outcome.attempts)
    assert files_with(CANARY, bench.folder / "out") == files_with("private", bench.folder / "out") == []
    assert files_with("tag.awk", bench.folder / "out")  # the search sees into the manifest
    (traced,) = map(json.loads, bench.cli("trace", "out/part-00000:1", "--json").stdout.splitlines())
    assert (traced["text"], traced["exact"]) == ("a\t2", True)
