"""Runs a stage's program over its input, by Hadoop's rules for a child process."""

import shlex
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from airflow_amr.model.errors import ProgramError
from airflow_amr.model.value import ROLES, Stage
from airflow_amr.runtime.inputs import Feed
from airflow_amr.runtime.program.marks import MarkWriter, read_positions
from airflow_amr.runtime.program.process import Process, Reporter
from airflow_amr.runtime.program.spans import SpanBuilder
from airflow_amr.runtime.program.workspace import Workspace
from airflow_amr.support.byte_strings import Bytes, Lines, bytes_of, cut_lines, offsets_of, running_total, whole_lines
from airflow_amr.support.columns import ScratchColumn, run_starts

_HADOOP_BUFFER_BYTES, _HADOOP_PIPE_BYTES = 128 << 10, 64 << 10


class ProgramRun:
    """One stage of one attempt or replay. A combiner's has a process for each partition; any other has one."""

    def __init__(
        self,
        workspace: Workspace,
        stage: Stage,
        scratch: Path,
        reporter: Reporter | None = None,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._workspace, self._stage, self._scratch, self._progress = workspace, stage, scratch, progress
        self._recipe, self._capture = workspace.order.job.recipe, workspace.order.job.capture
        self._reporter = reporter or Reporter(self._recipe.reporter_prefix, workspace.order.mask)
        self.program = self._recipe.program(stage)
        self.spans = SpanBuilder(stage, scratch)
        self.units = self.rows = 0
        self.why_one_span = ""
        """For the program's author: why it is not known what the program printed for each unit, if it is not."""

    def printed(
        self, feeds: Iterable[Feed], describe: Callable[[int | None, int], str] | None = None
    ) -> Iterator[Lines]:
        """Start a process, feed it, and yield what it prints. `describe` names the place at which it fails."""
        marks = self._workspace.marks
        marks.unlink(missing_ok=True)
        self._unit_starts, self._lines, self._fed = ScratchColumn(self._scratch), 0, 0
        row_ends, size = ScratchColumn(self._scratch), 0
        output = (
            self._from_process(self._count(feeds), describe) if self.program.argv else self._echo(self._count(feeds))
        )
        for data in whole_lines(output, f"the {ROLES[self._stage]}'s output"):
            lines, offsets = cut_lines(data)
            if self._capture and marks.exists():
                row_ends.append(offsets[1:] + size)
            size += len(data)
            self.rows += len(lines)
            yield lines
        if self._capture and marks.exists():
            positions = read_positions(marks, self._scratch)
            self.spans.add(positions, self._unit_starts, self._lines, row_ends)
            if not self.why_one_span and (flaw := self._flaw_in(positions, size)):
                self.why_one_span = self._unmatched_because(flaw)
        else:
            self.spans.give_up()
            self.why_one_span = self._unmatched_because(
                "it is not a Python 3 script, or it is started by a shell or with Python's -I, -E or -S"
            )

    def _unmatched_because(self, reason: str) -> str:
        unit = "record" if self._stage == "map" else "group"
        return f"its output lines cannot be matched to single {unit}s, because {reason}"

    def _flaw_in(self, positions: ScratchColumn, printed: int) -> str:
        if not len(positions):
            return "its interpreter is not CPython 3.6 or later with ctypes, or it does not exit normally"
        if len(positions) <= self._lines:
            return "it does not read all of its input from sys.stdin, a line at a time"
        if positions[-1] != printed:
            return "some of its output does not go through sys.stdout (a child process may be printing it)"
        if self._stage == "map" and positions[self._lines] != printed:
            return "it prints after its input has ended"
        return ""

    def _count(self, feeds: Iterable[Feed]) -> Iterator[Feed]:
        last = -1
        for feed in feeds:
            starts, lines = run_starts(feed.units), running_total(feed.lines)
            starts = starts[1:] if feed.units[0] == last else starts
            if self._capture:
                self._unit_starts.append(lines[starts] + self._lines)
            last = feed.units[-1]
            self.units += len(starts)
            self._lines += int(lines[-1])
            self._fed += len(bytes_of(feed.pieces))
            yield feed

    def _echo(self, feeds: Iterator[Feed]) -> Iterator[bytes]:
        marks = MarkWriter(self._workspace.marks)
        for feed in feeds:
            # Only the marks at which a unit begins matter to the eager reading, which is the one that holds.
            marks.lines_read(offsets_of(feed.pieces)[:-1].repeat(feed.lines), len(bytes_of(feed.pieces)))
            self._progress()
            yield bytes(bytes_of(feed.pieces))
        marks.close()

    def _from_process(
        self, feeds: Iterator[Feed], describe: Callable[[int | None, int], str] | None
    ) -> Iterator[bytes]:
        process = Process(self._workspace.launch(self._stage), self._reporter, self._progress)
        chunks: Iterator[Bytes] = (bytes_of(feed.pieces) for feed in feeds)
        try:
            for data in process.output(chunks):
                if self._fed or self._stage != "reduce":  # Hadoop discards what a reducer prints for no input
                    yield data
            deque(chunks, 0)  # the rest must still be counted, and checked against its digest
            self._check_exit(process)
        except ProgramError as error:
            deque(chunks, 0)
            raise ProgramError(self._explain(error, process, describe), self._reporter.tail) from None
        if self._stage == "reduce" and not self._fed:
            self._reporter.forget_counters()

    def _check_exit(self, process: Process) -> None:
        code = process.exit_code
        if code and self._recipe.nonzero_exit_fails:
            raise ProgramError(
                f"exited with code {code}" if code > 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
            )
        # Hadoop fails a task when a full buffer cannot be written, and overlooks it when the last, partial one cannot.
        tolerated = self._stage == "map" and not self._recipe.early_exit_fails
        if self._fed - self._fed % _HADOOP_BUFFER_BYTES > process.consumed + _HADOOP_PIPE_BYTES and not tolerated:
            raise ProgramError(
                "exited with code 0 before it had read its input. That fails a task on Hadoop too, so have it read "
                "its input to the end"
            )
        if any(self._workspace.side_output.iterdir()):
            raise ProgramError(
                "wrote files in mapreduce_task_output_dir. Such files cannot be audited, so have it print their "
                "content instead"
            )

    def _explain(self, error: ProgramError, process: Process, describe: Callable[[int | None, int], str] | None) -> str:
        happened, _, advice = str(error).partition(". ")
        message = f"The {ROLES[self._stage]} `{shlex.join(self.program.argv)}` {happened}"
        if describe:
            marks = self._workspace.marks
            # A mark for each line read and one at exit, unless a signal ended the program before they were saved.
            count = len(read_positions(marks, self._scratch)) if marks.exists() and process.exit_code > 0 else 0
            message += f" while reading {describe(count - 2 if count > 1 else None, process.consumed)}"
        if advice:
            message += f". {advice}"
        tail = self._reporter.tail
        return f"{message}. The end of its stderr:\n{tail}" if tail else f"{message}. It wrote nothing to stderr."
