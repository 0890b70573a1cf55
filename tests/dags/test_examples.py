"""The example DAGs, in real Airflow."""

import random
import shutil
from collections import defaultdict
from datetime import datetime
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from dags.movies.generate import generate
from tests.bench import REPOSITORY
from tests.dags.twin import movie_ratings
from tools.airflow_home import AirflowHome

DAGS = REPOSITORY / "dags"


def copy_of_dags(folder, *files):
    """These DAG files with every helper folder, since Airflow parses all that it finds."""
    shutil.copytree(DAGS, folder / "dags", ignore=shutil.ignore_patterns("__pycache__"))
    for file in (folder / "dags").glob("*.py"):
        if file.name not in files:
            file.unlink()
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with AirflowHome(copy_of_dags(tmp_path_factory.mktemp("airflow"), "movie_ratings.py", "total_sort.py")) as home:
        yield home


def parts(output):
    return [part.read_bytes() for part in sorted(Path(output).glob("part-*"))]


@pytest.mark.slow
def test_movie_ratings_equal_an_independent_computation(home, tmp_path):
    tweets = Path(generate(tmp_path, count=1500, seed=1)["tweets"])
    # As real files come: CRLF, a blank line, a byte that is not UTF-8, a tab in the text, and no final newline.
    odd = b"\n2009-12-24 10:00:00\thttps://example.com/a\tGrease\tis gr\xe9at, 8 MILE too"
    tweets.write_bytes((tweets.read_bytes() + odd).replace(b"\n", b"\r\n"))

    run = home.test("movie_ratings", conf={"tweets": str(tweets), "released_by": 2009})

    assert run.state == "success", run.log
    paths = run.returned("find_paths")
    expected = movie_ratings(tweets, paths["titles"], paths["positive"], paths["negative"], released_by=2009)
    (result,) = parts(run.returned("ratings.audit"))
    assert result.decode().splitlines() == sorted(expected)
    rows = [line.split("\t") for line in expected]
    assert {rating for _, rating, _, _ in rows} == set("12345")
    assert any(november == "0" for _, _, november, _ in rows) and any(december == "0" for *_, december in rows)
    assert "eclipse" not in {title for title, *_ in rows}


@pytest.mark.slow
def test_sorted_parts_are_in_order_with_one_another_and_alike_in_size(home, tmp_path):
    draw = random.Random(0)
    # Most lines start alike, so ranges of equal width would not share them out.
    lines = [
        draw.choice([b"", *[b"common"] * 9]) + bytes(draw.choices(b"ab \t\\\xff9", k=draw.randrange(12)))
        for _ in range(8000)
    ]
    (tmp_path / "in.txt").write_bytes(b"\n".join(lines) + b"\n")

    run = home.test("total_sort", conf={"input": str(tmp_path / "in.txt"), "parts": 3})

    assert run.state == "success", run.log
    written = parts(run.returned("sort.audit"))
    assert b"".join(written).split(b"\n")[:-1] == sorted(lines)
    assert len(written) == 3
    assert all(0.2 < part.count(b"\n") / len(lines) < 0.5 for part in written)


@pytest.mark.servers
def test_the_schedule_parses_a_log_and_its_audit_triggers_the_report(tmp_path):
    copy_of_dags(tmp_path, "access_log.py")
    # Airflow parses any file that holds these two words, unless .airflowignore hides it.
    (tmp_path / "dags/web_server/helper.py").write_text("raise SystemError('airflow parsed this as a dag')")
    with AirflowHome(tmp_path) as home:
        home.start("api-server").start("dag-processor", "scheduler")  # the run begins at once, and needs the API

        def run_of(dag_id):
            query = "select run_id, run_type from dag_run where dag_id = ?"
            run_id, kind = home.wait_until(lambda: home.sql(query, dag_id), f"a run of {dag_id}")[0]
            run = home.wait(dag_id, run_id)
            assert run.state == "success", run.log
            return run, kind

        (parsing, first_cause), (reporting, second_cause) = run_of("access_log"), run_of("access_log_report")
        assert (first_cause, second_cause) == ("scheduled", "asset_triggered")
        assert not home.sql("select filename from import_error")

    lines = Path(parsing.returned("find_log")["log"]).read_text().splitlines()
    requests = [words for words in map(str.split, lines) if len(words) == 10]
    assert f"malformed lines = {len(lines) - len(requests)}" in parsing.log
    table = pq.read_table(parsing.returned("parse.audit"))
    times = [datetime.strptime(words[3] + words[4], "[%d/%b/%Y:%H:%M:%S%z]") for words in requests]
    assert sorted(table["time"].to_pylist()) == times
    assert table["bytes"].null_count == sum(words[9] == "-" for words in requests) > 0
    by_path = defaultdict(list)
    for words in requests:
        by_path[words[6].split("?")[0]].append((words[8] == "500", int(words[9].replace("-", "0"))))
    assert parts(reporting.returned("by_path.audit"))[0].decode().splitlines() == [
        f"{path}\t{len(rows)}\t{sum(error for error, _ in rows)}\t{sum(size for _, size in rows)}"
        for path, rows in sorted(by_path.items())
    ]
