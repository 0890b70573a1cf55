"""The table of states, held to what jobs really do."""

import re
from typing import get_args

import pytest

from airflow_amr.driver import states
from airflow_amr.driver.loop import finish, run_tasks, stop
from airflow_amr.ledger import jobs
from airflow_amr.model.errors import AuditError, ProgramError
from airflow_amr.model.manifest import Owner
from airflow_amr.model.plan import UNFINISHED, JobState
from airflow_amr.model.verdict import Policy
from tests.bench import MAPPER, REPOSITORY, WORD_COUNT

OWNER = Owner("dag", "count", "run")
PRINTS_THE_TIME = "import time\nprint(time.time_ns(), 1, sep='\\t')\n" + MAPPER


@pytest.fixture
def seen(monkeypatch):
    seen, set_state = [], jobs.set_state
    monkeypatch.setattr(jobs, "set_state", lambda db, job, *rest: seen.append(rest[0]) or set_state(db, job, *rest))
    return seen


def test_a_blocked_job_resumes_and_publishes(bench, seen):
    bench.word_count("to be\n", PRINTS_THE_TIME)
    run_tasks(bench.amr, job_id := bench.submit(WORD_COUNT, owner=OWNER))
    with pytest.raises(AuditError):
        finish(bench.amr, job_id)
    assert "`replay=False`" in bench.last_report().record.message
    finish(bench.amr, job_id, Policy(replay={"map": "off"}))
    assert seen == ["staged", "staged", "blocked", "staged", "published"]


def test_a_job_is_stopped_superseded_or_fails(bench, seen):
    bench.word_count("to be\n")
    run_tasks(bench.amr, job_id := bench.submit(WORD_COUNT, owner=OWNER))
    stop(bench.amr, job_id)
    bench.write("mapper.py", "raise ValueError")
    with pytest.raises(ProgramError):
        run_tasks(bench.amr, bench.submit(WORD_COUNT, owner=OWNER))
    assert seen == ["staged", "blocked", "superseded", "failed"]


def test_an_event_that_is_not_in_the_table_changes_nothing(bench):
    bench.word_count("to be\n")
    job_id = bench.run(WORD_COUNT).record.plan.job.id
    with bench.amr.ledger.writing() as db:
        assert {states.move(db, job_id, event) for event in states.MOVES} == {"published"}


def test_only_a_swap_moves_a_job_that_has_ended_and_every_state_can_be_reached():
    moves = [(event, old, new) for event, table in states.MOVES.items() for old, new in table.items()]
    assert {event for event, old, _ in moves if old not in UNFINISHED} == {"output swapped in"}
    assert {new for _, _, new in moves} == set(get_args(JobState))
    assert set(states.MOVES) == set(get_args(states.Event))


def test_nothing_else_sets_a_jobs_state():
    sources = (REPOSITORY / "airflow_amr").rglob("*.py")
    assert [path.name for path in sources if re.search(r"jobs\.set_state", path.read_text())] == ["states.py"]
