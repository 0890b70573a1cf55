"""One run of a program: feed it, drain it, and stop it if it hangs."""

import errno
import fcntl
import math
import os
import select
import subprocess
import sys
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from airflow_amr.model.errors import ProgramError
from airflow_amr.runtime.reporter import Reporter
from airflow_amr.storage.lines import Bytes

OUTPUT_CHUNK_BYTES = 1 << 21
_PIPE_BYTES = 1 << 20


@dataclass(frozen=True)
class Limits:
    """What a replay adds to the job's own timeout and limit on output."""

    seconds: float = math.inf
    output_bytes: float = math.inf


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    cwd: Path
    environment: dict[str, str]
    idle_seconds: float
    output_bytes: int
    limits: Limits
    spawn: Callable[..., "subprocess.Popen[Any]"]


class Process:
    def __init__(self, launch: Launch, reporter: Reporter, progress: Callable[[], None]) -> None:
        self._launch, self._reporter, self._progress = launch, reporter, progress
        self.exit_code = 0
        self.consumed = 0
        """How many bytes of its input the program has taken from the pipe."""

    def output(self, chunks: Iterator[Bytes]) -> Iterator[bytes]:
        """What the program prints, in chunks whose sizes do not depend on timing. It may leave `chunks` unfinished."""
        launch = self._launch
        with ExitStack() as cleanup:
            # Holding the reading end too means that a write never fails, and shows how much is still unread.
            reading, writing = os.pipe()
            unread = cleanup.enter_context(os.fdopen(reading, "rb", 0))
            feed = cleanup.enter_context(os.fdopen(writing, "wb", 0))
            try:
                child = _start(launch, unread)
            except OSError as error:
                missing = " (the program, or the interpreter on its #! line)" if error.errno == errno.ENOENT else ""
                raise ProgramError(f"could not be started: {error.strerror}{missing}") from error
            cleanup.enter_context(child)
            cleanup.push(lambda failure, *_: _kill(child, launch) if failure else None)
            held = bytearray()
            for data in self._exchange(child, unread, feed, chunks):
                held += data
                if len(held) >= OUTPUT_CHUNK_BYTES:
                    yield bytes(memoryview(held)[:OUTPUT_CHUNK_BYTES])
                    del held[:OUTPUT_CHUNK_BYTES]
            self.exit_code = child.wait()
            self._reporter.end()
            yield bytes(held)

    def _exchange(self, child: Any, unread: Any, feed: Any, chunks: Iterator[Bytes]) -> Iterator[bytes]:
        launch, stdout, stderr = self._launch, child.stdout.fileno(), child.stderr.fileno()
        capacity = min(_widen(feed.fileno()), _widen(stdout))
        os.set_blocking(feed.fileno(), False)
        poller, draining = select.poll(), {stdout, stderr}
        poller.register(feed, select.POLLOUT)
        for descriptor in draining:
            poller.register(descriptor, select.POLLIN)
        pending, written, printed = memoryview(b""), 0, 0
        began = active = time.monotonic()
        while draining or child.poll() is None:
            moved = 0
            for descriptor, _ in poller.poll(1000 if draining else 1):
                if descriptor in draining:
                    data = os.read(descriptor, capacity)
                    moved += len(data)
                    if not data:
                        poller.unregister(descriptor)
                        draining.remove(descriptor)
                    elif descriptor == stderr:
                        self._reporter.read(data)
                    else:
                        printed += len(data)
                        yield data
                elif pending:
                    size = feed.write(pending) or 0
                    pending, written, moved = pending[size:], written + size, moved + size
                elif (chunk := next(chunks, None)) is not None:
                    pending, moved = memoryview(chunk), capacity
                else:
                    poller.unregister(feed)
                    feed.close()
            consumed = written - int.from_bytes(fcntl.ioctl(unread, termios.FIONREAD, bytes(4)), sys.byteorder)
            now = time.monotonic()
            if moved or consumed != self.consumed:
                self.consumed, active = consumed, now
                self._progress()
            if 0 < launch.idle_seconds < now - active:
                raise ProgramError(
                    f"neither read nor wrote for {launch.idle_seconds:g} seconds and was killed "
                    "(mapreduce.task.timeout sets that time)"
                )
            if printed > launch.output_bytes:
                raise ProgramError(
                    f"printed more than {launch.output_bytes:,} bytes and was killed "
                    "(amr.task.output.limit sets that size)"
                )
            if now - began > launch.limits.seconds:
                raise ProgramError(f"ran past a replay's limit of {launch.limits.seconds:.0f} seconds")
            if printed > launch.limits.output_bytes:
                raise ProgramError(f"printed more than a replay's limit of {launch.limits.output_bytes:,.0f} bytes")
            if 0 < moved < capacity // 4:
                time.sleep(
                    capacity / 2.5e8
                )  # waking for each of the program's small writes would cost more than they do


def _start(launch: Launch, stdin: IO[Any]) -> "subprocess.Popen[Any]":
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        return launch.spawn(launch.argv, cwd=launch.cwd, env=launch.environment, **pipes)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # Java hands a script that has no #! line to the shell.
    return launch.spawn(["/bin/sh", *launch.argv], cwd=launch.cwd, env=launch.environment, **pipes)


def _widen(pipe: int) -> int:
    with suppress(AttributeError, OSError):  # only Linux can, and it may refuse
        return int(fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES))
    return 1 << 16


def _kill(child: "subprocess.Popen[Any]", launch: Launch) -> None:
    """End the program and what it started. An orphan is known by the TMPDIR that it inherited."""
    import psutil

    own = launch.environment["TMPDIR"]
    started = [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("TMPDIR") == own]
    with suppress(psutil.Error):
        started += psutil.Process(child.pid).children(recursive=True) if child.poll() is None else []
    child.kill()
    for process in started:
        with suppress(psutil.Error):
            process.kill()
