"""Programs whose output does not depend on the worker, so that nobody may be convicted for running them.

PROGRAMS are deterministic, and an audit must always pass them. Most keep state, so a sample of their input misleads.
UNREPEATABLE are not. As a command, this runs many jobs of each of those on honest workers, and counts how they end.
"""

import argparse
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from airflow_amr.ledger import attempts
from airflow_amr.model.errors import ProgramAtFaultError
from airflow_amr.model.recipe import Program
from airflow_amr.model.value import Stage
from benchmarks.attempts import python
from tests.bench import Bench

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

# Each has few possible outputs, so that two replays often agree with each other and not with the worker.
UNREPEATABLE = {
    "deadline": """
import os, sys, time
for line in sys.stdin:
    print(line.strip(), "open" if time.time() < float(os.environ["DEADLINE"]) else "overdue", sep="\\t")
""",
    # None's hash is its address before Python 3.12, which some builds never move. NaN's address always moves.
    "set": """
import math, sys
for rank, (name, *_) in enumerate({(line.strip(), None, math.nan) for line in sys.stdin}):
    print(name, rank, sep="\\t")
""",
    "coin": """
import os, sys
side = "heads" if os.urandom(1)[0] % 2 else "tails"
for line in sys.stdin:
    print(line.strip(), side, sep="\\t")
""",
    "forest": """
import sys
import numpy as np
from sklearn.ensemble import RandomForestRegressor
known = np.random.default_rng(0).random((200, 2))
forest = RandomForestRegressor(60, n_jobs=2, random_state=0).fit(known[:, :1], known[:, 1])
rows = [[float(line)] for line in sys.stdin]
for (row,), predicted in zip(rows, forest.predict(np.tile(rows, (2500, 1))) if rows else []):
    print(row, float(predicted), sep="\\t")
""",
}
COLUMNS = ("Jobs", "Published", "Blocked as unrepeatable", "Had a suspect", "Held a trial", "Convicted anybody")


def run_job(bench: Bench, mapper: str, deadline: float = 0) -> Counter[str]:
    """Run one job of one task, and give 1 for each of the COLUMNS that holds."""
    bench.write("in.txt", "0.0\n0.5\n")
    bench.write("mapper.py", mapper)
    blocked = False
    try:
        bench.run(
            f"-D mapreduce.job.maps=1 -input in.txt -output out-{time.time_ns()} -files mapper.py "
            f"-mapper '{sys.executable} mapper.py' -reducer NONE -cmdenv DEADLINE={deadline}"
        )
    except ProgramAtFaultError:
        blocked = True
    report = bench.last_report()
    with bench.amr.ledger.reading() as db:
        tried = attempts.trials_of_job(db, report.record.plan.job.id)
    holds = (True, report.published, blocked, report.suspects, tried, report.convicted)
    return Counter(column for column, held in zip(COLUMNS, holds, strict=True) if held)


def run_jobs(kind: str, jobs: int) -> Counter[str]:
    logging.disable(logging.WARNING)
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder, Bench(folder, workers=3) as bench:
        seconds = 1.0
        for _ in range(jobs):
            began = time.time()
            # The deadline falls within the time that a job takes if nothing goes wrong.
            ended = run_job(bench, UNREPEATABLE[kind], began + random.uniform(0, seconds))
            if ended.keys() == {"Jobs", "Published"}:
                seconds = time.time() - began
            counts += ended
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description="Run unrepeatable programs on honest workers, and count convictions.")
    parser.add_argument("--jobs", type=int, default=200, help="of each kind")
    parser.add_argument("--kinds", nargs="+", choices=UNREPEATABLE, default=list(UNREPEATABLE))
    options, convicting = parser.parse_args(), 0
    print("| Program |", " | ".join(COLUMNS), "|")
    print("|---" * (1 + len(COLUMNS)) + "|", flush=True)
    with ProcessPoolExecutor(len(options.kinds)) as processes:
        results = processes.map(partial(run_jobs, jobs=options.jobs), options.kinds)
        for kind, counts in zip(options.kinds, results, strict=True):
            print(f"| {kind} |", " | ".join(str(counts[column]) for column in COLUMNS), "|", flush=True)
            convicting += counts["Convicted anybody"]
    if convicting:
        raise SystemExit("An honest worker was convicted.")


if __name__ == "__main__":
    main()
