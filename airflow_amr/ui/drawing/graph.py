"""Lineage from left to right, in pixels."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter
from statistics import fmean
from typing import NamedTuple

WIDTH, HEIGHT, ACROSS, DOWN = 190, 48, 36, 12


class Graph(NamedTuple):
    places: dict[str, tuple[int, int]]
    edges: list[str]
    """As SVG paths."""
    width: int
    height: int
    node_width: int = WIDTH
    node_height: int = HEIGHT


def lay_out(nodes: Collection[str], edges: Sequence[tuple[str, str]]) -> Graph:
    """A job can read only what was published before it, so there are no cycles."""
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
            places[node] = (1 + column * (WIDTH + ACROSS), max(free, round(wanted[node])))
            free = places[node][1] + HEIGHT + DOWN
    paths = [_curve(places[source], places[target]) for source, target in edges]
    right, bottom = (max((place[axis] for place in places.values()), default=0) for axis in (0, 1))
    return Graph(places, paths, right + WIDTH + 2, bottom + HEIGHT + 2)


def _curve(source: tuple[int, int], target: tuple[int, int]) -> str:
    x1, y1, x2, y2 = source[0] + WIDTH, source[1] + HEIGHT // 2, target[0], target[1] + HEIGHT // 2
    bend = x2 - ACROSS
    return f"M{x1} {y1}H{bend}C{bend + 20} {y1} {x2 - 26} {y2} {x2 - 6} {y2}H{x2}"
