"""The forecast for each style of program is what the audit of the same job finds."""

import pytest

from airflow_amr.driver.preflight import check_job
from airflow_amr.model.verdict import Policy
from airflow_amr.planning.dialect import parse
from airflow_amr.storage.filesystems import LOCAL
from tests.parity.inputs import data_files, side_files, write_files
from tests.parity.jobs import JOBS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("combiner", "printed the same for each group"),
        ("join", "printed the same for each record"),
        ("in-mapper-combining", "prints after its input has ended"),
        ("seeded-random", "depends on other records"),
        ("child-process", "does not read all of its input from sys.stdin"),
        ("awk", "not a Python 3 script"),
        ("secondary-sort-with-unnamed-groups", "With `-D amr.reduce.group.fields=1` a sample would do"),
    ],
)
def test_forecasts_are_what_the_audit_finds(bench, tmp_path, name, why):
    write_files(tmp_path, side_files() | data_files())
    request = parse(LOCAL, JOBS[name].arguments(tmp_path, "out"), files_base=str(tmp_path), data_base=str(tmp_path))
    forecasts = check_job(bench.amr, request, Policy())
    expected = [{"exact": "sampled", "wide": "whole"}[spans] for spans in JOBS[name].spans.split()]
    assert [each.audit for each in forecasts] == expected
    assert why in " ".join(each.why for each in forecasts)
