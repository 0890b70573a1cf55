"""Programs that go wrong only on some workers, through the whole loop."""

import pytest

from airflow_amr.driver.loop import finish, run_tasks
from airflow_amr.driver.report import report
from airflow_amr.ledger import workers
from airflow_amr.model.errors import AuditError, ProgramError
from tests.bench import MAPPER, REDUCER, WORD_COUNT, cheating, count_words, prose

TEXT = prose(20_000)


def standings(bench):
    with bench.amr.ledger.reading() as db:
        return workers.standings(db)


def test_honest_workers_pass_on_a_sample(bench):
    bench.word_count(TEXT)
    outcome = bench.run(WORD_COUNT)
    assert bench.lines() == count_words(TEXT)
    findings = [stage for attempt in outcome.attempts for stage in attempt.verdict.stages]
    assert [(each.outcome, each.method, each.exact) for each in findings] == [("passed", "sample", True)] * 4
    assert standings(bench) == {}
    assert not list((bench.home / "work").iterdir())
    assert {path.name for path in bench.home.glob("audit/*/*")} == {"job.json", outcome.record.plan.job.bundle.digest}


@pytest.mark.parametrize(("role", "how"), [("mapper", "alter"), ("reducer", "invent")])
def test_a_cheat_is_convicted_and_replaced(bench, role, how):
    bench.word_count(TEXT, **{role: cheating({"mapper": MAPPER, "reducer": REDUCER}[role], how)})
    outcome = bench.run(WORD_COUNT)
    assert bench.lines() == count_words(TEXT)
    assert outcome.convicted == ["local-1"]
    assert standings(bench) == {"local-1": "quarantined"}
    assert [attempt.task[0] for attempt in outcome.attempts if attempt.state == "wrong"] == [role[0]]
    assert len(outcome.attempts) == 5


def test_a_later_job_keeps_off_a_quarantined_worker(bench):
    text = prose(500)
    bench.word_count(text, cheating(MAPPER, "alter"))
    bench.run(WORD_COUNT)
    outcome = bench.run(WORD_COUNT, overwrite=True)
    assert {attempt.worker for attempt in outcome.attempts} == {"local-0", "local-2"}
    assert bench.lines() == count_words(text)


def test_a_wrong_attempt_voids_the_workers_sampled_passes(bench):
    bench.word_count(TEXT, reducer=cheating(REDUCER, "drop"))
    methods = {
        each.worker: each.verdict.stages[0].method for each in bench.run(WORD_COUNT).attempts if each.task[0] == "m"
    }
    assert methods == {"local-0": "sample", "local-1": "whole"}


@pytest.mark.slow
def test_when_every_worker_cheats_nobody_is_blamed(bench):
    bench.word_count(prose(500), cheating(MAPPER, "alter", workers=None))
    with pytest.raises(AuditError, match=r"tried 4 times, on local-\d.*No worker is blamed"):
        bench.run(WORD_COUNT)
    assert not (bench.folder / "out").exists()
    assert bench.last_report().convicted == bench.last_report().evidence == []
    assert set(standings(bench).values()) == {"trusted"}


def test_an_audit_after_the_job_reruns_only_reducers_whose_input_changed(bench):
    text = prose(300)
    one_extra_row = "import os\nif os.environ['AMR_WORKER'] == 'local-1':\n    print('invented\\t1')\n"
    bench.word_count(text, MAPPER + one_extra_row)
    job_id = bench.submit(WORD_COUNT)
    run_tasks(bench.amr, job_id)
    assert {attempt.state for attempt in report(bench.amr, job_id).attempts} == {"unaudited"}
    assert not (bench.folder / "out").exists()
    finish(bench.amr, job_id)
    outcome = report(bench.amr, job_id)
    assert bench.lines() == count_words(text)
    assert outcome.convicted == ["local-1"]
    assert [attempt.state for attempt in outcome.attempts if attempt.task[0] == "r"] == ["passed"] * 3


@pytest.mark.slow
def test_a_false_row_that_crashes_the_reducer_is_not_blamed_on_the_user(bench):
    poison = """
import os, sys
for line in sys.stdin:
    for word in line.split():
        print(word, "x" if word == "rare" and os.environ["AMR_WORKER"] == "local-1" else 1, sep="\\t")
"""
    text = "rare\n".join([prose(5000, seed=1), TEXT, prose(5000, seed=2)])
    bench.word_count(text, poison)
    job_id = bench.submit(WORD_COUNT)
    run_tasks(bench.amr, job_id)
    finish(bench.amr, job_id)
    assert report(bench.amr, job_id).convicted == ["local-1"]
    assert bench.lines() == count_words(text)


def test_a_crash_on_one_worker_is_retried_on_another(bench):
    text = prose(100)
    bench.word_count(text, "import os\nassert os.environ['AMR_WORKER'] != 'local-1'\n" + MAPPER)
    outcome = bench.run(WORD_COUNT)
    assert [attempt.worker for attempt in outcome.attempts if attempt.state == "failed"] == ["local-1"]
    assert bench.lines() == count_words(text)
    assert standings(bench) == {}


def test_a_failing_program_shows_its_code_its_stderr_and_its_place(bench):
    text = prose(50) + "bad line\n" + prose(5)
    mapper = """
import sys
for line in sys.stdin:
    if "bad" in line:
        print("no good", file=sys.stderr)
        sys.exit(7)
"""
    bench.word_count(text, mapper)
    with pytest.raises(ProgramError) as raised:
        bench.run(WORD_COUNT)
    assert f"exited with code 7 while reading {bench.folder}/in.txt at offset {text.index('bad')}." in str(raised.value)
    assert str(raised.value).endswith("no good")
    assert not list((bench.home / "work").iterdir())
