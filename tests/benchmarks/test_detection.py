"""A quick, seeded part of the detection benchmark."""

import pytest

from airflow_amr.audit.sample import ClaimedSpans
from benchmarks.detection import POINTS, Point, audit_honest, measure
from benchmarks.honest_programs import PROGRAMS


@pytest.mark.slow
@pytest.mark.parametrize("point", [POINTS[index] for index in (1, 4, 5)], ids=lambda point: point.stage)
def test_cheats_are_caught_as_often_as_is_promised(point, tmp_path):
    assert measure(point, 150, tmp_path).keeps_the_promise


def test_the_default_policy_catches_every_one_of_a_few_bursts(tmp_path):
    assert measure(Point("map", "burst", 0.9999, 0.01), 20, tmp_path).caught == 20


def test_the_benchmark_would_notice_an_audit_that_compared_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(ClaimedSpans, "matches", lambda *_: True)
    assert not measure(POINTS[1], 20, tmp_path).keeps_the_promise


@pytest.mark.parametrize("name", PROGRAMS)
def test_honest_attempts_pass(name, tmp_path):
    assert [outcome for outcome, _ in audit_honest(name, 3, tmp_path).elements()] == ["passed"] * 3
