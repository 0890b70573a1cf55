import json
import shutil
import socket
import time

import pytest

from airflow_amr.driver.loop import finish
from airflow_amr.history.retention import collect
from airflow_amr.ledger import jobs
from airflow_amr.model.errors import AuditError
from airflow_amr.model.manifest import Owner
from tests.bench import MAPPER, WORD_COUNT, cheating, prose
from tests.provenance.support import AWK_WORD_COUNT, RECOUNT, awk_job, job_at, numbers

SECOND = f"-input out -output second {RECOUNT}"
DEAD = f"{socket.gethostname()} 1 0 dead"


def gc(bench, days=0):
    return list(collect(bench.amr, days, dry_run=False))


def gc_beyond_programs(bench):
    return [each for each in gc(bench) if "so that traces could run them" not in each.reason]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "ledger" not in path.name}


def change(bench, job_id, **values):
    with bench.amr.ledger.writing() as db:
        jobs.update(db, job_id, **values)


def state(bench, job_id):
    with bench.amr.ledger.reading() as db:
        return jobs.state_and_holder(db, job_id)[0]


def test_replay_files_expire_but_trails_and_refinements_stay(bench, tracer):
    awk_job(bench, "a b\nb c\nd\ne\n")
    bench.run(f"-D mapreduce.job.maps=1 {AWK_WORD_COUNT}")
    assert not gc(bench, 30)
    assert tracer.trace("out", pattern="^a\t").exact
    before, output = files(bench.home / "work"), files(bench.folder / "out")
    planned = json.loads(bench.cli("gc", "--dry-run", "--json", env={"AMR_RETENTION_DAYS": "0"}).stdout)
    assert files(bench.home / "work") == before != {} and planned["bytes"] > sum(map(len, before.values()))
    assert json.loads(bench.cli("gc", "--json", "--retention-days", 0).stdout) == planned | {"dry_run": False}
    assert not files(bench.home / "work") and files(bench.folder / "out") == output and not gc(bench)
    assert tracer.trace("out", pattern="^a\t").exact
    expired = tracer.trace("out", pattern="^e\t")
    assert 4 in numbers(expired) and "expired" in expired.notes[0].message


def test_a_replaced_output_is_kept_while_anything_was_made_from_it(bench, tracer):
    bench.word_count("red fox\nhen\n")
    bench.run(WORD_COUNT)
    bench.run(SECOND)
    bench.run(f"-input second -output third {RECOUNT}")
    bench.run(WORD_COUNT, overwrite=True)
    bench.run(SECOND, overwrite=True)
    assert not gc_beyond_programs(bench)
    assert numbers(tracer.trace("third", pattern="^hen\t")) == [2]
    shutil.rmtree("third")
    assert not gc(bench, 30)
    assert len([each for each in gc(bench) if "/retired/" in each.url]) == 2 and not files(bench.home / "retired")
    assert numbers(tracer.trace("second", pattern="^hen\t")) == [2]


def test_a_live_job_keeps_its_work_and_what_it_reads(bench):
    bench.word_count("red fox\n")
    bench.run(WORD_COUNT)
    old = job_at(bench, "out")
    reading = bench.submit(SECOND)
    between_tasks = bench.submit(WORD_COUNT.replace("-output out", "-output dag"), owner=Owner("dag", "count", "run"))
    change(bench, between_tasks, holder=DEAD)
    bench.run(WORD_COUNT, overwrite=True)
    change(bench, reading, submitted=0.1)
    assert {each.job for each in gc(bench)} == {job_at(bench, "out")}
    finish(bench.amr, between_tasks)
    change(bench, reading, holder=DEAD)
    assert {removal.job for removal in gc_beyond_programs(bench)} == {reading, old}
    assert state(bench, reading) == "failed" and not files(bench.home / "work")


def test_a_job_that_airflow_has_left_is_cleared_after_a_long_wait(bench):
    bench.word_count("red fox\n")
    job_id = bench.submit(WORD_COUNT, owner=Owner("dag", "count", "run"))
    change(bench, job_id, holder=DEAD, submitted=time.time() - 10 * 86400)
    assert not gc(bench, 30)
    assert list(collect(bench.amr, 5, dry_run=True)) and state(bench, job_id) == "running"
    assert gc(bench, 5) and state(bench, job_id) == "failed"


@pytest.mark.slow
def test_a_blocked_job_expires_and_evidence_and_strangers_stay(bench):
    bench.word_count(prose(600), mapper=cheating(MAPPER, "drop"))
    bench.run(WORD_COUNT)
    bench.word_count(prose(600), mapper=cheating(MAPPER, "drop", workers=None))
    job_id = bench.submit(WORD_COUNT.replace("-output out", "-output never"), owner=Owner("dag", "count", "run"))
    with pytest.raises(AuditError):
        finish(bench.amr, job_id)
    evidence, stranger = files(bench.home / "evidence"), bench.write("home/work/of-another-slice/file", "")
    assert not gc(bench, 30)
    assert {removal.job for removal in gc_beyond_programs(bench)} == {job_id}
    assert files(bench.home / "work").keys() == {stranger} and files(bench.home / "evidence") == evidence != {}
    assert bench.cli("verify", next(iter(evidence))).returncode == 0


def test_a_replaced_output_is_kept_for_a_job_that_had_it_as_a_side_file(bench, tracer):
    bench.word_count("red fox\n")
    bench.write("names.txt", "hen\n")
    bench.run(WORD_COUNT)
    bench.run(f"-input names.txt -output joined {RECOUNT},out#table")
    bench.run(WORD_COUNT, overwrite=True)
    assert not gc_beyond_programs(bench)
    assert "hen\t1" in [record.text for record in tracer.trace("in.txt", 1, forward=True)]
