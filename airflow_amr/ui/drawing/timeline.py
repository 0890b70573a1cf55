"""Attempts by worker over time. Across, positions are percentages; down, pixels."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from airflow_amr.slice.queries.attempts import AttemptRow, Tally

ROW = 24
MAX_LANES, MAX_ROWS = 16, 4
_GOOD = ("passed", "unaudited")


class Bar(NamedTuple):
    x: float
    width: float
    y: int
    of: AttemptRow | Tally
    """A tally stands for more attempts than can be drawn."""


class Lane(NamedTuple):
    worker: str
    y: int
    height: int


class Timeline(NamedTuple):
    lanes: list[Lane]
    bars: list[Bar]
    reroutes: list[tuple[Bar, Bar]]
    height: int
    seconds: float
    hidden_workers: int


def lay_out(attempts: Sequence[AttemptRow], tallies: Sequence[Tally]) -> Timeline | None:
    """None if no attempt has ended yet."""
    whole = len(attempts) == sum(each.count for each in tallies)
    items: list[AttemptRow | Tally] = [*(each for each in tallies if not whole and each.state in _GOOD), *attempts]
    by_worker: dict[str, list[tuple[float, float, AttemptRow | Tally]]] = defaultdict(list)
    for item in items:
        if item.worker and item.ended:
            by_worker[item.worker].append((item.started or item.ended, item.ended, item))
    if not by_worker:
        return None
    begin = min(start for spans in by_worker.values() for start, _, _ in spans)
    seconds = max(max(end for spans in by_worker.values() for _, end, _ in spans) - begin, 0.001)
    troubled_tasks = {each.task for each in attempts if each.state not in _GOOD}
    involved = {each.worker for each in attempts if each.task in troubled_tasks}
    shown = sorted(sorted(by_worker, key=lambda worker: (worker not in involved, worker))[:MAX_LANES])

    lanes, bars, y = [], [], 0
    for worker in shown:
        free_from: list[float] = []  # a host runs several attempts at once, and each gets a row
        for start, end, item in sorted(by_worker[worker], key=lambda span: span[0]):
            row = next((row for row, free in enumerate(free_from) if free <= start), min(len(free_from), MAX_ROWS - 1))
            free_from[row : row + 1] = [end]
            x, width = 100 * (start - begin) / seconds, max(100 * (end - start) / seconds, 0.6)
            bars.append(Bar(round(min(x, 100 - width), 2), round(width, 2), y + row * ROW, item))
        lanes.append(Lane(worker, y, len(free_from) * ROW))
        y += lanes[-1].height + 4
    bars.sort(key=lambda bar: bar.of.state not in _GOOD)  # trouble is drawn last, on top
    in_order = sorted((bar.of.task, bar.of.number, bar) for bar in bars if isinstance(bar.of, AttemptRow))
    reroutes = [
        (before, after)
        for (task, _, before), (next_task, _, after) in pairwise(in_order)
        if task == next_task and before.of.state not in _GOOD
    ]
    return Timeline(lanes, bars, reroutes, y, seconds, len(by_worker) - len(shown))
