"""Narrows a wide span by replaying parts of it.

A span is divided only if the rows of its parts add up to its own. A unit is called exact only once a process has
printed its rows for that unit alone.
"""

import threading
import time
from concurrent.futures import Executor
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.model.errors import ProgramError, UsageError
from airflow_amr.model.job import Job
from airflow_amr.provenance.published import TaskStage
from airflow_amr.provenance.refined_spans import Span, SpanQuery, Spans, SpanState
from airflow_amr.provenance.replay_input import ReplayInput
from airflow_amr.support.byte_strings import (
    Binaries,
    Ints,
    Lines,
    binaries,
    bytes_of,
    offsets_of,
    ranges,
    running_total,
    take,
    to_numpy,
)

_GUESS_FROM_ASKED, _GUESS_FROM_UNITS = 4, 32  # below either, halving takes fewer replays
_GUESS_UP_TO_BYTES = 32 << 20
_CONFIRM_AT_ONCE = 128
_SMALL_SPAN = 16

_PROBES = 24


class _Halves(NamedTuple):
    is_right: NDArray[np.bool_]
    """For each of the span's rows."""
    duplicate_of: Ints | None
    """If rows were matched by content: for each that both halves printed, the first row like it, and otherwise -1."""


class Unconfirmed(NamedTuple):
    replays: int = 0
    seconds: float = 0


class StartAgainError(Exception):
    """Earlier divisions rest on something that a replay has now disproved."""

    def __init__(self, spans: Spans, *, reordered: bool = False) -> None:
        self.spans = Spans.wide(len(spans.first), len(spans.owner))
        self.spans.reordered, self.spans.unguessable = reordered or spans.reordered, True


