"""A bar chart whose bars may be stacked. All positions are percentages."""

from collections.abc import Sequence
from typing import NamedTuple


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


def lay_out(*series: Sequence[float]) -> Bars:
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
