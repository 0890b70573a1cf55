import json
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.bench import WORD_COUNT, count_words, prose
from tests.runtime.functions.running import sources

# The folder is laid out as an installer leaves a package.
INSTALLED = {"PYTHONPATH": str(Path(__file__).with_name("third_party"))}


def test_a_format_from_an_entry_point_is_audited_and_traced_by_its_own_ids(bench):
    bench.word_count("")
    rows = {10**12 + number**2: line for number, line in enumerate(prose(14_000).splitlines())}
    with closing(sqlite3.connect(bench.folder / "in.db")) as db, db:
        db.execute("create table records(text)")
        db.executemany("insert into records(rowid, text) values (?, ?)", rows.items())
    command = [
        *shlex.split(WORD_COUNT.replace("in.txt", "in.db")),
        *("-inputformat", "sqlite", "-outputformat", "sqlite", "-D", "amr.input.rows=7000", "--json"),
    ]
    assert "no format named 'sqlite'" in bench.cli("run", *command).stderr

    done = bench.cli("run", *command, env=INSTALLED)

    assert done.returncode == 0, done.stderr
    maps = [each for each in json.loads(done.stdout)["attempts"] if each["stage"] == "map"]
    assert [(each["verdict"], each["units"], each["replayed"] < 7000) for each in maps] == [("passed", 7000, True)] * 2
    written = []
    for part in sorted(bench.folder.glob("out/part-*.db")):
        with closing(sqlite3.connect(part)) as db:
            written += [text for (text,) in db.execute("select text from records")]
    assert sorted(map(str.encode, written)) == count_words(" ".join(rows.values()))

    word = written[4999].split("\t")[0]
    expected = [(rowid, text) for rowid, text in rows.items() if word in text.split()]
    found = sources(bench, "out/part-00000.db:5000", env=INSTALLED)
    assert [(record["offset"], record["text"]) for record in found] == expected
    rowid, text = expected[-1]
    fed = sources(bench, f"in.db@{rowid}", "--forward", env=INSTALLED)
    assert {record["text"].split("\t")[0] for record in fed} == set(text.split())
