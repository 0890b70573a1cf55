"""What a worker says that the sampled units printed, and step 4: whether a replay bears that out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from airflow_amr.audit.sample import Sample, shuffled_twice
from airflow_amr.model.errors import ProgramError, UsageError
from airflow_amr.model.receipt import Reading
from airflow_amr.model.value import Blob
from airflow_amr.replay.replayer import Replayer
from airflow_amr.replay.shelf import Shelf
from airflow_amr.runtime.inputs import Feed
from airflow_amr.runtime.spans import readings_of
from airflow_amr.storage.blobs import blob_of
from airflow_amr.storage.columns import Column
from airflow_amr.storage.lines import Ints, Lines, binaries, bytes_of, offsets_of, ranges, take

HEADING = -1
"""Stands for the rows that are printed before any unit is read."""


class ClaimedRows:
    """The rows of the sampled spans. Readings mostly claim the same ones, so they are kept once, in stretches."""

    def __init__(self, starts: Ints, stops: Ints, scratch: Path) -> None:
        self._edges, self._shelf = np.unique(np.concatenate([starts, stops])), Shelf(scratch)
        self._is_wanted = np.zeros(max(len(self._edges) - 1, 0), bool)
        self._is_wanted[self._stretches(starts, stops)] = True

    def _stretches(self, starts: Ints, stops: Ints) -> Ints:
        firsts = np.searchsorted(self._edges, starts)
        return ranges(firsts, np.searchsorted(self._edges, stops) - firsts)

    def wanted(self) -> Iterator[slice]:
        return map(slice, self._edges[:-1][self._is_wanted].tolist(), self._edges[1:][self._is_wanted].tolist())

    def keep(self, rows: Lines, numbers: Ints) -> None:
        """Set aside these numbered rows, all of which are wanted."""
        stretches = np.searchsorted(self._edges, numbers, "right") - 1
        starts = np.flatnonzero(np.append(True, (np.diff(numbers) != 1) | (np.diff(stretches) != 0)))
        edges = np.append(starts, len(rows))
        pieces = binaries(offsets_of(rows)[edges], bytes_of(rows))
        self._shelf.add(Feed(pieces, np.diff(edges), stretches[starts]), numbers[starts])

    def keep_from(self, rows: Lines, first_number: int) -> None:
        """Set aside those of these consecutive rows that are wanted."""
        edges = np.clip(self._edges - first_number, 0, len(rows))
        if len(stretches := np.flatnonzero(self._is_wanted & (np.diff(edges) > 0))):
            pieces = take(binaries(offsets_of(rows)[edges], bytes_of(rows)), stretches)
            self._shelf.add(Feed(pieces, np.diff(edges)[stretches], stretches))

    def blob(self, starts: Ints, stops: Ints) -> Blob:
        """Of these spans' rows, end to end."""
        return blob_of(bytes_of(feed.pieces) for feed in self._shelf.feeds(self._stretches(starts, stops)))


@dataclass(frozen=True)
class ClaimedSpans:
    """The heading and the sampled spans under one reading."""

    units: Ints
    starts: Ints
    stops: Ints
    rows: ClaimedRows

    def matches(self, units: Ints, bounds: Column, printed: Blob) -> bool:
        """Whether a replay of these units, in this order, printed the claimed rows, each in its own span."""
        units = np.append(HEADING, units)
        spans = np.searchsorted(self.units, units)
        if not np.array_equal(bounds.read(), np.cumsum(self.stops[spans] - self.starts[spans])):
            return False
        return printed == self.rows.blob(self.starts[spans], self.stops[spans])


def claim(
    readings: Mapping[Reading, Column], units: Ints, scratch: Path
) -> tuple[dict[Reading, ClaimedSpans], ClaimedRows]:
    """The spans of these units, and the rows that a scan must then set aside for them."""
    starts = [np.append(0, bounds.take(units)) for bounds in readings.values()]
    units = np.append(HEADING, units)
    stops = [bounds.take(units + 1) for bounds in readings.values()]
    rows = ClaimedRows(np.array(starts, np.int64).ravel(), np.array(stops, np.int64).ravel(), scratch)
    return {reading: ClaimedSpans(units, starts[at], stops[at], rows) for at, reading in enumerate(readings)}, rows


class Held(NamedTuple):
    reading: Reading
    context: bool


def replay_sample(
    replayer: Replayer, sample: Sample, inputs: Shelf, claims: Mapping[Reading, ClaimedSpans]
) -> Held | None:
    """The reading under which the claims hold, if there is one. A failure here accuses nobody."""
    for context in (False, True) if replayer.stage == "map" else (False,):
        ahead = np.arange(int(context))  # a header is replayed ahead of the rest
        scattered, consecutive = (units[units >= len(ahead)] for units in (sample.scattered, sample.consecutive))
        replays = [shuffled_twice(scattered, inputs.sizes(scattered), sample.shuffle_seed)]
        replays += [consecutive] if len(consecutive) else []
        holding = dict(claims)
        for units in replays:
            holding = holding and _holding(replayer, np.concatenate([ahead, units]), inputs, holding)
        if holding:
            return Held(min(holding, key=readings_of(replayer.stage).index), context)
    return None


def _holding(
    replayer: Replayer, units: Ints, inputs: Shelf, claims: dict[Reading, ClaimedSpans]
) -> dict[Reading, ClaimedSpans]:
    run, rows = replayer.some(inputs.feeds(units))
    try:
        printed = blob_of(map(bytes_of, rows))
    except (ProgramError, UsageError):
        return {}
    spans = run.spans.finish()
    return {name: each for name, each in claims.items() if spans and each.matches(units, spans[name], printed)}
