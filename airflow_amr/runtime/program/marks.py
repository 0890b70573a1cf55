"""The file of marks. A mark is how much a program says that it had printed by the time that it read a line.

It holds 32-bit integers in the machine's byte order. A negative one adds to the bytes that have been passed on; any
other is a mark, and counts the bytes printed beyond those. There is a mark for each line as it is read, at least one at
the end of input, and one at exit.
"""

import os
from array import array
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_amr.support.byte_strings import Ints
    from airflow_amr.support.columns import ScratchColumn


MARKS_VARIABLE = "AMR_MARKS"


class MarkWriter:
    """For the runtime's own programs, which handle many lines at once and know what each one printed."""

    def __init__(self, path: Path | None = None) -> None:
        self._stream = (path or Path(os.environ[MARKS_VARIABLE])).open("wb")

    def lines_read(self, printed_before: "Ints | array[int]", printed: int) -> None:
        """Some lines were read and `printed` bytes printed: so many of those before each line."""
        self._stream.write(printed_before if isinstance(printed_before, array) else printed_before.astype("i").data)
        if printed:
            self._stream.write(array("i", [-printed]))

    def close(self) -> None:
        self.lines_read(array("i", [0]), 0)
        self._stream.close()


def read_positions(path: Path, scratch: Path) -> "ScratchColumn":
    """The bytes printed by the time of each mark."""
    import numpy as np

    from airflow_amr.support.columns import ScratchColumn

    positions, passed_on = ScratchColumn(scratch), 0
    with path.open("rb") as stream:
        while len(data := stream.read(1 << 18)) >= 4:
            numbers = np.frombuffer(data, np.int32, len(data) // 4)
            totals = passed_on - np.cumsum(np.minimum(numbers, 0), dtype=np.int64)
            positions.append((totals + numbers)[numbers >= 0])
            passed_on = totals[-1]
    return positions
