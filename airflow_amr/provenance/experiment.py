"""The experiment that confirms a stage's recorded spans. Each unit must print the same rows in all these replays:

1. the units that the answer uses among their neighbours, in order;
2. the same in reverse, so that each has other units before it;
3. going back, those units alone. Going forward, the neighbours without them.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from airflow_amr.model.errors import ProgramError, UsageError
from airflow_amr.provenance.guessing import behind_header
from airflow_amr.provenance.programs import Programs, Units
from airflow_amr.provenance.published import TaskStage
from airflow_amr.provenance.runs import Runs
from airflow_amr.runtime.spans import readings_of
from airflow_amr.storage.lines import Binaries, Ints, Lines, binaries, bytes_of, offsets_of, take

_NEAR_RECORDS, _NEAR_GROUPS = 16, 1
_PAGES_AHEAD = 16

Mask = NDArray[np.bool_]


class Selection(NamedTuple):
    """Units, by their numbers. Each set lies within the next."""

    used: Runs
    near: Runs
    """Those that are replayed in reverse."""
    replayed: Runs


class Spanned(NamedTuple):
    rows: Lines
    bounds: Ints
    """The rows that were printed before each unit, then in all."""

    def of(self, units: Ints) -> Binaries:
        """The heading, then the rows of each of these units."""
        edges = offsets_of(self.rows)[np.append(0, self.bounds)]
        return take(binaries(edges, bytes_of(self.rows)), np.append(0, units + 1))

    def owners(self) -> Ints:
        """The unit of each row. A heading's is -1."""
        return np.repeat(np.arange(-1, len(self.bounds) - 1), np.diff(self.bounds, prepend=0))


def select(stage: TaskStage, used: Runs, backward: bool) -> Selection:
    units, is_map = stage.finding.units, stage.finding.stage == "map"
    reach = _NEAR_RECORDS if is_map else _NEAR_GROUPS
    # A heading has no unit, so it is tested on the first few.
    near = used.widened(reach, 0 if backward else reach, units) if used else Runs.between(0, min(reach + 1, units))
    ahead = _PAGES_AHEAD * units // len(stage.trail["page_record"]) if is_map and units and not backward else 0
    header = Runs.between(0, int(stage.finding.context))
    return Selection(used, near, Runs.union([near, used.widened(0, ahead, units), header]))


def held_spans(
    programs: Programs,
    stage: TaskStage,
    units: Units,
    selection: Selection,
    backward: bool,
    recorded: Spanned | None = None,
    *,
    shuffle: bool = False,
) -> Spanned | None:
    """The spans of the first replay, if every other agrees with them, and so do any that are `recorded`.

    With `shuffle` there is one more replay, in a random order.
    """
    everything = selection.replayed.numbers()
    last = selection.used.numbers() if backward else everything[~selection.used.holds(everything)]
    orders = [everything, selection.near.numbers()[::-1], last]
    orders += [np.random.default_rng().permutation(everything)] if shuffle else []
    if stage.finding.context:
        orders = [behind_header(order, True) for order in orders]
    orders[1:] = [order for order in orders[1:] if len(order) and not np.array_equal(order, everything)]

    with suppress(ProgramError, UsageError):
        rows, bounds = programs.replay(stage, units, everything, spans=True)
        readings = [stage.finding.reading] if stage.finding.reading else readings_of(stage.finding.stage)
        holding = {reading: Spanned(rows, bounds[reading]) for reading in readings if reading in bounds}
        if recorded:
            places = np.arange(len(everything))
            holding = {name: each for name, each in holding.items() if each.of(places).equals(recorded.of(everything))}
        for order in orders[1:]:
            if holding:
                rows, bounds = programs.replay(stage, units, order, spans=True)
                places, again = np.searchsorted(everything, order), np.arange(len(order))
                holding = {
                    reading: first
                    for reading, first in holding.items()
                    if reading in bounds and first.of(places).equals(Spanned(rows, bounds[reading]).of(again))
                }
        return next(iter(holding.values()), None)
    return None
