"""Deterministic programs that an audit must always pass. Most keep state, so a sample of their input misleads."""

from airflow_amr.model.recipe import Program
from airflow_amr.model.value import Stage
from benchmarks.attempts import python

_WORDS = """
import sys
for line in sys.stdin:
    print(line.split()[0], 1, sep="\\t")
"""
SUM = """
import itertools, sys
for key, lines in itertools.groupby(sys.stdin, lambda line: line.split()[0]):
    print(key, sum(int(line.split()[1]) for line in lines), sep="\\t")
"""
_HEADER = """
import sys
prefix = next(sys.stdin).split()[0]
for line in sys.stdin:
    print(prefix + line, end="")
"""
_NUMBERING = """
import sys
for number, line in enumerate(sys.stdin):
    print(line.split()[0], number, sep="\\t")
"""
_FIRST_SIGHTINGS = """
import sys
seen = set()
for line in sys.stdin:
    if line not in seen:
        seen.add(line)
        print(line, end="")
"""
_COUNT_IN_MEMORY = """
import sys
counts = {}
for line in sys.stdin:
    counts[line[:3]] = counts.get(line[:3], 0) + 1
for key, count in counts.items():
    print(key, count, sep="\\t")
"""
_RUNNING_TOTAL = """
import itertools, sys
total = 0
for key, lines in itertools.groupby(sys.stdin, lambda line: line.split()[0]):
    total += len(list(lines))
    print(key, total, sep="\\t")
"""
_TOP_TEN = """
import sys
best = []
for line in sys.stdin:
    best = sorted([*best, line.split()[::-1]])[-10:]
for value, key in best:
    print(key, value, sep="\\t")
"""

PROGRAMS: dict[str, tuple[Stage, Program]] = {
    "stateless mapper": ("map", python(_WORDS)),
    "reads a header": ("map", python(_HEADER)),
    "numbers its lines": ("map", python(_NUMBERING)),
    "drops repeated lines": ("map", python(_FIRST_SIGHTINGS)),
    "counts in memory": ("map", python(_COUNT_IN_MEMORY)),
    "sums, as a combiner": ("combine", python(SUM)),
    "sums, as a reducer": ("reduce", python(SUM)),
    "running total": ("reduce", python(_RUNNING_TOTAL)),
    "top ten": ("reduce", python(_TOP_TEN)),
    "`uniq -c`": ("reduce", Program(("uniq", "-c"))),
}
