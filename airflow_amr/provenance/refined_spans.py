"""What replays have shown about a stage's spans, and how that is saved. Rows are numbered in the order printed.

It is saved in the job's audit folder, since the output must stay as it was signed:

TASK.STAGE           the stage's refined spans
TASK.STAGE.widened   its recorded spans were disproved; this has the columns of its provenance as one wide span
confirmed-DIGEST     the uses of recorded spans that have this digest were confirmed

Each file is true by itself and appears whole, so of two traces at once either may win.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from airflow_amr.model.manifest import REFINED_FOLDER
from airflow_amr.provenance.column_file import InMemoryColumnFile, encode_columns
from airflow_amr.provenance.index import Columns, ProvenanceIndex
from airflow_amr.provenance.ranges import NOTHING, Candidates, Ranges
from airflow_amr.storage.blobs import write_at_once
from airflow_amr.storage.filesystems import Storage
from airflow_amr.support.byte_strings import Ints

log = logging.getLogger(__name__)

_STORED_NAMES = ("first", "standing", "owner", "twin", "has_header", "reordered", "unguessable")
"""The column that holds each field of `Spans`."""

_HEADER = b"AMRSPANS\x01"
_UNREADABLE = (FileNotFoundError, NotADirectoryError, PermissionError)


class SpanState(IntEnum):
    SELF_CONTAINED = 0
    """A replay of just these units printed these rows. If that is one unit, the span is exact."""
    INDIVISIBLE = 1
    """The rows that its halves print do not add up to its own."""
    GUESSED = 2
    """One unit, which printed these rows among the others and has not been replayed alone."""
    JOINT = 3
    """A few units that act as one, as the lines of one CSV record do: each of its rows needs every one of them."""
    REPLAYED_ALONE = 4
    """A guessed unit that has printed these rows alone. Other units' rows may yet depend on it."""


class Span(NamedTuple):
    start: int
    stop: int
    rows: Ints


class SpanQuery:
    """The rows that a trace wants the units of, or forward, the units that it wants the rows of."""

    def __init__(self, spans: "Spans", candidates: Candidates, backward: bool) -> None:
        self.backward = backward
        self.possible, self.sure = np.zeros((2, len(spans.owner if backward else spans.first)), bool)
        self.possible[
            spans.with_duplicates(candidates.possible.numbers()) if backward else candidates.possible.numbers()
        ] = True
        self.sure[candidates.sure.numbers()] = True

    def _within(self, mask: NDArray[np.bool_], span: Span) -> NDArray[np.bool_]:
        return mask[span.rows] if self.backward else mask[span.start : span.stop]

    def count_in(self, span: Span) -> int:
        return int(np.count_nonzero(self._within(self.possible, span)))

    def gains_from(self, span: Span) -> bool:
        """Whether dividing the span could make the answer smaller or surer."""
        possible = self._within(self.possible, span)
        useful = self._within(self.sure, span).any() or (possible.any() and not possible.all())
        return bool(useful and span.stop - span.start > 1 and len(span.rows))

    def add_duplicates(self, rows: Ints, originals: Ints) -> None:
        if self.backward:
            self.possible[rows] |= np.isin(originals, originals[self.possible[rows]])


