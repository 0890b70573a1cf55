"""What is known of a wide stage's spans, and its saved form. Rows are numbered in the order printed."""

import hashlib
import secrets
from contextlib import suppress
from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np

from airflow_amr.provenance.runs import NOTHING, Reach, Runs
from airflow_amr.provenance.trails import HeldFile
from airflow_amr.storage import filesystems
from airflow_amr.storage.lines import Ints
from airflow_amr.storage.packed import pack

_HEADER = b"AMRSPANS\x01"


class Standing(IntEnum):
    OPEN = 0
    """A replay of just these units printed these rows. If that is one unit, the span is exact."""
    STUCK = 1
    """Its halves do not add up."""
    GUESSED = 2
    """One unit, which printed these rows among the others and has not been replayed alone."""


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
    flags: Ints
    """Whether the first unit is a header; whether rows were found out of order; whether guessing has been tried."""

    @classmethod
    def wide(cls, units: int, rows: int) -> "Spans":
        zeros = (np.zeros(length, np.int64) for length in (units, units, rows))
        first, standing, owner = zeros
        return cls(first, standing, owner, np.full(rows, -1, np.int64), np.zeros(3, np.int64))

    @property
    def has_header(self) -> bool:
        return bool(self.flags[0])

    def stops(self, spans: Ints) -> Ints:
        return np.searchsorted(self.first, spans, "right")

    def _exact(self, spans: Ints) -> Ints:
        return spans[(self.stops(spans) == spans + 1) & (self.standing[spans] == Standing.OPEN)]

    def with_twins(self, rows: Ints) -> Ints:
        twins = self.twin[rows]
        twins = twins[twins >= 0]
        return np.union1d(rows, np.flatnonzero(np.isin(self.twin, twins))) if len(twins) else rows

    def without_parted_twins(self, rows: Ints) -> Ints:
        """Those of the rows that have all of their twins with them."""
        if (self.twin[rows] < 0).all():
            return rows
        absent = np.delete(self.twin, rows)
        return rows[~np.isin(self.twin[rows], absent[absent >= 0])]

    def spans_of_rows(self, rows: Ints) -> Ints:
        return Runs.of(self.owner[rows]).numbers()

    def _rows_of_spans(self, spans: Ints) -> Ints:
        chosen = np.zeros(len(self.first), bool)
        chosen[spans] = True
        return np.flatnonzero(chosen[self.owner])

    def back(self, rows: Reach) -> Reach:
        spans = self.spans_of_rows(self.with_twins(rows.possible.numbers()))
        sure = self._exact(self.spans_of_rows(self.without_parted_twins(rows.sure.numbers())))
        return Reach(Runs.covering(spans, self.stops(spans)), Runs.of(sure))

    def forward(self, units: Reach) -> Reach:
        rows = self.with_twins(self._rows_of_spans(self.first[units.possible.numbers()]))
        exact = self._exact(self.first[units.sure.numbers()])
        sure = Runs.of(self.without_parted_twins(self._rows_of_spans(exact))) if len(exact) else NOTHING
        return Reach(Runs.of(rows), sure)

    def save(self, url: str) -> None:
        """Each saved state is true by itself and appears whole, so of two traces at once either may win."""
        folder = url.rpartition("/")[0]
        data = b"".join(pack({field.name: [getattr(self, field.name)] for field in fields(self)}))
        draft = f"{folder}/.{secrets.token_hex(8)}"
        filesystems.make_folder(folder)
        with filesystems.open_write(draft) as stream:
            stream.write(_HEADER + hashlib.sha256(data).digest() + data)
        filesystems.rename(draft, url)

    @classmethod
    def load(cls, url: str) -> "Spans | None":
        """None too for a file that is damaged or of another version, since replays can make it again."""
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError), filesystems.open_read(url) as stream:
            header, digest, data = stream.read(len(_HEADER)), stream.read(32), stream.read()
            if header == _HEADER and digest == hashlib.sha256(data).digest():
                return cls(**{name: column.read() for name, column in HeldFile(url, data).columns.items()})
        return None
