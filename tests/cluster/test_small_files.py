from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.cluster


def test_containers_that_run_32_tasks_each_report_them_all(bench):
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda number: bench.put(f"{number}\n", f"in.txt/{number}"), range(320)))
    outcome = bench.run(bench.command("-mapper cat -numReduceTasks 1"))
    assert [attempt.state for attempt in outcome.attempts] == ["passed"] * 321
    assert bench.lines() == sorted(b"%d\t" % number for number in range(320))
