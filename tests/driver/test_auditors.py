import heapq
import logging

from hypothesis import given
from hypothesis import strategies as st

from airflow_amr.audit.whole_replay import Doubts
from airflow_amr.driver.auditors import audit_seconds, estimate
from airflow_amr.driver.loop import finish
from airflow_amr.model.plan import Attempt
from airflow_amr.model.receipt import Receipt, StageReceipt
from airflow_amr.model.verdict import Policy
from tests.bench import WORD_COUNT, count_words, prose


def test_the_cost_follows_what_will_be_replayed():
    def cost(policy, doubted=False, spans=True):
        stage = StageReceipt("map", "", 1_000_000, 0, (), {"eager": None} if spans else {})
        attempt = Attempt("m-00000", 0, "", receipt=Receipt("", "", "", "", (stage,)), seconds=100)
        return audit_seconds(attempt, policy, Doubts(doubted))

    assert cost(Policy(replay={"map": "off"})) < cost(Policy()) < cost(Policy(tamper_rate=0.0001)) < 100
    assert 100 < cost(Policy(1)) == cost(Policy(), doubted=True) == cost(Policy(), spans=False)


def test_the_size_follows_the_job_the_deadline_and_the_cap():
    assert estimate([10], 0, 8, None).size == 1
    assert estimate([10], 99, 8, None).size == 8
    assert estimate([100, 1, 1, 1], 0, 8, None).size == 2
    assert [estimate([10] * 20, 0, 8, deadline).size for deadline in (1000, 110, 60, 11, 5)] == [1, 2, 4, 8, 8]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 8), st.integers(1, 400))
def test_a_group_finishes_within_its_estimate_in_any_order(costs, most, deadline):
    likely = estimate(costs, 0, most, deadline)
    free_at = [0] * likely.size
    for cost in costs:
        heapq.heapreplace(free_at, free_at[0] + cost)
    assert max(free_at) <= likely.seconds + 1e-9
    assert likely.size <= most
    assert likely.seconds <= deadline + 1e-9 or likely.size == min(most, len(costs))


def test_a_deadline_that_cannot_be_met_is_logged_and_weakens_nothing(bench, caplog):
    bench.word_count(text := prose(200))
    with caplog.at_level(logging.INFO, "airflow_amr.driver.auditors"):
        finish(bench.amr, bench.submit(WORD_COUNT), deadline=0.001)
    assert "Using 2 of at most 2" in caplog.text
    assert caplog.text.count("likely to miss its deadline") == 1
    assert {attempt.state for attempt in bench.last_report().attempts} == {"passed"}
    assert bench.lines() == count_words(text)
