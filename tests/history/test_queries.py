"""The queries add up in SQL, on both databases, what the job's report gives one attempt at a time."""

import time
from collections import Counter

import pytest

from airflow_amr.driver.loop import finish, run_tasks
from airflow_amr.driver.report import report
from airflow_amr.history import attempt_queries, job_queries
from airflow_amr.history.job_queries import Selection
from airflow_amr.history.lineage import source_groups
from airflow_amr.model.manifest import Owner
from airflow_amr.ui.job_status import job_status
from tests.bench import MAPPER, WORD_COUNT, Bench, cheating, prose


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def bench(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else ""
    with Bench(tmp_path, ledger_url=url) as bench:
        yield bench


def test_summaries_equal_the_attempts_of_a_job_whose_reducers_ran_twice(bench):
    bench.word_count(prose(16_000), mapper=cheating(MAPPER, "alter"))
    command = f"-D mapreduce.job.maps=2 {WORD_COUNT} -combiner 'python3 reducer.py'"
    job_id = bench.submit(command, owner=Owner("dag", "count", "run"))
    run_tasks(bench.amr, job_id)
    finish(bench.amr, job_id)
    whole = report(bench.amr, job_id)
    accepted = {each.task: each for each in whole.attempts}.values()
    assert len(whole.attempts) == len(accepted) + 3

    tasks, replayed = Counter(), Counter()
    for stage in (stage for each in accepted for stage in each.verdict.stages):
        tasks[stage.describe_check(whole.record.policy)] += 1
        replayed[stage.describe_check(whole.record.policy)] += stage.replayed * (stage.stage != "combine")
    with bench.amr.ledger.reading() as db:
        (row,) = job_queries.of_run(db, "dag", "run")
        status = job_status(db, "", row, messages=True)
        assert {each.words: each.tasks for each in status.promises} == tasks
        assert {each.words: each.replayed or 0 for each in status.promises} == dict(replayed)
        assert {each.method for each in status.promises} == {"sample", "whole"}
        assert (status.maps_done, status.reduces_done, status.trouble_count) == (2, 2, 1)
        assert (status.troubles[0].attempt.worker, status.troubles[0].rerun.state) == ("local-1", "passed")
        assert [step.name for step in status.steps] == ["local-1"]

        found = Selection(["dag"], time.time() - job_queries.DAY, "findings", worker="local-1", text="OUT")
        assert job_queries.newest(db, found, 5) == [row]
        assert (
            job_queries.newest(db, found, 5, before=row.submitted)
            == job_queries.newest(db, Selection(["other"]), 5)
            == []
        )
        assert (
            job_queries.newest(db, Selection(["dag"], kind="drills"), 5)
            == job_queries.still_blocked(db, found, 5)
            == []
        )
        ((day, sums),) = job_queries.by_day(db, found).items()
        assert (day, sums.jobs, sums.findings, sums.drill_findings) == (row.submitted // job_queries.DAY, 1, 1, 0)
        assert sums.work_seconds == pytest.approx(sum(each.seconds for each in whole.attempts))
        assert job_queries.by_job(db, [job_id])[job_id].cost == pytest.approx(sums.cost)
        by_worker = job_queries.by_worker(db, ["dag"])
        assert {name: each.attempts for name, each in by_worker.items()} == Counter(a.worker for a in whole.attempts)
        assert [name for name, each in by_worker.items() if each.wrong] == ["local-1"]
        assert attempt_queries.findings_on(db, "local-1", ["dag"], 5) == [(job_id, status.troubles[0].attempt)]
        assert [each.path for each in source_groups(db, job_id)] == [str(bench.folder / "in.txt")]