@dataclass
class Spans:
    """A span is known by its first unit. Its rows need not stand together."""

    first: Ints
    """For each unit, the first unit of its span."""
    state: Ints
    """For each unit, the SpanState of its span."""
    owner: Ints
    """For each row, its span."""
    duplicate_of: Ints
    """For each row, -1. Or, if several spans printed equal rows that cannot be told apart, the first of those rows."""
    has_header: bool = False
    """The first unit prints nothing, and is replayed ahead of the others."""
    reordered: bool = False
    """The order of the rows does not follow that of the units, so only their content tells them apart."""
    unguessable: bool = False
    """Guessing has failed for this stage, so its spans are only halved."""

    @classmethod
    def wide(cls, units: int, rows: int) -> "Spans":
        return cls(np.zeros(units, np.int64), np.zeros(units, np.int64), np.zeros(rows, np.int64), np.full(rows, -1))

    def back(self, rows: Candidates) -> Candidates:
        spans = self._spans_of(self.with_duplicates(rows.possible.numbers()))
        sure = self._exact(self._spans_of(self._without_ambiguous(rows.sure.numbers())), SpanState.REPLAYED_ALONE)
        return Candidates(Ranges.covering(spans, self._stops(spans)), Ranges.covering(sure, self._stops(sure)))

    def forward(self, units: Candidates) -> Candidates:
        rows = self.with_duplicates(self._rows_of(self.first[units.possible.numbers()]))
        exact = self._exact(self.first[units.sure.numbers()])
        return Candidates(
            Ranges.of(rows), Ranges.of(self._without_ambiguous(self._rows_of(exact))) if len(exact) else NOTHING
        )

    def touched(self, query: SpanQuery, state: SpanState, *, surely: bool = False) -> Ints:
        """The spans in this state that hold what the query asks about."""
        spans = Ranges.of((self.owner if query.backward else self.first)[query.sure if surely else query.possible])
        return np.extract(self.state[spans.numbers()] == state, spans.numbers())

    def worth_confirming(self, query: SpanQuery) -> Ints:
        unproven = (SpanState.GUESSED,) if query.backward else (SpanState.GUESSED, SpanState.REPLAYED_ALONE)
        return np.sort(np.concatenate([self.touched(query, each, surely=True) for each in unproven]))

    def worth_dividing(self, query: SpanQuery) -> list[Span]:
        starts = self.touched(query, SpanState.SELF_CONTAINED)
        starts = starts[self._stops(starts) > starts + 1]
        rows = self.rows_by_span(starts)
        pieces = np.split(rows, np.searchsorted(self.owner[rows], starts[1:]))
        return list(filter(query.gains_from, map(Span, starts.tolist(), self._stops(starts).tolist(), pieces)))

    def rows_by_span(self, spans: Ints) -> Ints:
        rows = self._rows_of(spans)
        return rows[np.argsort(self.owner[rows], kind="stable")]

    def with_duplicates(self, rows: Ints) -> Ints:
        originals = self.duplicate_of[rows]
        originals = originals[originals >= 0]
        return np.union1d(rows, np.flatnonzero(np.isin(self.duplicate_of, originals))) if len(originals) else rows

    def _without_ambiguous(self, rows: Ints) -> Ints:
        """Leave out each row that has a duplicate which is not among these."""
        if (self.duplicate_of[rows] < 0).all():
            return rows
        absent = np.delete(self.duplicate_of, rows)
        return rows[~np.isin(self.duplicate_of[rows], absent[absent >= 0])]

    def _stops(self, spans: Ints) -> Ints:
        return np.searchsorted(self.first, spans, "right")

    def _exact(self, spans: Ints, *also: SpanState) -> Ints:
        is_one_unit = (self._stops(spans) == spans + 1) & (self.state[spans] == SpanState.SELF_CONTAINED)
        return np.extract(is_one_unit | np.isin(self.state[spans], (SpanState.JOINT, *also)), spans)

    def _spans_of(self, rows: Ints) -> Ints:
        return Ranges.of(self.owner[rows]).numbers()

    def _rows_of(self, spans: Ints) -> Ints:
        chosen = np.zeros(len(self.first), bool)
        chosen[spans] = True
        return np.flatnonzero(chosen[self.owner])

    def columns(self) -> Columns:
        values = (getattr(self, field.name) for field in fields(self))
        return {name: [np.atleast_1d(value)] for name, value in zip(_STORED_NAMES, values, strict=True)}

    @classmethod
    def of(cls, columns: ProvenanceIndex) -> "Spans":
        first, state, owner, duplicate_of, *flags = (columns[name].read() for name in _STORED_NAMES)
        return cls(first, state, owner, duplicate_of, *(bool(flag[0]) for flag in flags))


class SavedRefinements:
    def __init__(self, storage: Storage, audit_folder: str) -> None:
        self._storage, self._folder = storage, f"{audit_folder}/{REFINED_FOLDER}"
        self._held: dict[str, ProvenanceIndex] = {}

    @cached_property
    def _names(self) -> set[str]:
        with suppress(*_UNREADABLE):
            return set(self._storage.list_names(self._folder))
        return set()

    def get(self, name: str) -> ProvenanceIndex | None:
        """None too for a file that is damaged or of another version, since replays can make it again."""
        if name in self._names and name not in self._held:
            with suppress(*_UNREADABLE), self._storage.open_read(f"{self._folder}/{name}") as stream:
                header, digest, data = stream.read(len(_HEADER)), stream.read(32), stream.read()
                if header == _HEADER and digest == blake3(data).digest():
                    self._held[name] = InMemoryColumnFile(name, data).columns
        return self._held.get(name)

    def put(self, name: str, columns: Columns) -> None:
        data = b"".join(encode_columns(columns))
        self._held[name] = InMemoryColumnFile(name, data).columns
        try:
            self._storage.make_folder(self._folder)
            write_at_once(self._storage, f"{self._folder}/{name}", _HEADER + blake3(data).digest() + data)
        except OSError as error:
            log.warning("Could not save what this trace found out, so the next will run the programs again: %s", error)
