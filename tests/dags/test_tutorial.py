"""Runs the commands and the code in the docs as they are written, and checks the diagram of a job's states."""

import os
import re
import shutil
import subprocess

import pytest

from airflow_amr.driver.states import MOVES
from tests.bench import REPOSITORY, count_words, prose

END = "--- end of command ---"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def shows(shown, printed):
    """Runs of white space count as one space, and `...` stands for anything."""
    pattern = ".*".join(re.escape(" ".join(piece.split())) for piece in shown.split("..."))
    return re.fullmatch(pattern, " ".join(printed.split()))


@pytest.mark.slow
@pytest.mark.parametrize("page", ["tutorial.md", "one-record.md"])
def test_a_pages_commands_print_what_it_shows(tmp_path, page):
    session = "".join(blocks(page, "console"))
    steps = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE)
    shutil.copytree(REPOSITORY / "dags", tmp_path / "dags")
    script = "".join(f"{command}\necho {END}\n" for command, _ in steps)
    environment = os.environ | {"AMR_HOME": str(tmp_path / "home"), "COLUMNS": "300"}

    output = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, env=environment, stderr=subprocess.STDOUT)

    assert len(steps) == session.count("\n$ ") + 1
    for (command, shown), printed in zip(steps, output.decode().split(END)[:-1], strict=True):
        assert shows(shown, printed), f"$ {command}\n{printed}"


def test_the_diagram_has_exactly_the_changes_of_state_that_a_job_can_make():
    (diagram,) = blocks("one-record.md", "mermaid")
    kind, start, *arrows = (line.strip() for line in diagram.splitlines())
    parts = (re.split(" --> |: |, ", arrow) for arrow in arrows)
    drawn = [(event, old, new) for old, new, *events in parts for event in events or ["no label"]]
    changes = [(event, old, new) for event, moves in MOVES.items() for old, new in moves.items() if old != new]

    assert (kind, start) == ("stateDiagram-v2", "[*] --> running")
    assert sorted(drawn) == sorted(changes)


def test_the_word_counts_in_the_docs_count_words(bench):
    bench.write("in.txt", text := prose(50, vocabulary=20) + "  two  spaces \n")
    generators, batches = blocks("functions.md", "python")
    for name, code in {"documented_generators": generators, "documented_batches": batches}.items():
        bench.write(f"{name}.py", code)
        bench.run(f"-input in.txt -output {name}_out -mapper py:{name}:words -reducer py:{name}:total", policy=None)
        assert bench.lines(f"{name}_out") == count_words(text)
