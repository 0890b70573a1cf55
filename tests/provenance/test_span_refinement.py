"""Span refinement against programs that are functions in this process, so that many can be tried."""

import random
from types import SimpleNamespace as Namespace

import numpy as np
import pytest

from airflow_amr.model.verdict import Policy, StageFinding
from airflow_amr.provenance.ranges import Candidates, Ranges
from airflow_amr.provenance.refined_spans import SavedRefinements, SpanState
from airflow_amr.provenance.replay_input import Units
from airflow_amr.provenance.replay_scheduler import ReplayScheduler
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.support.byte_strings import split_at_lf


def words(lines):
    return [word for line in lines for word in line.split()]


def rare(lines):
    return [line for line in lines if line.startswith("a a")]


def sorted_words(lines):
    return sorted(words(lines))


def unique(lines):
    return list(dict.fromkeys(words(lines)))


def carries_on(lines):
    """A blank line repeats the one before it."""
    return [line or (lines[index - 1] if index else "") for index, line in enumerate(lines)]


def switched(lines):
    return [line.upper() if "a" in lines[:index] else line for index, line in enumerate(lines)]


def as_lines(texts):
    return split_at_lf("".join(f"{text}\n" for text in texts).encode())


class Case:
    """Stands in for both a stage and its ReplayInput."""

    def __init__(self, program, seed, folder):
        self.program, self.draw = program, random.Random(seed)
        vocabulary = "abcdefghijklmnop"[: self.draw.choice([2, 16])]
        count = self.draw.choice([2, 9, 70, 150])
        self.lines = [" ".join(self.draw.choices(vocabulary, k=self.draw.randrange(4))) for _ in range(count)]
        self.printed = program(self.lines)
        self.finding, self.rows = StageFinding("map", "passed", "whole", count, count), len(self.printed)
        saved = SavedRefinements(LOCAL, str(folder / f"{seed}"))
        self.job = Namespace(manifest=Namespace(policy=Policy()), name="job", tasks={}, saved=saved)
        self.attempt, self.name = Namespace(task="m-00000"), "m-00000.map"

    def replay_input(self, *_):
        return Namespace(
            units=Units(as_lines(self.lines), np.ones(len(self.lines), np.int64)),
            rows=as_lines(self.printed),
            replay=lambda chosen: as_lines(self.program([self.lines[unit] for unit in chosen])),
        )

    def ask(self, direction):
        """Some rows or units, and the possible and the sure answers for them."""
        size = self.rows if direction == "backward" else len(self.lines)
        asked = sorted(self.draw.sample(range(size), min(size, self.draw.choice([1, 3, 20]))))
        candidates = Candidates.exactly(Ranges.of(np.array(asked, np.int64)))
        with ReplayScheduler(3600, False, lambda _: True, None) as scheduler:
            scheduler._is_own = lambda _: True
            scheduler._job_replayer = lambda _: Namespace(job=Namespace(shuffles=lambda _: False))
            self.spans = spans = scheduler.spans(self, direction, candidates)
        found = spans.back(candidates) if direction == "backward" else spans.forward(candidates)
        self.ahead, self.reordered = self.lines[: spans.has_header], spans.reordered
        return asked, set(found.possible.numbers().tolist()), set(found.sure.numbers().tolist())

    def alone(self, unit):
        """With the others of its span, if they were found to act as one."""
        joint = np.flatnonzero(self.spans.first == self.spans.first[unit])
        lines = [self.lines[each] for each in (joint if self.spans.state[unit] == SpanState.JOINT else [unit])]
        return self.program(lines) + self.program([*self.ahead, *lines])


@pytest.mark.parametrize("program", [words, rare, sorted_words, unique, carries_on, switched])
def test_exact_means_that_the_unit_alone_prints_the_row(program, tmp_path, monkeypatch):
    for seed in range(40):
        case = Case(program, seed, tmp_path)
        monkeypatch.setattr("airflow_amr.provenance.replay_input.ReplayInput", case.replay_input)
        owners = [unit for unit, line in enumerate(case.lines) for _ in program([line])]
        for direction in case.draw.choices(["backward", "forward"], k=4) if case.rows else ():
            asked, possible, sure = case.ask(direction)
            if direction == "backward":
                texts = {case.printed[row] for row in asked}
                assert all(texts & set(case.alone(unit)) for unit in sure)
                by_content = {unit for unit, line in enumerate(case.lines) if texts & set(line.split())}
            else:
                texts = {text for unit in asked for text in case.alone(unit)}
                assert all(case.printed[row] in texts for row in sure)
                by_content = {row for row, text in enumerate(case.printed) if text in texts}
            if program in (words, rare):
                pairs = enumerate(owners) if direction == "backward" else zip(owners, range(case.rows), strict=True)
                assert possible == sure == {answer for question, answer in pairs if question in asked}
            elif program is sorted_words:
                silent = {unit for unit, line in enumerate(case.lines) if not line and direction == "backward"}
                assert sure <= possible <= by_content | silent
                assert by_content <= possible or not case.reordered
