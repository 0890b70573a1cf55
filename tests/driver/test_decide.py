"""The decision, on values alone: worked cases, and random jobs held to a plain statement of Rule 3."""

import random

import pytest
from msgspec.structs import replace

from airflow_amr.driver.decide import MAX_ATTEMPTS, Situation, decide
from airflow_amr.model.errors import AuditError
from airflow_amr.model.job import Drill
from airflow_amr.model.plan import Attempt
from airflow_amr.model.verdict import Policy, StageFinding, Verdict

POLICY = Policy()
TASKS = ("m-00000", "m-00001", "r-00000", "r-00001")


def judged(attempt, outcome, method="whole", digest="right", policy=POLICY):
    stage = "map" if attempt.task[0] == "m" else "reduce"
    digests = (digest,) if method == "whole" else ()
    finding = StageFinding(stage, outcome, method, 9, 9, exact=True, replay_digests=digests)
    verdict = Verdict("job", attempt.name, attempt.worker, "", policy, "faults", (finding,))
    return replace(attempt, state=outcome, verdict=verdict)


def history(task, *steps):
    """Each step is a worker and what `judged` takes."""
    return [
        judged(Attempt(task, number, "", worker=worker, input="" if task[0] == "m" else "(0, 0)"), *finding)
        for number, (worker, *finding) in enumerate(steps)
    ]


def decision_on(*histories, policy=POLICY, quarantined=()):
    attempts = {task: [] for task in TASKS} | {each[0].task: each for each in histories if each}
    inputs = lambda maps: dict.fromkeys(TASKS[2:], str(maps))  # noqa: E731
    return decide(Situation(attempts, inputs, policy, True, frozenset(quarantined), 4))


def audited(decision):
    return {audit.attempt.name: audit.doubts.about_worker for audit in decision.audits}


def test_reduces_wait_until_every_map_has_passed():
    first = history("m-00000", ("a", "passed"))
    waiting = decision_on(first, [Attempt("m-00001", 0, "", "unaudited", worker="b")])
    assert (waiting.runs, audited(waiting)) == ([], {"m-00001.0": False})
    assert [run.task for run in decision_on(first, history("m-00001", ("b", "passed"))).runs] == list(TASKS[2:])


def test_wrong_bars_the_worker_and_voids_only_its_sampled_passes():
    decision = decision_on(history("m-00000", ("a", "wrong")), history("m-00001", ("a", "passed", "sample")))
    assert (decision.barred, audited(decision)) == ({"a"}, {"m-00001.0": True})
    assert [(run.task, run.had_it) for run in decision.runs] == [("m-00000", {"a"})]
    assert "m-00001" in decision_on(history("m-00000", ("a", "wrong")), history("m-00001", ("a", "passed"))).accepted


def test_damage_bars_nobody_but_ends_the_sampling_of_that_worker():
    decision = decision_on(history("m-00000", ("a", "damaged")), history("m-00001", ("a", "passed", "sample")))
    assert (decision.barred, audited(decision)) == (set(), {"m-00001.0": True})


def test_a_quarantine_from_another_job_voids_sampled_passes():
    assert audited(decision_on(history("m-00000", ("a", "passed", "sample")), quarantined="a")) == {"m-00000.0": True}


def test_an_unverifiable_reducer_first_has_its_maps_replayed_whole():
    reducer, second = history("r-00000", ("c", "unverifiable")), history("m-00001", ("b", "passed"))
    decision = decision_on(history("m-00000", ("a", "passed", "sample")), second, reducer)
    assert (decision.failure, audited(decision)) == (None, {"m-00000.0": True})
    assert isinstance(decision_on(history("m-00000", ("a", "passed")), second, reducer).failure, AuditError)


def test_four_attempts_fail_the_job_and_name_the_workers():
    failure = decision_on(history("m-00000", *((worker, "wrong") for worker in "abcd"))).failure
    assert isinstance(failure, AuditError)
    assert "on a, b, c, d" in str(failure)


@pytest.mark.parametrize(("mode", "retried"), [("unconfined", 4), ("off", 0)])
def test_wrong_attempts_are_tried_again_unconfined_but_never_cleared_without_a_replay(mode, retried):
    wrong = history("m-00000", *((worker, "wrong") for worker in "abcd"))
    decision = decision_on(wrong, policy=Policy(replay={"map": mode}))
    assert (len(decision.audits), decision.accepted, decision.failure is None) == (retried, {}, bool(retried))


@pytest.mark.parametrize("seed", range(300))
def test_a_random_job_ends_with_the_rules_kept(seed):
    """Workers cheat at random, a sample catches half of that, and audits and runs end in any order."""
    draw = random.Random(seed)
    workers, attempts, cheated = "abcdefghijklmnopqrstuvwxyz", {task: [] for task in TASKS}, set()
    cheats = set(draw.sample(workers[:6], draw.randrange(5)))
    for _ in range(200):
        decision = decision_on(*attempts.values())
        if decision.failure or not (steps := [*decision.audits, *decision.runs]):
            break
        step = draw.choice(steps)
        if step in decision.runs:
            worker = draw.choice([each for each in workers if each not in decision.barred | step.had_it][:4])
            attempt = Attempt(step.task, len(attempts[step.task]), "", "unaudited", step.input, worker)
            attempts[step.task].append(attempt)
            cheated |= {attempt.name} if worker in cheats and draw.random() < 0.7 else set()
        else:
            attempt, method = step.attempt, "whole" if step.doubts.about_worker else "sample"
            caught = attempt.name in cheated and (step.doubts.about_worker or draw.random() < 0.5)
            finding = ("damaged",) if draw.random() < 0.05 else ("wrong",) if caught else ("passed", method)
            attempts[attempt.task][attempt.number] = judged(attempt, *finding)
    else:
        pytest.fail("The job did not end.")

    everything = [attempt for each in attempts.values() for attempt in each]
    caught = {attempt.worker for attempt in everything if attempt.state == "wrong"}
    if decision.failure:
        assert any(len(each) >= MAX_ATTEMPTS for each in attempts.values())
        return
    assert list(decision.accepted) == list(TASKS)
    assert all(attempt.state != "unaudited" for attempt in everything)
    for task, accepted in decision.accepted.items():
        assert accepted.state == "passed"
        assert task[0] == "m" or accepted.input == str(tuple(decision.accepted[each].number for each in TASKS[:2]))
        if accepted.worker in caught or any(each.state == "wrong" for each in attempts[task]):
            assert accepted.verdict.stages[0].method == "whole"
            assert accepted.name not in cheated


def test_a_drills_worker_is_given_a_task_if_its_only_attempt_was_lost():
    lost = Attempt("m-00000", 0, "", "lost", worker="a")
    attempts = {"m-00000": [lost, judged(Attempt("m-00000", 1, "", worker="b"), "passed")]}
    decision = decide(Situation(attempts, lambda _: {}, POLICY, True, frozenset(), 4, Drill(("a",), "drop")))
    assert [(run.task, run.on) for run in decision.runs] == [("m-00000", "a")]
