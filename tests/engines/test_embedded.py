import json
import shlex

import pytest

from tests.bench import WORD_COUNT, Bench, count_words
from tests.engines.contract import EngineContract

OWN_ENGINE = """
from airflow_amr.engines.embedded import EmbeddedEngine

class Renamed(EmbeddedEngine):
    def workers_in_use(self, avoid):
        return [name for name in ("left", "right") if name not in avoid]
"""


class TestEmbeddedEngine(EngineContract):
    @pytest.fixture
    def bench(self, tmp_path):
        with Bench(tmp_path, workers=3) as bench:
            yield bench

    def command(self, bench, text, maps):
        bench.write("in.txt", text)
        return f"{WORD_COUNT.partition(' -reducer')[0]} -files mapper.py -numReduceTasks 0 -D mapreduce.job.maps={maps}"


def test_another_package_adds_an_engine_through_its_entry_point(bench):
    bench.write("site/renamed.py", OWN_ENGINE)
    bench.write("site/renamed-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: renamed\nVersion: 1\n")
    bench.write("site/renamed-1.dist-info/entry_points.txt", "[airflow_amr.engines]\nrenamed = renamed:Renamed\n")
    bench.word_count("to be or\nnot to be\n")
    command = ("run", "--engine", "renamed", "--workers", 2, "--json", *shlex.split(WORD_COUNT))
    assert "no engine named 'renamed'. Use one of embedded, hadoop" in bench.cli(*command).stderr
    done = bench.cli(*command, env={"PYTHONPATH": str(bench.folder / "site")})
    assert {each["worker"] for each in json.loads(done.stdout)["attempts"]} == {"left", "right"}
    assert bench.lines() == count_words("to be or not to be")


def test_a_mistyped_engine_leaves_no_home_behind(bench):
    done = bench.cli("run", *shlex.split(WORD_COUNT), env={"AMR_ENGINE": "bogus", "AMR_HOME": "new-home"})
    assert (done.returncode, (bench.folder / "new-home").exists()) == (2, False)


def test_a_whole_url_is_traced_without_the_engines_configuration(bench):
    bench.word_count("a\n")
    bench.run(WORD_COUNT)
    done = bench.cli("trace", f"file://{bench.folder}/out", "--match", "a", env={"AMR_ENGINE": "hadoop"})
    assert done.stdout.endswith("in.txt:1: a\n"), done.stderr
