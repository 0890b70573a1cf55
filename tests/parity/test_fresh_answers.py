"""A few of the recorded answers, asked of real Hadoop again."""

import pytest

from tests.parity.answers import recorded_answers
from tests.parity.jobs import JOBS
from tools.cluster.fixtures import cluster
from tools.record_hadoop_answers import ask_hadoop

__all__ = ["cluster"]


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["secondary-sort", "aggregate", "messy-input", "old-dialect", "split-boundaries"])
def test_hadoop_still_gives_the_recorded_answer(cluster, tmp_path, name):
    assert ask_hadoop(JOBS[name], cluster, tmp_path) == recorded_answers()[name]["parts"]
