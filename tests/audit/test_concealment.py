"""Nothing that a worker can see tells it whether, or where, it is sampled."""

import msgspec
import sqlalchemy as sa

from airflow_amr.driver import dispatch
from airflow_amr.driver.loop import audit_share, finish, run_tasks
from airflow_amr.driver.tracking import TrackedJob
from airflow_amr.ledger import tables
from airflow_amr.model.verdict import Policy
from tests.audit.support import QUICK, TEXT
from tests.bench import WORD_COUNT


def seeds(bench):
    with bench.amr.ledger.reading() as db:
        return list(db.execute(sa.select(tables.attempts.c.seed).order_by("task", "number")).scalars())


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_a_wave_is_the_same_whatever_the_policy(bench):
    bench.word_count("a\n")
    described = []
    for policy in (Policy(0.5, 0.5), Policy(1), Policy(replay={"map": "off"})):
        job = TrackedJob(bench.amr, bench.submit(WORD_COUNT, policy, overwrite=True)).plan.job
        described.append(msgspec.structs.replace(job, id="", work="", seed=0))
        finish(bench.amr, job.id)
    assert described[0] == described[1] == described[2]


def test_no_seed_exists_until_the_receipt_is_pinned(bench, monkeypatch):
    pin, drawn_before = dispatch.pin, []
    monkeypatch.setattr(dispatch, "pin", lambda *args: drawn_before.append(sum(map(bool, seeds(bench)))) or pin(*args))
    bench.word_count("a\nb\n" * 5)
    bench.run(WORD_COUNT)
    assert drawn_before == list(range(len(seeds(bench))))
    assert len({seed for seed in seeds(bench) if len(seed) == 64}) == len(drawn_before)


def test_an_audit_leaves_no_trace_in_the_work_folder_and_never_draws_again(bench):
    bench.word_count(TEXT)
    job_id = bench.submit(WORD_COUNT, QUICK)
    run_tasks(bench.amr, job_id)
    before, drawn = snapshot(bench.home / "work"), seeds(bench)
    audit_share(bench.amr, job_id, QUICK, 0, 1)
    assert {each.verdict.stages[0].method for each in bench.last_report().attempts} == {"sample"}
    assert snapshot(bench.home / "work") == before

    finish(bench.amr, job_id, Policy(0.9, 0.1))
    assert seeds(bench) == drawn
    published = [content for _, content in snapshot(bench.folder / "out").values() if content]
    assert not any(
        seed.encode() in content for seed in drawn for content in [*published, *(c or b"" for _, c in before.values())]
    )
