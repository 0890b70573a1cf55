"""Each row of the table of verdicts, and each sentence of Rule 2."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from airflow_amr.audit.judge import audit_attempt
from airflow_amr.driver.loop import finish, run_tasks
from airflow_amr.driver.report import report
from airflow_amr.history import standing
from airflow_amr.ledger import attempts, datasets, tables, workers
from airflow_amr.model.errors import AuditError
from airflow_amr.model.verdict import Policy, StageFinding, Verdict
from airflow_amr.runtime.drill import StageOutput
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.support.signing import seal
from benchmarks.attempts import HonestAttempt, python
from tests.audit.support import MAP_ONLY, QUICK, having, numbered, standings
from tests.bench import MAPPER, REDUCER, WORD_COUNT, cheating, count_words, prose

ECHO = "import sys\nfor line in sys.stdin:\n    sys.stdout.write(line)\n"
SHUFFLING = """
import random, sys
lines = sys.stdin.readlines()
random.SystemRandom().shuffle(lines)
sys.stdout.writelines(lines)
"""
SMALL = prose(400)


def run(folder, source, stage="map"):
    return HonestAttempt.run(folder, stage, python(source), numbered(2000))


def verdict_on(attempt, receipt=None, policy=QUICK):
    return audit_attempt(attempt.request(policy, "seed", receipt), LOCAL, Path(attempt.order.job.work)).verdict


def summary(verdict):
    finding = verdict.stages[-1]
    return finding.outcome, finding.method, finding.exact


def without_a_row(attempt, row=7):
    output = StageOutput.read(attempt.order.job, attempt.results[-1], Path(attempt.order.folder)).with_copies([row], 0)
    return replace(attempt.receipt, stages=(output.write(Path(attempt.order.folder)).receipt,))


def test_a_sample_that_matches_passes_and_says_what_it_rules_out(tmp_path):
    verdict = verdict_on(run(tmp_path, ECHO))
    assert summary(verdict) == ("passed", "sample", True)
    assert verdict.words() == (
        "The auditor ran the mapper again on a secret sample of the task's records, and got the same output. Had 10% "
        "of the records been handled wrongly, or 10% of the output lines been false, it would have noticed with "
        "probability 0.999999. That assumes that the mapper carries nothing over from one record to the next. "
        f"Records run again: {verdict.stages[0].replayed} of 2,000."
    )


def test_a_sample_that_differs_accuses_nobody_if_the_whole_replay_matches(tmp_path):
    numbering = "import sys\nfor number, line in enumerate(sys.stdin):\n    print(number)\n"
    assert summary(verdict_on(run(tmp_path, numbering))) == ("passed", "whole", False)


def test_a_partial_replay_that_crashes_accuses_nobody(tmp_path):
    wants_order = "import sys\nfor number, line in enumerate(sys.stdin):\n    assert int(line.split()[1]) == number\n"
    assert summary(verdict_on(run(tmp_path, wants_order))) == ("passed", "whole", False)


def test_output_whose_order_varies_passes_as_a_multiset_and_says_so(tmp_path):
    verdict = verdict_on(run(tmp_path, SHUFFLING, "reduce"))
    assert (verdict.outcome, verdict.stages[0].unordered) == ("passed", True)
    assert "in an order that varies" in verdict.words()


def test_output_whose_order_varies_is_still_wrong_as_a_multiset(tmp_path):
    attempt = run(tmp_path, SHUFFLING, "reduce")
    verdict = verdict_on(attempt, without_a_row(attempt))
    assert (verdict.outcome, verdict.stages[0].unordered) == ("wrong", True)


def test_replays_that_differ_are_unverifiable(tmp_path):
    verdict = verdict_on(run(tmp_path, f"import time\n{ECHO}print(int(time.time()) % 2, time.time())"))
    assert verdict.outcome == "unverifiable"
    assert "printed different output on two runs with the same input" in verdict.words()


def test_changed_input_is_unverifiable(tmp_path):
    attempt = run(tmp_path, ECHO)
    (tmp_path / "input").write_text("other\n")
    verdict = verdict_on(attempt)
    assert verdict.outcome == "unverifiable"
    assert "has changed" in verdict.words()


def test_input_that_changed_behind_its_timestamp_blames_nobody(tmp_path):
    attempt, source = run(tmp_path, ECHO), tmp_path / "input"
    before = source.stat()
    source.write_text(source.read_text().replace("k", "x"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert verdict_on(attempt).outcome == "damaged"


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_missing_or_changed_files_are_damaged(tmp_path, harm):
    attempt = run(tmp_path, ECHO)
    harm(Path(attempt.results[0].segments()[0].url))
    assert verdict_on(attempt).outcome == "damaged"


@pytest.mark.parametrize("mode", ["confined", "off"])
def test_a_failed_scan_is_wrong(tmp_path, mode):
    attempt = run(tmp_path, ECHO)
    receipt = replace(attempt.receipt, stages=(replace(attempt.receipt.stages[0], rows=1999),))
    assert verdict_on(attempt, receipt, Policy(replay={"map": mode})).outcome == "wrong"


def test_one_wrong_record_is_caught_at_an_accountability_of_one(tmp_path):
    attempt = run(tmp_path, ECHO)
    receipt = without_a_row(attempt)
    assert verdict_on(attempt, receipt, Policy(0.5, 0.5)).outcome == "passed"
    assert verdict_on(attempt, receipt, Policy(1)).words().endswith("the worker dropped 1 line.")


def test_an_unverifiable_job_publishes_nothing_and_blames_nobody(bench):
    bench.word_count(SMALL, f"import os\n{MAPPER}print(os.urandom(8).hex(), 1, sep='\\t')")
    with pytest.raises(AuditError, match=r"`mapper.py` printed different output .* No worker is at fault"):
        bench.run(WORD_COUNT)
    assert not (bench.folder / "out").exists()
    assert standings(bench) == {}


def test_a_reducer_is_judged_on_the_input_that_it_was_given(bench):
    bench.word_count(SMALL, cheating(MAPPER, "alter"))
    job_id = bench.submit(WORD_COUNT)
    run_tasks(bench.amr, job_id)
    finish(bench.amr, job_id)
    outcome = report(bench.amr, job_id)
    reducers = [each for each in outcome.attempts if each.task[0] == "r"]
    assert len(reducers) > 2
    assert {each.state for each in reducers} == {"passed"}
    assert bench.lines() == count_words(SMALL)


def test_online_a_bad_map_is_redone_before_any_reduce_starts(bench):
    bench.word_count(SMALL, cheating(MAPPER, "alter"))
    job_id = bench.submit(WORD_COUNT)
    run_tasks(bench.amr, job_id, online=True)
    outcome = report(bench.amr, job_id)
    assert [each.name for each in having(outcome, "wrong")] == ["m-00001.0"]
    assert [each.name for each in outcome.attempts if each.task[0] == "r"] == ["r-00000.0", "r-00001.0"]


def test_a_conviction_lists_the_datasets_that_the_worker_touched_and_those_derived_from_them(bench):
    bench.word_count(SMALL)
    bench.run(WORD_COUNT)
    for source, output in (("out", "second"), ("second", "third"), ("in.txt", "unrelated")):
        with bench.amr.ledger.writing() as db:
            workers.set_standing(db, "local-1", "quarantined", "test", "keep it off these jobs")
        bench.run(MAP_ONLY.replace("in.txt", source).replace("-output out", f"-output {output}"))
    standing.release(bench.amr, "local-1", "ops", "those jobs are done")
    bench.word_count(SMALL, reducer=cheating(REDUCER, "drop"))
    outcome = bench.run(WORD_COUNT.replace("-output out", "-output last"))

    assert outcome.convicted == ["local-1"]
    with bench.amr.ledger.reading() as db:
        found = {Path(each.dataset.output).name: each.direct for each in datasets.affected_by(db, "local-1")}
        assert found == {"out": True, "last": True, "second": False, "third": False}
        assert workers.evidence(db, "local-1") == outcome.evidence
        events = workers.events(db, "local-1")[-3:]
    assert [(each.standing, each.actor) for each in events] == [
        ("trusted", "ops"),
        ("suspect", "auditor"),
        ("quarantined", "auditor"),
    ]


@pytest.mark.slow
def test_quarantine_never_takes_the_last_workers_silently(bench, monkeypatch, caplog):
    monkeypatch.setattr(bench.amr.engine, "workers", lambda: frozenset({"local-0", "local-1"}))
    bench.word_count(SMALL, cheating(MAPPER, "alter"))
    bench.run(WORD_COUNT)
    assert "leaves only local-0" in caplog.text

    monkeypatch.setattr(bench.amr.engine, "workers", lambda: frozenset({"local-1"}))
    with pytest.raises(AuditError, match=r"No worker is left.*in quarantine: local-1.*amr workers release"):
        bench.run(WORD_COUNT, overwrite=True)


def test_a_file_that_the_auditor_may_not_read_is_not_damaged(tmp_path, monkeypatch):
    attempt, os_open = run(tmp_path, ECHO), os.open

    def refuse_the_workers(url, *args, **options):
        if str(url).startswith(attempt.order.folder):
            raise PermissionError(13, "Permission denied", url)
        return os_open(url, *args, **options)

    monkeypatch.setattr(os, "open", refuse_the_workers)
    with pytest.raises(PermissionError):
        verdict_on(attempt)


def test_a_verdict_that_comes_later_leaves_an_attempt_damaged(bench):
    bench.word_count(SMALL)
    job_id = bench.submit(MAP_ONLY)
    run_tasks(bench.amr, job_id)
    attempt = report(bench.amr, job_id).attempts[0]
    passed = StageFinding("map", "passed", "whole", 1, 1)
    verdict = Verdict(job_id, attempt.name, attempt.worker, attempt.receipt_digest, QUICK, "faults", (passed,))
    sealed = seal(verdict, {}, bench.amr.key)
    with bench.amr.ledger.writing() as db:
        db.execute(tables.attempts.update().values(state="damaged"))
        assert attempts.record_verdict(db, job_id, attempt, sealed, verdict, "", None, 1).state == "damaged"
    assert report(bench.amr, job_id).attempts[0].state == "damaged"
