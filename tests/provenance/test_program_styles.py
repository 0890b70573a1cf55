"""Whatever a program's style, a trace is exact, or holds every true source and says that it is not exact."""

import json

import pytest

from airflow_amr.model.verdict import Policy
from tests.marks import slow
from tests.parity.inputs import data_files, side_files, write_files
from tests.parity.jobs import JOBS


def numbers_where(name, wanted):
    return {(name, number) for number, line in enumerate(data_files()[name].splitlines(), 1) if wanted(line)}


def holding_word(key):
    return numbers_where("book.txt", lambda line: key in line.split())


def sales_to(key):
    return numbers_where("sales.csv", lambda line: line.split(b",")[1] == key)


def visits_of(key):
    return numbers_where("visits.log", lambda line: line.split()[0] == key)


def cards_from(key):
    towns = numbers_where("cards.txt", lambda line: line == b"town: " + key)
    return {(name, number + step) for name, number in towns for step in (0, 1, 2)}  # the blank line ends the card


SOURCES = {
    "combiner": (True, holding_word),
    "header-as-names": (True, sales_to),
    "join": (True, lambda key: sales_to(key) | numbers_where("customers.tsv", lambda line: line.split()[0] == key)),
    "aggregate": (True, visits_of),
    "in-mapper-combining": (False, holding_word),
    "multi-line-records": (False, cards_from),
    "perl": (False, holding_word),
}


@pytest.mark.parametrize("name", ["join", *slow(*(name for name in SOURCES if name != "join"))])
def test_the_sources_of_a_line(bench, name):
    must_be_exact, sources_of = SOURCES[name]
    write_files(bench.folder, side_files() | data_files())
    bench.run(JOBS[name].arguments(bench.folder, "out"), Policy(tamper_rate=0.05))
    key = bench.parts()["part-00000"].splitlines()[3].split(b"\t")[0]
    done = bench.cli("trace", "out/part-00000:4", "--json")
    records = list(map(json.loads, done.stdout.splitlines()))
    found = {(record["file"].rpartition("/")[2], record["line"]): record["exact"] for record in records}
    assert found.keys() >= sources_of(key) != set(), done.stderr
    assert {place for place, exact in found.items() if exact} <= sources_of(key)
    assert all(found.values()) or not must_be_exact
