"""Sizes a job's auditor group from what its audits are likely to cost. This takes values and returns values."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from airflow_amr.model.attempt import Attempt
from airflow_amr.model.value import Stage
from airflow_amr.model.verdict import Policy

# Rough, and on the slow side: an estimate that is too high only asks for another auditor.
_SECONDS_PER_STAGE, _SCAN_SHARE = 0.1, 0.2
_REPLAYED_PER_DRAW = 5  # x units and x rows, twice over, and x consecutive units


def audit_seconds(attempt: Attempt, policy: Policy, whole: Collection[Stage]) -> float:
    """A scan costs a share of what the attempt did, and a replay as much as the worker spent on those units."""
    stages = attempt.receipt.stages if attempt.receipt else ()
    seconds = 0.0
    for stage in stages:
        mode = policy.mode(stage.stage)
        sampled = mode == "confined" and stage.spans and stage.stage not in whole and policy.accountability < 1
        share = min(1, _REPLAYED_PER_DRAW * policy.sample_size / max(stage.units, 1)) if sampled else mode != "off"
        seconds += _SECONDS_PER_STAGE + (_SCAN_SHARE + share) * attempt.seconds / len(stages)
    return seconds


class Estimate(NamedTuple):
    audits: int
    work: float
    """Seconds, if one auditor did them all."""
    size: int
    seconds: float
    """At most, for a group of this size."""


def estimate(costs: Sequence[float], unfinished: int, most: int, deadline: float | None) -> Estimate:
    """For audits with these costs, and for those of `unfinished` tasks, which are taken to cost the average.

    With a deadline, the group is the smallest that meets it. Without, it is as large as still shortens the audit.
    """
    count, longest = len(costs) + unfinished, max(costs)
    work = sum(costs) * count / len(costs)
    if deadline is None:
        size = math.ceil(work / longest) if longest else count
    else:  # however the audits are dealt out, the others are shared evenly before the longest one starts
        size = math.ceil((work - longest) / (deadline - longest)) if deadline > longest else count
    size = max(1, min(size, count, most))
    return Estimate(count, work, size, longest + (work - longest) / size)
