import base64
import gzip
import json
import os
import shutil
import subprocess
import sys

import pytest

from airflow_amr.cli.trace import parse_place
from airflow_amr.model.manifest import Owner
from tests.bench import Bench
from tests.provenance.support import RECOUNT

ODD_NAME = "my logs/a:1@2.txt"


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("chain")) as bench:
        bench.word_count("")
        bench.write(ODD_NAME, b"red fox\nblue caf\xe9 \x1b[2J fox\n")
        bench.write("my logs/b.gz", gzip.compress(b"hen\nfox hen\n"))
        bench.run(f"-input 'my logs' -output out {RECOUNT}", owner=Owner("zoo", "count", "monday"))
        bench.run(f"-input out -output top:1 {RECOUNT}", owner=Owner("zoo", "recount", "monday"))
        yield bench


def fox(bench):
    line = bench.parts("top:1")["part-00000"].splitlines().index(b"fox\t1") + 1
    return f"top:1/part-00000:{line}"


def records(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_json_has_a_line_for_each_record_and_loses_no_byte(chain):
    first, second, third = records(chain.cli("trace", fox(chain), "--json"))
    assert first == {"file": str(chain.folder / ODD_NAME), "line": 1, "offset": 0, "text": "red fox", "exact": True}
    assert second["text"] == "blue caf\ufffd \x1b[2J fox"
    assert base64.b64decode(second["base64"]) == b"blue caf\xe9 \x1b[2J fox"
    assert (third["line"], third["offset"], third["text"]) == (2, 4, "fox hen")


def test_text_is_inert_and_a_cut_list_says_so(chain):
    result = chain.cli("trace", fox(chain), "--start", 1, "--limit", 1)
    assert result.stdout == f"{chain.folder / ODD_NAME}:2: blue caf\\xe9 \\x1b[2J fox\n"
    assert "3 records in 2 files, exact. The list is cut off" in result.stderr
    assert "mapper.py, reducer.py" in result.stderr
    assert records(chain.cli("trace", fox(chain), "--count", "--json")) == [{"count": 3, "exact": True}]


def test_forward_from_a_name_with_colons(chain):
    fed = records(chain.cli("trace", f"{ODD_NAME}@0", "--forward", "--json"))
    assert [each["text"] for each in fed] == ["fox\t3", "red\t1", "1\t4", "3\t1", "fox\t1", "red\t1"]
    assert records(chain.cli("trace", f"{ODD_NAME}:1", "--forward", "--one-step", "--json")) == fed[:2]
    refused = chain.cli("trace", f"{ODD_NAME}:9", "--forward")
    assert refused.returncode == 2 and "has no line 9" in refused.stderr


def test_places():
    assert parse_place("hdfs://host:8020/a@b:3,7-9") == ("hdfs://host:8020/a@b", [range(3, 4), range(7, 10)], [])
    assert parse_place("a:1@20") == ("a:1", [], [20])
    assert parse_place("hdfs://host:8020/a") == ("hdfs://host:8020/a", [], [])


def test_the_job_gives_the_same_line_on_its_exported_inputs(chain):
    assert chain.cli("trace", "out", "--match", "^fox\t", "--export", "few").returncode == 0
    assert (chain.folder / "few/b").read_text() == "fox hen\n"
    chain.run(f"-input few -output again {RECOUNT}")
    assert {b"fox\t3", b"hen\t1"} <= set(chain.lines("again"))
    assert "already exists" in chain.cli("trace", fox(chain), "--export", "few").stderr


def test_a_backward_trace_imports_no_ledger_pandas_or_airflow(chain):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from airflow_amr.cli.main import main"
    command = [sys.executable, "-c", f"{script}; main()", "trace", fox(chain)]
    environment = os.environ | {"AMR_HOME": str(chain.home)}
    printed = subprocess.run(command, cwd=chain.folder, env=environment, capture_output=True, check=True).stdout.split()
    assert b"pyarrow" in printed and not {b"sqlalchemy", b"pandas", b"airflow"} & set(printed)


def test_lineage_of_a_run_and_of_an_output(chain):
    (of_run,) = records(chain.cli("lineage", "zoo", "monday", "--json"))
    count, recount = of_run["jobs"]
    assert [source["url"] for source in count["inputs"]] == [
        str(chain.folder / each) for each in (ODD_NAME, "my logs/b.gz")
    ]
    assert [(source["job"], source["dataset"]) for source in recount["inputs"]] == [
        (count["job"], count["dataset"]["digest"])
    ]
    assert records(chain.cli("lineage", "top:1", "--json")) == [of_run]
    assert f"wrote    {chain.folder}/out (dataset" in chain.cli("lineage", "zoo").stdout
    assert "latest run is monday" in chain.cli("lineage", "zoo", "friday").stderr


def test_lineage_follows_an_output_that_was_copied(chain):
    shutil.copytree(chain.folder / "top:1", chain.folder / "copy")
    assert records(chain.cli("lineage", "copy", "--json")) == records(chain.cli("lineage", "top:1", "--json"))


def test_a_part_is_not_taken_for_false_evidence(chain):
    refused = chain.cli("verify", "out/part-00000")
    assert refused.returncode == 2 and f"amr verify {chain.folder}/out" in refused.stderr


def test_a_closed_pipe_ends_a_trace_as_it_ends_grep(chain):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        ended = subprocess.run(["amr", "trace", fox(chain)], cwd=chain.folder, stdout=closed, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_a_home_may_hold_what_a_url_would_quote(chain):
    home = chain.folder / "a%41?b"
    assert chain.cli("run", "-input", "mapper.py", "-output", "homed", env={"AMR_HOME": str(home)}).returncode == 0
    assert (home / "ledger.db").exists()


@pytest.mark.parametrize("command", [["lineage", "out"], ["trace", "mapper.py:1", "--forward"]])
def test_the_wrong_home_is_named_and_not_made(chain, command):
    done = chain.cli(*command, env={"AMR_HOME": str(chain.folder / "mistaken")})
    assert (done.returncode, "mistaken" in done.stderr, (chain.folder / "mistaken").exists()) == (2, True, False)
