"""Finds all units' rows in three replays, for a program that prints as it reads. Halving would need two for each unit.

The result is a guess, since the units shared a process. A unit is called exact only once it has been replayed alone.
"""

import threading
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from airflow_amr.model.errors import ProgramError, UsageError
from airflow_amr.provenance.dividing import between_dividers
from airflow_amr.provenance.specimen import Specimen
from airflow_amr.storage.lines import Ints, Lines, ranges, running_total, take

_PROBES = 24


class Divider(NamedTuple):
    """A unit of the stage's own, so the program is never fed anything that it has not seen before."""

    unit: int
    rows: Lines


def behind_header(units: Ints, header: bool) -> Ints:
    return np.append(0, units[units > 0]) if header else units


class Guesser:
    def __init__(self, specimen: Specimen) -> None:
        self._specimen, self._lock = specimen, threading.Lock()
        self._dividers: dict[bool, tuple[Divider, Divider] | None] = {}

    def dividers(self, header: bool) -> tuple[Divider, Divider] | None:
        with self._lock:
            if header not in self._dividers:
                self._dividers[header] = self._find_dividers(header)
            return self._dividers[header]

    def counts(self, start: int, stop: int, rows: Lines, header: bool) -> Ints | None:
        """How many of a span's rows each of its units printed, if its rows stay the same with dividers among them."""
        pair = self.dividers(header)
        assert pair
        units = np.arange(start, stop)
        # A group that came next to itself would run on into one, so the dividers' own rows are taken as known.
        others = units[(units != pair[0].unit) & (units != pair[1].unit)]
        fed = [np.column_stack([others, np.full_like(others, each.unit)]).ravel() for each in pair]
        first, second = (self._specimen.replay(behind_header(each, header)) for each in fed)
        found = between_dividers((first, second), (pair[0].rows, pair[1].rows), len(others))
        if not found:
            return None
        counts, is_other = np.full(len(units), len(pair[0].rows)), np.zeros(len(units), bool)
        counts[others - start], is_other[others - start] = found[0], True
        bounds = running_total(counts)
        if bounds[-1] != len(rows) or not take(rows, np.flatnonzero(is_other.repeat(counts))).equals(found[1]):
            return None
        # Dividers do not disturb what a program keeps by key, such as the start of a session that ends later.
        backward = self._specimen.replay(behind_header(units[::-1], header))
        return counts if backward.equals(take(rows, ranges(bounds[:-1][::-1], counts[::-1]))) else None

    def _find_dividers(self, header: bool) -> tuple[Divider, Divider] | None:
        """Two small units that print equally many rows, and not the same ones."""
        count = len(self._specimen.units.data)
        spread = np.unique(np.linspace(0, count - 1, 4 * _PROBES).astype(np.int64))
        by_size = spread[np.argsort(self._specimen.units.sizes(spread), kind="stable")]
        by_length: dict[int, Divider] = {}
        for unit in by_size[:: -(-len(by_size) // _PROBES)].tolist():
            with suppress(ProgramError, UsageError):
                probe = Divider(unit, self._specimen.replay(behind_header(np.array([unit]), header)))
                if not (earlier := by_length.setdefault(len(probe.rows), probe)).rows.equals(probe.rows):
                    return earlier, probe
        return None
