"""Rule 3: whose an output is, and what is never replaced."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_amr.driver.loop import finish, run_tasks
from airflow_amr.model.errors import UsageError
from airflow_amr.model.manifest import Owner
from tests.bench import Bench

COPY = "-input in.txt -output out -mapper cat -numReduceTasks 0 -D mapreduce.job.maps=1"
MONDAY = Owner("nightly", "copy", "scheduled__1", logical_date="2030-01-07")
MONDAY_AGAIN = Owner("nightly", "copy", "backfill__1", logical_date="2030-01-07")
TUESDAY = Owner("nightly", "copy", "scheduled__2", logical_date="2030-01-08")


@pytest.fixture(autouse=True)
def _input(bench):
    bench.write("in.txt", "first\t1\n")


def test_only_the_owner_replaces_an_output_without_overwrite(bench):
    bench.run(COPY, owner=MONDAY)
    bench.write("in.txt", "second\t2\n")
    with pytest.raises(UsageError, match=r"already exists, published by task nightly\.copy of 2030-01-07"):
        bench.submit(COPY, owner=TUESDAY)
    assert bench.lines() == [b"first\t1"]
    bench.run(COPY, owner=MONDAY_AGAIN)
    assert bench.lines() == [b"second\t2"]
    bench.write("in.txt", "third\t3\n")
    bench.run(COPY, owner=TUESDAY, overwrite=True)
    assert bench.lines() == [b"third\t3"]


@pytest.mark.parametrize("output", ["out", "out/below", "."])
def test_a_leased_output_is_refused_with_the_folders_around_it(bench, output):
    bench.submit(COPY.replace("-output out", "-output day/out"), owner=MONDAY)
    with pytest.raises(UsageError, match=r"Another job is writing .* task nightly"):
        bench.submit(COPY.replace("-output out", f"-output day/{output}"), owner=TUESDAY)


def test_of_two_runs_racing_for_an_output_the_displaced_one_never_publishes(bench):
    first = bench.submit(COPY, owner=MONDAY)
    run_tasks(bench.amr, first)
    with Bench(bench.folder) as rival:
        rival.write("other.txt", "rival\t2\n")
        rival.run(COPY.replace("in.txt", "other.txt"), owner=TUESDAY, overwrite=True)
    with pytest.raises(UsageError, match="superseded"):
        finish(bench.amr, first)
    assert bench.lines() == [b"rival\t2"]
    assert not list((bench.home / "work").iterdir())


def test_overwrite_never_deletes_what_no_job_wrote(bench):
    thesis = bench.write("out/thesis.tex", "years of work")
    with pytest.raises(UsageError, match=r"holds 'thesis\.tex'"):
        bench.submit(COPY, overwrite=True)
    assert thesis.exists()


@pytest.mark.parametrize("name", ["thesis.tex", "part-00000"])
def test_what_appears_in_the_output_while_the_job_runs_is_not_replaced(bench, name):
    job_id = bench.submit(COPY)
    theirs = bench.write(f"out/{name}", "somebody's")
    with pytest.raises(UsageError, match="exists"):
        finish(bench.amr, job_id)
    assert theirs.read_text() == "somebody's"


def test_plain_hadoops_output_is_replaced_only_with_overwrite(bench):
    for name in (
        "part-00007",
        "part-r-00001.gz",
        "part-00002-1f3a-c000.csv",
        "_SUCCESS",
        ".part-00007.crc",
        "._SUCCESS.crc",
    ):
        bench.write(f"out/{name}", "")
    with pytest.raises(UsageError, match="already exists"):
        bench.submit(COPY)
    bench.run(COPY, overwrite=True)
    assert list(bench.parts()) == ["part-00000"]


@pytest.mark.parametrize(
    ("source", "output"), [("data", "data"), ("data", "data/out"), ("data/part-*", "data"), ("data", "link")]
)
def test_an_output_that_overlaps_an_input_is_refused(bench, source, output):
    bench.write("data/part-00000", "precious\n")
    (bench.folder / "link").symlink_to("data")
    with pytest.raises(UsageError, match="overlaps the input"):
        bench.submit(f"-input {source} -output {output} -mapper cat", overwrite=True)


@pytest.mark.parametrize("name", ["part-numbers.csv", "part-1.mp4", "part-suppliers/list.txt"])
def test_files_that_only_begin_like_parts_are_never_replaced(bench, name):
    theirs = bench.write(f"out/{name}", "precious")
    with pytest.raises(UsageError, match="which is not a part file"):
        bench.submit(COPY, overwrite=True)
    assert theirs.read_text() == "precious"


def test_an_output_below_a_file_is_a_mistake_and_no_outage(bench):
    bench.write("notes", "")
    with pytest.raises(UsageError, match="a part of that path is a file"):
        bench.submit("-input in.txt -output notes/out -mapper cat")


def test_an_output_that_could_never_be_swapped_in_is_refused_before_any_task(bench, monkeypatch):
    locked = bench.write("locked/other", "").parent
    # Modes do not bind root, and only root can mount.
    monkeypatch.setattr(os, "access", lambda path, mode, real=os.access: path != locked and real(path, mode))
    with pytest.raises(UsageError, match="may not write in"):
        bench.submit("-input in.txt -output locked/day/out -mapper cat")
    monkeypatch.setattr(os.path, "ismount", lambda path: path == str(bench.folder / "out"))
    with pytest.raises(UsageError, match="is a mount point"):
        bench.submit(COPY)


def test_a_private_output_stays_private_when_it_is_replaced(bench):
    (bench.folder / "out").mkdir(mode=0o700)
    bench.run(COPY)
    assert (bench.folder / "out").stat().st_mode & 0o777 == 0o700


def test_an_output_inside_a_published_one_is_refused(bench):
    bench.run(COPY)
    with pytest.raises(UsageError, match="lies inside the published output"):
        bench.submit(COPY.replace("-output out", "-output out/more/yet"), overwrite=True)


def test_of_two_commands_racing_for_one_output_exactly_one_publishes(bench):
    def race(name):
        bench.write(f"{name}.txt", f"{name}\t1\n")
        return bench.cli("run", "-input", f"{name}.txt", "-output", "out", "-mapper", "cat").returncode

    with ThreadPoolExecutor(2) as threads:
        codes = dict(zip(threads.map(race, "ab"), "ab", strict=True))
    assert set(codes) == {0, 2}
    assert bench.lines() == [f"{codes[0]}\t1".encode()]
