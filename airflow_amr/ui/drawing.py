"""Where the parts of the three figures go: the timeline of attempts, the lineage graph and the bar charts."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from airflow_amr.history.attempt_queries import AttemptGroup, AttemptRow

ROW = 24
MAX_LANES, MAX_ROWS = 16, 4
WIDTH, HEIGHT, ACROSS, DOWN = 190, 48, 36, 12
"""Of a lineage graph's boxes at their narrowest, and of the gaps between them."""
_CHARACTER_WIDTH = 8
_GOOD = ("passed", "unaudited")


class Bar(NamedTuple):
    x: float
    width: float
    y: int
    of: AttemptRow | AttemptGroup
    """A group stands for more attempts than can be drawn."""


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


def lay_out_timeline(attempts: Sequence[AttemptRow], groups: Sequence[AttemptGroup]) -> Timeline | None:
    """Attempts by worker over time, in percent across and in pixels down. None if no attempt has ended yet."""
    whole = len(attempts) == sum(each.count for each in groups)
    items: list[AttemptRow | AttemptGroup] = [
        *(each for each in groups if not whole and each.state in _GOOD),
        *attempts,
    ]
    by_worker: dict[str, list[tuple[float, float, AttemptRow | AttemptGroup]]] = defaultdict(list)
    for item in items:
        if item.worker and item.ended:
            by_worker[item.worker].append((item.started or item.ended, item.ended, item))
    if not by_worker:
        return None
    begin = min(start for own in by_worker.values() for start, _, _ in own)
    seconds = max(max(end for own in by_worker.values() for _, end, _ in own) - begin, 0.001)
    unsuccessful_tasks = {each.task for each in attempts if each.state not in _GOOD}
    involved = {each.worker for each in attempts if each.task in unsuccessful_tasks}
    shown = sorted(sorted(by_worker, key=lambda worker: (worker not in involved, worker))[:MAX_LANES])

    lanes, bars, y = [], [], 0
    for worker in shown:
        free_from: list[float] = []  # a host runs several attempts at once, and each gets a row
        for start, end, item in sorted(by_worker[worker], key=lambda each: each[0]):
            row = next((row for row, free in enumerate(free_from) if free <= start), min(len(free_from), MAX_ROWS - 1))
            free_from[row : row + 1] = [end]
            x, width = 100 * (start - begin) / seconds, max(100 * (end - start) / seconds, 0.6)
            bars.append(Bar(round(min(x, 100 - width), 2), round(width, 2), y + row * ROW, item))
        lanes.append(Lane(worker, y, len(free_from) * ROW))
        y += lanes[-1].height + 4
    bars.sort(key=lambda bar: bar.of.state not in _GOOD)  # unsuccessful attempts are drawn last, on top
    in_order = sorted((bar.of.task, bar.of.number, bar) for bar in bars if isinstance(bar.of, AttemptRow))
    reroutes = [
        (before, after)
        for (task, _, before), (next_task, _, after) in pairwise(in_order)
        if task == next_task and before.of.state not in _GOOD
    ]
    return Timeline(lanes, bars, reroutes, y, seconds, len(by_worker) - len(shown))


class Graph(NamedTuple):
    places: dict[str, tuple[int, int]]
    edges: list[str]
    """As SVG paths."""
    width: int
    height: int
    node_width: int
    node_height: int = HEIGHT


def lay_out_graph(nodes: Collection[str], edges: Sequence[tuple[str, str]], longest_label: int = 0) -> Graph:
    """From left to right, in pixels. A job can read only what was published before it, so there are no cycles."""
    width = max(WIDTH, 20 + _CHARACTER_WIDTH * longest_label)
    before: dict[str, list[str]] = {node: [] for node in nodes}
    after: dict[str, list[str]] = defaultdict(list)
    for source, target in edges:
        before[target].append(source)
        after[source].append(target)
    depth: dict[str, int] = {}
    for node in TopologicalSorter(before).static_order():
        depth[node] = max((depth[source] + 1 for source in before[node]), default=0)
    columns: dict[int, list[str]] = defaultdict(list)
    for node in nodes:  # a first input stands just before its first reader
        columns[depth[node] or min((depth[target] - 1 for target in after[node]), default=0)].append(node)

    places: dict[str, tuple[int, int]] = {}
    for column in sorted(columns):
        wanted = {node: fmean([places[source][1] for source in before[node]] or [0]) for node in columns[column]}
        free = 1
        for node in sorted(wanted, key=lambda node: (not before[node], wanted[node])):
            places[node] = (1 + column * (width + ACROSS), max(free, round(wanted[node])))
            free = places[node][1] + HEIGHT + DOWN
    paths = [_curve(places[source], places[target], width) for source, target in edges]
    right, bottom = (max((place[axis] for place in places.values()), default=0) for axis in (0, 1))
    return Graph(places, paths, right + width + 2, bottom + HEIGHT + 2, width)


def _curve(source: tuple[int, int], target: tuple[int, int], width: int) -> str:
    x1, y1, x2, y2 = source[0] + width, source[1] + HEIGHT // 2, target[0], target[1] + HEIGHT // 2
    bend = x2 - ACROSS
    return f"M{x1} {y1}H{bend}C{bend + 20} {y1} {x2 - 26} {y2} {x2 - 6} {y2}H{x2}"


class Piece(NamedTuple):
    column: int
    series: int
    x: float
    width: float
    y: float
    height: float


class Bars(NamedTuple):
    pieces: list[Piece]
    top: float


def lay_out_bars(*series: Sequence[float]) -> Bars:
    """A column for each position, with the series stacked in it. All lengths are percentages."""
    columns = list(zip(*series, strict=True))
    top, step, pieces = max(map(sum, columns), default=0), 100 / max(len(columns), 1), []
    for column, values in enumerate(columns):
        y = 100.0
        for index, value in enumerate(values):
            if value:
                height = 100 * value / top
                y -= height
                box = (round(length, 2) for length in ((column + 0.1) * step, 0.8 * step, y, height))
                pieces.append(Piece(column, index, *box))
    return Bars(pieces, top)
