"""Many runs, many files, many tasks, long lines and awkward names."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import URL

from airflow_amr.ledger import tables
from airflow_amr.model.manifest import Owner
from tests.bench import Bench
from tools import postgres


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def ledger_url(request):
    if request.param == "sqlite":
        yield ""
        return
    with postgres.server(postgres.find_programs() or pytest.skip("PostgreSQL is not installed")) as found:
        fields = (found[name] for name in ("login", "password", "host", "port", "schema"))
        yield URL.create("postgresql+psycopg", *fields).render_as_string(hide_password=False)


def test_sixteen_backfill_runs_share_a_new_ledger(tmp_path, ledger_url):
    def backfill(day):
        with Bench(tmp_path, ledger_url=ledger_url) as bench:
            bench.write(f"in-{day}.txt", f"day\t{day}\n" * 50)
            owner = Owner("nightly", "copy", f"backfill__{day}")
            bench.run(f"-input in-{day}.txt -output out/{day} -mapper cat", owner=owner)
            return bench.lines(f"out/{day}")

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(backfill, range(16))) == [[b"day\t%d" % day] * 50 for day in range(16)]
    with Bench(tmp_path, ledger_url=ledger_url) as bench:
        with bench.amr.ledger.reading() as db:
            positions = [row.position for row in db.execute(tables.chain.select())]
        assert sorted(positions) == list(range(1, 16 * 7 + 1))  # three receipts and verdicts, and a manifest, each
        checked = bench.cli("verify", "out/15", env={"AMR_LEDGER_URL": ledger_url})
        assert checked.returncode == 0, checked.stdout + checked.stderr


def test_of_two_commands_racing_for_one_output_exactly_one_publishes(bench):
    def race(name):
        bench.write(f"{name}.txt", f"{name}\t1\n")
        return bench.cli("run", "-input", f"{name}.txt", "-output", "out", "-mapper", "cat").returncode

    with ThreadPoolExecutor(2) as threads:
        codes = dict(zip(threads.map(race, "ab"), "ab", strict=True))
    assert set(codes) == {0, 2}
    assert bench.lines() == [f"{codes[0]}\t1".encode()]


def test_many_small_files_into_many_reducers(bench):
    """benchmarks/scale.py does this with 10,000 files, and with 1,000 maps by 100 reducers."""
    for number in range(100):
        bench.write(f"in/{number}.txt", f"key{number % 37}\t{number}\n")
    outcome = bench.run("-input in -output out -mapper cat -numReduceTasks 20")
    assert len(outcome.attempts) == 120
    assert bench.lines() == sorted(b"key%d\t%d" % (number % 37, number) for number in range(100))


def test_a_line_of_100_megabytes(bench):
    lines = [b"a\t1", b"long\t" + b"x" * 10**8, b"z\t2"]
    bench.write("in.txt", b"\n".join(lines))
    bench.write("copy_lines.py", "import sys\nfor line in sys.stdin:\n    sys.stdout.write(line)\n")
    bench.run("-input in.txt -output out -mapper 'python3 copy_lines.py' -reducer cat -files copy_lines.py")
    assert bench.lines() == lines


def test_names_with_spaces_quotes_colons_percents_and_other_scripts(tmp_path):
    odd = """it's "50%25" at 12:00? #1 データ@7"""
    with Bench(tmp_path / odd) as bench:
        bench.write(f"{odd}/{odd}.txt", "b\t2\na\t1\n")
        output = f"{odd} [out]*"
        bench.write(f"{odd} o/keep", "matches the output's name as a pattern")
        for _ in range(2):
            ran = bench.cli(
                "run", *shlex.split("-mapper 'cat -' --overwrite -input"), odd.replace("?", r"\?"), "-output", output
            )
            assert ran.returncode == 0, ran.stderr
        assert bench.lines(output) == [b"a\t1", b"b\t2"]
        assert (bench.folder / f"{odd} o/keep").exists()
        traced = json.loads(bench.cli("trace", f"{output}/part-00000:1", "--json").stdout)
        assert (traced["file"], traced["line"], traced["text"]) == (str(bench.folder / odd / f"{odd}.txt"), 2, "a\t1")
        assert bench.cli("verify", output).returncode == 0
