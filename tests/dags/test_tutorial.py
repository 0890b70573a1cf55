"""Runs the commands and the code of two pages of the docs as they are written."""

import os
import re
import shutil
import subprocess

from tests.bench import REPOSITORY, count_words, prose

END = "--- end of command ---"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def shows(shown, printed):
    """Runs of white space count as one space, and `...` stands for anything."""
    pattern = ".*".join(re.escape(" ".join(piece.split())) for piece in shown.split("..."))
    return re.fullmatch(pattern, " ".join(printed.split()))


def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    session = "".join(blocks("tutorial.md", "console"))
    steps = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE)
    shutil.copytree(REPOSITORY / "dags", tmp_path / "dags")
    script = "".join(f"{command}\necho {END}\n" for command, _ in steps)
    environment = os.environ | {"AMR_HOME": str(tmp_path / "home"), "COLUMNS": "300"}

    output = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, env=environment, stderr=subprocess.STDOUT)

    assert len(steps) == session.count("\n$ ") + 1
    for (command, shown), printed in zip(steps, output.decode().split(END)[:-1], strict=True):
        assert shows(shown, printed), f"$ {command}\n{printed}"


def test_the_word_counts_in_the_docs_count_words(bench):
    bench.write("in.txt", text := prose(50, vocabulary=20) + "  two  spaces \n")
    generators, batches = blocks("functions.md", "python")
    for name, code in {"documented_generators": generators, "documented_batches": batches}.items():
        bench.write(f"{name}.py", code)
        bench.run(f"-input in.txt -output {name}_out -mapper py:{name}:words -reducer py:{name}:total", policy=None)
        assert bench.lines(f"{name}_out") == count_words(text)
