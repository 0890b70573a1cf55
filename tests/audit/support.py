"""Small jobs whose tasks are still sampled."""

from airflow_amr.ledger import attempts, workers
from airflow_amr.model.verdict import Policy
from tests.bench import WORD_COUNT, prose

QUICK = Policy(0.999999, 0.1)
"""Draws 132 units, so a task of a thousand is sampled."""
TEXT = prose(3000, vocabulary=5000)
COMBINED = f"{WORD_COUNT} -combiner 'python3 reducer.py'"
MAP_ONLY = "-input in.txt -output out -mapper 'python3 mapper.py' -files mapper.py -numReduceTasks 0"


def standings(bench):
    with bench.amr.ledger.reading() as db:
        return workers.standings(db)


def having(outcome, state):
    return [attempt for attempt in outcome.attempts if attempt.state == state]


def differences(bench, outcome, attempt):
    with bench.amr.ledger.reading() as db:
        return attempts.differences(db, outcome.record.plan.job.id, attempt)


def numbered(count):
    return "".join(f"k{number:05d}\t{number}\n" for number in range(count))


def lines_of(text):
    return sorted(text.encode().splitlines())
