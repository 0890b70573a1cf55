"""What a worker says that the sampled units printed, and step 4: whether a replay bears that out."""

from collections.abc import Mapping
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
from airflow_amr.storage.blobs import blob_of
from airflow_amr.storage.columns import Column
from airflow_amr.storage.lines import Ints, Lines, binaries, bytes_of, offsets_of, take

HEADING = -1
"""Stands for the rows that are printed before any unit is read."""


class ClaimedSpans:
    """The sampled spans under one reading, with their rows."""

    def __init__(self, bounds: Column, units: Ints, scratch: Path) -> None:
        self._units = np.append(HEADING, units)
        self.starts, self.stops = np.append(0, bounds.take(units)), bounds.take(self._units + 1)
        self._rows = Shelf(scratch)

    def keep(self, rows: Lines, numbers: Ints) -> None:
        """Set aside those of these numbered rows that lie in a sampled span."""
        spans = np.searchsorted(self.starts, numbers, "right") - 1
        chosen = np.flatnonzero(numbers < self.stops[spans])
        if len(chosen):
            rows, numbers, spans = take(rows, chosen), numbers[chosen], spans[chosen]
            starts = np.flatnonzero(np.append(True, (np.diff(numbers) != 1) | (np.diff(spans) != 0)))
            edges = np.append(starts, len(rows))
            pieces = binaries(offsets_of(rows)[edges], bytes_of(rows))
            self._rows.add(Feed(pieces, np.diff(edges), self._units[spans[starts]]), numbers[starts])

    def matches(self, units: Ints, bounds: Column, printed: Blob) -> bool:
        """Whether a replay of these units, in this order, printed the claimed rows, each in its own span."""
        units = np.append(HEADING, units)
        spans = np.searchsorted(self._units, units)
        if not np.array_equal(bounds.read(), np.cumsum(self.stops[spans] - self.starts[spans])):
            return False
        return printed == blob_of(bytes_of(feed.pieces) for feed in self._rows.feeds(units))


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
            return Held(next(iter(holding)), context)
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
    return {
        reading: claim for reading, claim in claims.items() if spans and claim.matches(units, spans[reading], printed)
    }
