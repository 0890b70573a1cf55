"""Rule 2: who is convicted, who stays a suspect, and how a suspect is trusted again."""

import json
import random
import shlex
from itertools import combinations
from math import comb

import pytest

from airflow_amr.driver.loop import finish
from airflow_amr.ledger import workers
from airflow_amr.model.conviction import RUNS, TrialRun, next_side, outcome
from airflow_amr.model.errors import AuditError
from airflow_amr.model.job import Drill
from airflow_amr.model.manifest import Owner
from tests.audit.support import MAP_ONLY, having, standings
from tests.bench import MAPPER, WORD_COUNT, cheating, count_words, prose

TEXT = prose(400)
PLACES = RUNS["suspect"] + RUNS["other"]


def tried(seed, is_same):
    runs = []
    while not outcome(runs):
        side = next_side(seed, runs)
        runs.append(TrialRun(side, side, "same" if is_same(len(runs), side) else "different"))
    return outcome(runs)


def test_whatever_the_clock_does_only_one_order_of_a_trial_convicts():
    """Here the output depends on when a run happens, and never on who runs it."""
    convicting = [
        wrong
        for count in range(PLACES + 1)
        for wrong in combinations(range(PLACES), count)
        if tried("seed", lambda place, _, wrong=wrong: place not in wrong) == "convicted"
    ]
    assert len(convicting) == 1 and comb(PLACES, RUNS["suspect"]) > 1000


def test_the_order_is_a_fresh_draw_for_each_attempt():
    def order(seed):
        return tuple(next_side(seed, [TrialRun("other", "", "same")] * done) for done in range(PLACES))

    assert len({order(str(seed)) for seed in range(300)}) > 250


def test_a_coin_convicts_less_than_once_in_a_thousand_and_a_steady_cheat_always():
    draw = random.Random(0)
    outcomes = [tried(str(seed), lambda *_: draw.random() < 0.62) for seed in range(5000)]
    assert outcomes.count("convicted") < 5
    assert {tried(str(seed), lambda _, side: side != "suspect") for seed in range(50)} == {"convicted"}


def wrong_once(bench, program=MAPPER):
    """local-1 adds a row the first time that it runs."""
    mark = bench.folder / "was-wrong"
    return (
        f"import os\nif os.environ['AMR_WORKER'] == 'local-1' and not os.path.exists({str(mark)!r}):\n"
        f"    open({str(mark)!r}, 'w')\n    print('invented\\t1')\n{program}"
    )


def test_a_worker_that_is_right_in_its_trial_stays_a_suspect_with_unproven_evidence(bench):
    bench.word_count(TEXT, wrong_once(bench))
    report = bench.run(WORD_COUNT)
    assert (report.convicted, report.suspects, standings(bench)) == ([], ["local-1"], {"local-1": "suspect"})
    assert bench.lines() == count_words(TEXT)
    assert "got it right, so it is not proven" in report.trial_findings[0]
    verified = bench.cli("verify", *report.evidence)
    assert verified.returncode == 0 and "unproven" in verified.stdout


def test_a_suspect_is_replayed_whole_until_enough_tasks_have_passed(bench, monkeypatch):
    monkeypatch.setattr(workers, "PASSES_TO_BE_TRUSTED", 2)
    bench.word_count(prose(16_000), wrong_once(bench))
    bench.run(MAP_ONLY)
    for method, standing in (("whole", "suspect"), ("whole", "trusted"), ("sample", "trusted")):
        (own,) = [each for each in bench.run(MAP_ONLY, overwrite=True).attempts if each.worker == "local-1"]
        assert (own.verdict.stages[0].method, standings(bench)) == (method, {"local-1": standing})


def test_a_worker_can_be_quarantined_by_hand(bench):
    bench.word_count(TEXT)
    bench.run(WORD_COUNT)
    assert bench.cli("workers", "quarantine", "local-1", "--reason", "its memory is failing").returncode == 0
    assert "local-1" not in {each.worker for each in bench.run(WORD_COUNT, overwrite=True).attempts}
    assert bench.cli("workers", "quarantine", "loacl-0", "--reason", "misspelt").returncode == 2


@pytest.mark.slow
def test_a_caught_worker_gets_none_of_the_tasks_that_are_still_queued(bench):
    slow = "import os, time\ntime.sleep(0.2 * (os.environ['AMR_WORKER'] != 'auditor'))\n"
    bench.word_count(prose(6000), cheating(slow + MAPPER, "alter"))
    report = bench.run(f"{MAP_ONLY} -Dmapreduce.job.maps=40")
    assert report.convicted == ["local-1"]
    assert len([each for each in report.attempts if each.worker == "local-1" and each.receipt]) < 20


def test_an_unverifiable_task_passes_once_its_cause_is_mended(bench):
    needed = bench.write("needed", "")
    needs_it = f"import os\nif os.environ['AMR_WORKER'] == 'auditor':\n    open({str(needed)!r})\n"
    bench.word_count(TEXT, needs_it + MAPPER)
    needed.unlink()
    job_id = bench.submit(WORD_COUNT, owner=Owner("dag", "count", "run"))
    with pytest.raises(AuditError, match="unverifiable"):
        finish(bench.amr, job_id)
    needed.touch()
    finish(bench.amr, job_id)
    assert bench.lines() == count_words(TEXT) and not having(bench.last_report(), "unverifiable")


def test_a_malformed_file_convicts_with_no_trial(bench):
    bench.word_count(TEXT)
    report = bench.run(WORD_COUNT, drill=Drill(("local-1",), "hostile-file"))
    assert (report.convicted, report.trials) == (["local-1"], {})
    assert "malformed" in bench.cli("verify", *report.evidence).stdout


def test_a_drill_that_changes_nothing_says_so(bench):
    bench.word_count(TEXT)
    command = ["run", *shlex.split(WORD_COUNT), "--overwrite", "--drill", "stateless"]
    assert "No alarm fired" in bench.cli(*command).stdout
    assert json.loads(bench.cli(*command, "--json").stdout)["alarm_fired"] is False
