"""Many files, many tasks, long lines and awkward names."""

import json
import shlex

import pytest

from tests.bench import Bench


@pytest.mark.slow
def test_many_small_files_into_many_reducers(bench):
    """benchmarks/scale.py does this with 10,000 files, and with 1,000 maps by 100 reducers."""
    for number in range(100):
        bench.write(f"in/{number}.txt", f"key{number % 37}\t{number}\n")
    outcome = bench.run("-input in -output out -mapper cat -numReduceTasks 20")
    assert len(outcome.attempts) == 120
    assert bench.lines() == sorted(b"key%d\t%d" % (number % 37, number) for number in range(100))


@pytest.mark.slow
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
