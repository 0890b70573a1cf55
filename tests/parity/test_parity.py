import pytest

from airflow_amr.model.errors import ProgramError
from airflow_amr.model.verdict import Policy
from tests.parity.answers import answer_in, question_of, recorded_answers
from tests.parity.inputs import data_files, side_files, write_files
from tests.parity.jobs import JOBS

# 180 draws, so that a few thousand records are sampled as a large task's are.
POLICY = Policy(tamper_rate=0.05)


def test_every_job_has_a_current_answer():
    recorded = {name: answer["question"] for name, answer in recorded_answers().items()}
    assert recorded == {name: question_of(job) for name, job in JOBS.items()}, "run `make hadoop-answers`"


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gives_hadoops_part_files_and_nobody_is_accused(bench, name):
    job = JOBS[name]
    write_files(bench.folder, side_files())
    write_files(bench.folder / "data", data_files())
    arguments = job.arguments(bench.folder / "data", "out")
    if job.fails:
        with pytest.raises(ProgramError):
            bench.run(arguments, POLICY)
    else:
        attempts = bench.run(arguments, POLICY).attempts
        assert {attempt.state for attempt in attempts} == {"passed"}
        assert len({attempt.task for attempt in attempts}) == len(attempts)
    assert answer_in(bench.folder / "out", job) == recorded_answers()[name]["parts"]

    report = bench.last_report()
    assert report.convicted == report.suspects == []
    if job.spans:
        findings = [finding for attempt in report.attempts for finding in attempt.verdict.stages]
        stages = [[each for each in findings if each.stage == stage] for stage in ("map", "combine", "reduce")]
        spans = ["exact" if all(each.exact for each in stage) else "wide" for stage in stages if stage]
        assert " ".join(spans) == job.spans
        assert all(each.method == "sample" for each in findings if each.exact and each.units > 1500)
