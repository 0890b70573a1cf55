import json
import secrets

from airflow_amr.driver.loop import finish
from airflow_amr.driver.report import report
from airflow_amr.driver.submit import read_command, submit
from airflow_amr.model.manifest import Owner
from tests.bench import DEFAULT_POLICY


def run(bench, command, policy=DEFAULT_POLICY, **functions):
    request = read_command(bench.amr, command, str(bench.folder), str(bench.folder), functions)
    job_id = submit(bench.amr, request, Owner(run_id=secrets.token_hex(4)), policy)
    finish(bench.amr, job_id)
    return report(bench.amr, job_id)


def findings(report):
    return {(each.stage, each.method, each.exact) for attempt in report.attempts for each in attempt.verdict.stages}


def sources(bench, line, *options, **arguments):
    done = bench.cli("trace", line, "--json", *options, **arguments)
    assert done.returncode == 0, done.stderr
    records = list(map(json.loads, done.stdout.splitlines()))
    assert {record["exact"] for record in records} == {True}
    return records