class SpanRefiner:
    """Changes `spans` in place, from several threads: each works on a span of its own."""

    def __init__(
        self, job: Job, stage: TaskStage, replay_input: ReplayInput, spans: Spans, threads: Executor, deadline: float
    ) -> None:
        self._replay_input, self._spans, self._threads, self._deadline = replay_input, spans, threads, deadline
        self._is_map, self._guesser = stage.finding.stage == "map", _SpanGuesser(replay_input)
        self._was_widened = stage.finding.exact
        # Equal rows of a map go to one group, so it does not matter which unit printed which.
        self._duplicates_matter = not (self._is_map and job.shuffles("map") and not job.recipe.keys.sort_by)
        spans.reordered |= stage.finding.unordered
        self.failed = False
        """A replay failed. That is not saved, since the cause may be this host's."""

    def divide(self, query: SpanQuery) -> None:
        level = self._spans.worth_dividing(query)
        while level and time.monotonic() < self._deadline:
            parts = [part for parts in self._threads.map(self._divide, level, [query] * len(level)) for part in parts]
            level = [part for part in parts if query.gains_from(part)]

    def confirm(self, units: Ints, until: float, backward: bool) -> Unconfirmed:
        """Replay guessed units alone, and going forward all the others without them.

        After the first few, it goes on only if it can finish in time.
        """
        spans, rows = self._spans, self._spans.rows_by_span(units)
        printed = take(self._replay_input.rows, rows)
        if not backward and not self._rest_is_unchanged_without(units, printed):
            if time.monotonic() < self._deadline:
                raise StartAgainError(spans)
            return Unconfirmed(len(units), 1)
        began = time.monotonic()
        edges = np.append(np.searchsorted(spans.owner[rows], units), len(rows))
        guessed = binaries(offsets_of(printed)[edges], bytes_of(printed))
        # One replay is enough for all units of the same bytes.
        kinds = codes_of(take(self._replay_input.units.data, units))
        examples = _first_of_each(kinds)
        if not take(guessed, examples[kinds]).equals(guessed):
            raise StartAgainError(spans)

        def holds(kind: int) -> bool:
            with suppress(ProgramError, UsageError):
                alone = self._replay(units[examples[kind]], units[examples[kind]] + 1, spans.has_header)
                return bytes_of(alone) == bytes_of(guessed.slice(examples[kind], 1))
            return False

        order, done = np.random.default_rng(0).permutation(len(examples)), 0
        while done < len(order):
            held = list(self._threads.map(holds, order[done : done + _CONFIRM_AT_ONCE].tolist()))
            if not all(held) and time.monotonic() < self._deadline:
                raise StartAgainError(spans)
            done += held.index(False) if False in held else len(held)
            needed = (time.monotonic() - began) / max(done, 1) * (len(order) - done)
            if not all(held) or time.monotonic() + needed > until:
                break
        spans.state[units[np.isin(kinds, order[:done])]] = (
            SpanState.REPLAYED_ALONE if backward else SpanState.SELF_CONTAINED
        )
        return Unconfirmed(len(order) - done, needed)

    def _rest_is_unchanged_without(self, units: Ints, printed: Lines) -> bool:
        others = np.delete(np.arange(len(self._spans.first)), units)
        with suppress(ProgramError, UsageError):
            rest = (
                self._replay_input.replay(behind_header(others, self._spans.has_header)) if len(others) else printed[:0]
            )
            return _add_up(self._replay_input.rows, printed, rest, by_content=True) is not None
        return False

    def _replay(self, start: int, stop: int, header: bool) -> Lines:
        return self._replay_input.replay(behind_header(np.arange(start, stop), header))

    def _divide(self, span: Span, query: SpanQuery) -> list[Span]:
        spans, whole = self._spans, take(self._replay_input.rows, span.rows)
        if self._worth_guessing(span, query) and self._guess(span, whole):
            return []
        failed = False
        for tried, cut in enumerate(self._cuts(span)):
            # Near the start, a first line that merely goes on in the next would pass for a header.
            shows_header = span.start > 0 or (self._is_whole(span) and not tried)
            for header in (True,) if spans.has_header else (False, True):
                if header and not (spans.has_header or (shows_header and self._may_have_header)):
                    break
                try:
                    left, right = self._replay(span.start, cut, header), self._replay(cut, span.stop, header)
                except (ProgramError, UsageError):
                    failed = True
                    continue
                if halves := _add_up(whole, left, right, by_content=spans.reordered):
                    if header:
                        spans.has_header = True
                    return self._halve(span, cut, halves, query)
        is_joint = self._is_joint(span, whole)
        if time.monotonic() >= self._deadline:
            return []
        if failed and self._is_whole(span) and not self._was_widened:
            self.failed = True
        else:
            spans.state[span.start : span.stop] = SpanState.JOINT if is_joint else SpanState.INDIVISIBLE
        return []

    def _is_whole(self, span: Span) -> bool:
        return span.stop - span.start == len(self._spans.first)

    def _cuts(self, span: Span) -> list[int]:
        """The middle may separate units that belong together. Other places are tried if the program divides at all."""
        middle, size = (span.start + span.stop) // 2, span.stop - span.start
        if size <= _SMALL_SPAN:
            return sorted(range(span.start + 1, span.stop), key=lambda cut: abs(cut - middle))
        if self._is_whole(span) and not self._was_widened:
            return [middle]
        return [middle, middle + 1, middle + 2, middle - size // 4, middle + size // 4]

    def _is_joint(self, span: Span, whole: Lines) -> bool:
        """Whether the units print these rows, and none of them if any one unit is left out."""
        units, header = np.arange(span.start, span.stop), self._spans.has_header

        def prints_any(chosen: Ints) -> bool:
            with suppress(ProgramError, UsageError):
                return bool(pc.any(pc.is_in(whole, self._replay_input.replay(behind_header(chosen, header)))).as_py())
            return False

        with suppress(ProgramError, UsageError):
            if len(units) <= _SMALL_SPAN and self._replay(span.start, span.stop, header).equals(whole):
                return not any(prints_any(units[units != unit]) for unit in units)
        return False

    @cached_property
    def _may_have_header(self) -> bool:
        """If the first record prints something, that may be a heading, which would then seem to be the record's."""
        with suppress(ProgramError, UsageError):
            return self._is_map and not len(self._replay(0, 1, header=False))
        return False

    def _halve(self, span: Span, middle: int, halves: _Halves, query: SpanQuery) -> list[Span]:
        spans, (is_right, duplicate_of) = self._spans, halves
        if duplicate_of is not None and self._duplicates_matter and not (spans.reordered or self._is_whole(span)):
            raise StartAgainError(spans, reordered=True)  # wider halves were in order only by chance
        spans.first[middle : span.stop] = spans.owner[span.rows[is_right]] = middle
        if duplicate_of is not None:
            spans.reordered = True
            if self._duplicates_matter:
                new = (duplicate_of >= 0) & (spans.duplicate_of[span.rows] < 0)
                spans.duplicate_of[span.rows[new]] = span.rows[duplicate_of[new]]
                query.add_duplicates(span.rows[new], span.rows[duplicate_of[new]])
        return [Span(span.start, middle, span.rows[~is_right]), Span(middle, span.stop, span.rows[is_right])]

    def _worth_guessing(self, span: Span, query: SpanQuery) -> bool:
        """Not for the whole stage: its first halving shows cheaply whether it divides at all, and in order."""
        spans, units = self._spans, self._replay_input.units.data
        return (
            not (spans.reordered or spans.unguessable)
            and _GUESS_FROM_UNITS <= span.stop - span.start < len(units)
            and len(bytes_of(units[span.start : span.stop])) <= _GUESS_UP_TO_BYTES
            and query.count_in(span) >= _GUESS_FROM_ASKED
            and self._guesser.separators(spans.has_header) is not None
        )

    def _guess(self, span: Span, whole: Lines) -> bool:
        spans, counts = self._spans, None
        with suppress(ProgramError, UsageError):
            counts = self._guesser.counts(span.start, span.stop, whole, spans.has_header)
        if counts is None:
            if time.monotonic() < self._deadline:
                spans.unguessable = True
            return False
        units = np.arange(span.start, span.stop)
        spans.first[units], spans.state[units] = units, SpanState.GUESSED
        spans.owner[span.rows] = units.repeat(counts)
        return True


class _Separator(NamedTuple):
    """A unit that is fed between all the others. It is one of the stage's own, so the program has seen it before."""

    unit: int
    rows: Lines


def behind_header(units: Ints, header: bool) -> Ints:
    return np.append(0, units[units > 0]) if header else units


class _SpanGuesser:
    """Finds all units' rows in three replays, if the program prints as it reads. Halving needs two for each unit.

    The result is a guess, since the units shared a process.
    """

    def __init__(self, replay_input: ReplayInput) -> None:
        self._replay_input, self._lock = replay_input, threading.Lock()
        self._separators: dict[bool, tuple[_Separator, _Separator] | None] = {}

    def separators(self, header: bool) -> tuple[_Separator, _Separator] | None:
        with self._lock:
            if header not in self._separators:
                self._separators[header] = self._find_separators(header)
            return self._separators[header]

    def counts(self, start: int, stop: int, rows: Lines, header: bool) -> Ints | None:
        """How many of a span's rows each of its units printed, if its rows stay the same with separators among them."""
        pair = self.separators(header)
        assert pair
        units = np.arange(start, stop)
        # A group that followed itself would merge into one, so the separators' own rows are taken as known.
        others = units[(units != pair[0].unit) & (units != pair[1].unit)]
        fed = [np.column_stack([others, np.full_like(others, each.unit)]).ravel() for each in pair]
        first, second = (self._replay_input.replay(behind_header(each, header)) for each in fed)
        found = _between_separators((first, second), (pair[0].rows, pair[1].rows), len(others))
        if not found:
            return None
        counts, is_other = np.full(len(units), len(pair[0].rows)), np.zeros(len(units), bool)
        counts[others - start], is_other[others - start] = found[0], True
        bounds = running_total(counts)
        if bounds[-1] != len(rows) or not take(rows, np.flatnonzero(is_other.repeat(counts))).equals(found[1]):
            return None
        # Separators do not disturb what a program keeps by key, such as the start of a session that ends later.
        backward = self._replay_input.replay(behind_header(units[::-1], header))
        return counts if backward.equals(take(rows, ranges(bounds[:-1][::-1], counts[::-1]))) else None

    def _find_separators(self, header: bool) -> tuple[_Separator, _Separator] | None:
        """Two small units that print equally many rows, and not the same ones."""
        count = len(self._replay_input.units.data)
        spread = np.unique(np.linspace(0, count - 1, 4 * _PROBES).astype(np.int64))
        by_size = spread[np.argsort(self._replay_input.units.sizes(spread), kind="stable")]
        by_length: dict[int, _Separator] = {}
        for unit in by_size[:: -(-len(by_size) // _PROBES)].tolist():
            with suppress(ProgramError, UsageError):
                probe = _Separator(unit, self._replay_input.replay(behind_header(np.array([unit]), header)))
                if not (earlier := by_length.setdefault(len(probe.rows), probe)).rows.equals(probe.rows):
                    return earlier, probe
        return None


def codes_of(values: Binaries) -> Ints:
    """Numbers that are equal where the values are, and count up from 0 in order of first appearance."""
    return to_numpy(pc.dictionary_encode(values).indices).astype(np.int64)


def _first_of_each(codes: Ints) -> Ints:
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def _add_up(whole: Lines, left: Lines, right: Lines, *, by_content: bool) -> _Halves | None:
    """How the halves' rows make up the whole, if they do."""
    if len(left) + len(right) != len(whole):
        return None
    if not by_content and whole[: len(left)].equals(left) and whole[len(left) :].equals(right):
        return _Halves(np.arange(len(whole)) >= len(left), None)
    codes, of_left, of_right = np.split(
        codes_of(pa.concat_arrays([whole, left, right])), [len(whole), len(whole) + len(left)]
    )
    counts = np.bincount(codes)
    in_left, in_right = (np.bincount(each, minlength=len(counts)) for each in (of_left, of_right))
    if not len(in_left) == len(in_right) == len(counts) or (in_left + in_right != counts).any():
        return None
    order, rank = np.argsort(codes, kind="stable"), np.empty_like(codes)
    rank[order] = np.arange(len(codes)) - running_total(counts)[codes[order]]
    in_both = (in_left > 0) & (in_right > 0)
    return _Halves(rank >= in_left[codes], np.where(in_both[codes], _first_of_each(codes)[codes], -1))


def _between_separators(
    runs: tuple[Lines, Lines], separators: tuple[Lines, Lines], units: int
) -> tuple[Ints, Lines] | None:
    """How many rows each unit printed, and all those rows, from two runs in which a separator followed every unit.

    The two separators print equally many rows, but not the same ones. So the runs differ just where a separator
    printed, even if other units print rows like its own.
    """
    if len(runs[0]) != len(runs[1]):
        return None
    differing, within = (np.flatnonzero(to_numpy(pc.not_equal(*pair))) for pair in (runs, separators))
    if len(differing) != units * len(within):
        return None
    stops = differing[:: len(within)] - within[0]
    starts = np.append(0, stops + len(separators[0]))
    counts = stops - starts[:-1]
    if starts[-1] != len(runs[0]) or counts.min() < 0:
        return None
    return counts, take(runs[0], ranges(starts[:-1], counts))
