"""What is known of a wide stage's spans, and its saved form. Rows are numbered in the order printed."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from airflow_amr.provenance.index import Columns, ProvenanceIndex
from airflow_amr.provenance.ranges import NOTHING, Ranges, Reach
from airflow_amr.support.byte_strings import Ints


class Standing(IntEnum):
    OPEN = 0
    """A replay of just these units printed these rows. If that is one unit, the span is exact."""
    STUCK = 1
    """Its halves do not add up."""
    GUESSED = 2
    """One unit, which printed these rows among the others and has not been replayed alone."""
    JOINT = 3
    """A few units that act as one, as the lines of one CSV record do: each of its rows needs every one of them."""
    ALONE = 4
    """A guessed unit that has printed these rows alone. Other units' rows may yet depend on it."""


class Span(NamedTuple):
    start: int
    stop: int
    rows: Ints


class Asked:
    """The rows that a trace wants the units of, or forward, the units that it wants the rows of."""

    def __init__(self, spans: "Spans", reach: Reach, backward: bool) -> None:
        self.backward = backward
        self.possible, self.sure = np.zeros((2, len(spans.owner if backward else spans.first)), bool)
        self.possible[spans.with_twins(reach.possible.numbers()) if backward else reach.possible.numbers()] = True
        self.sure[reach.sure.numbers()] = True

    def _within(self, mask: NDArray[np.bool_], span: Span) -> NDArray[np.bool_]:
        return mask[span.rows] if self.backward else mask[span.start : span.stop]

    def count_in(self, span: Span) -> int:
        return int(np.count_nonzero(self._within(self.possible, span)))

    def gains_from(self, span: Span) -> bool:
        """Whether dividing the span could make the answer smaller or surer."""
        possible = self._within(self.possible, span)
        useful = self._within(self.sure, span).any() or (possible.any() and not possible.all())
        return bool(useful and span.stop - span.start > 1 and len(span.rows))

    def take_in_twins(self, rows: Ints, twins: Ints) -> None:
        if self.backward:
            self.possible[rows] |= np.isin(twins, twins[self.possible[rows]])


@dataclass
class Spans:
    """A span is known by its first unit. Its rows need not stand together."""

    first: Ints
    """For each unit, the first unit of its span."""
    standing: Ints
    """For each unit, its span's."""
    owner: Ints
    """For each row, its span."""
    twin: Ints
    """For each row, -1, or the first of the equal rows among which it cannot be told which span printed which."""
    has_header: bool = False
    """The first unit prints nothing, and is replayed ahead of the others."""
    reordered: bool = False
    """The order of the rows does not follow that of the units, so only their content tells them apart."""
    unguessable: bool = False

    @classmethod
    def wide(cls, units: int, rows: int) -> "Spans":
        return cls(np.zeros(units, np.int64), np.zeros(units, np.int64), np.zeros(rows, np.int64), np.full(rows, -1))

    def back(self, rows: Reach) -> Reach:
        spans = self._spans_of(self.with_twins(rows.possible.numbers()))
        sure = self._exact(self._spans_of(self._without_parted_twins(rows.sure.numbers())), Standing.ALONE)
        return Reach(Ranges.covering(spans, self._stops(spans)), Ranges.covering(sure, self._stops(sure)))

    def forward(self, units: Reach) -> Reach:
        rows = self.with_twins(self._rows_of(self.first[units.possible.numbers()]))
        exact = self._exact(self.first[units.sure.numbers()])
        return Reach(
            Ranges.of(rows), Ranges.of(self._without_parted_twins(self._rows_of(exact))) if len(exact) else NOTHING
        )

    def touched(self, asked: Asked, standing: Standing, *, surely: bool = False) -> Ints:
        """The spans of this standing that hold what is asked."""
        spans = Ranges.of((self.owner if asked.backward else self.first)[asked.sure if surely else asked.possible])
        return np.extract(self.standing[spans.numbers()] == standing, spans.numbers())

    def worth_confirming(self, asked: Asked) -> Ints:
        unproven = (Standing.GUESSED,) if asked.backward else (Standing.GUESSED, Standing.ALONE)
        return np.sort(np.concatenate([self.touched(asked, each, surely=True) for each in unproven]))

    def worth_dividing(self, asked: Asked) -> list[Span]:
        starts = self.touched(asked, Standing.OPEN)
        starts = starts[self._stops(starts) > starts + 1]
        rows = self.rows_by_span(starts)
        pieces = np.split(rows, np.searchsorted(self.owner[rows], starts[1:]))
        return list(filter(asked.gains_from, map(Span, starts.tolist(), self._stops(starts).tolist(), pieces)))

    def rows_by_span(self, spans: Ints) -> Ints:
        rows = self._rows_of(spans)
        return rows[np.argsort(self.owner[rows], kind="stable")]

    def with_twins(self, rows: Ints) -> Ints:
        twins = self.twin[rows]
        twins = twins[twins >= 0]
        return np.union1d(rows, np.flatnonzero(np.isin(self.twin, twins))) if len(twins) else rows

    def _without_parted_twins(self, rows: Ints) -> Ints:
        if (self.twin[rows] < 0).all():
            return rows
        absent = np.delete(self.twin, rows)
        return rows[~np.isin(self.twin[rows], absent[absent >= 0])]

    def _stops(self, spans: Ints) -> Ints:
        return np.searchsorted(self.first, spans, "right")

    def _exact(self, spans: Ints, *also: Standing) -> Ints:
        is_one_unit = (self._stops(spans) == spans + 1) & (self.standing[spans] == Standing.OPEN)
        return np.extract(is_one_unit | np.isin(self.standing[spans], (Standing.JOINT, *also)), spans)

    def _spans_of(self, rows: Ints) -> Ints:
        return Ranges.of(self.owner[rows]).numbers()

    def _rows_of(self, spans: Ints) -> Ints:
        chosen = np.zeros(len(self.first), bool)
        chosen[spans] = True
        return np.flatnonzero(chosen[self.owner])

    def columns(self) -> Columns:
        return {field.name: [np.atleast_1d(getattr(self, field.name))] for field in fields(self)}

    @classmethod
    def of(cls, columns: ProvenanceIndex) -> "Spans":
        first, standing, owner, twin, *flags = (columns[field.name].read() for field in fields(cls))
        return cls(first, standing, owner, twin, *(bool(flag[0]) for flag in flags))
