"""Runs functions in processes of their own. Embedded workers and auditors both start here.

`multiprocessing` would not do: inside an Airflow task its clean start methods import Airflow's main module, and a plain
fork would hand every worker the task's secrets.
"""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from airflow_amr.model import errors
from airflow_amr.model.value import Value
from airflow_amr.storage.filesystems import Storage

T = TypeVar("T")


class Request(Value):
    function: str
    argument: msgspec.Raw
    storage: dict[str, dict[str, Any]]


class Reply(Value):
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str = ""
    message: str = ""


class Call:
    def __init__(self, connection: Connection, release: Callable[["Call", bool], None]) -> None:
        self.connection, self._release = connection, release

    def done(self) -> bool:
        return self.connection.poll()

    def result(self, kind: type[T]) -> T:
        try:
            reply = msgspec.json.decode(self.connection.recv_bytes(), type=Reply)
        except (EOFError, OSError):
            reply = Reply(error="OutageError", message="its process was killed, perhaps for lack of memory")
        self._release(self, not reply.error)
        if reply.error:
            raise getattr(errors, reply.error)(reply.message)
        return msgspec.json.decode(reply.result, type=kind)

    def cancel(self) -> None:
        self._release(self, False)


class ProcessPool:
    """A process that has answered takes another call of the same function: a fresh one costs more than a small task."""

    def __init__(self, scratch_root: Path, preload: Sequence[str], storage: Storage) -> None:
        self._storage = storage.options
        self._calls: dict[Call, str] = {}
        self._idle: dict[str, list[Connection]] = defaultdict(list)
        self.scratch, lock = _claim_scratch(scratch_root)
        self._control, theirs = socket.socketpair()
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "_AIRFLOW", "AMR_"))
        }
        with theirs:
            self._spawner = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "airflow_amr.engines.spawner",
                    str(theirs.fileno()),
                    self.scratch,
                    *preload,
                ],
                env=environment | {"OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), lock],
                start_new_session=True,  # it must outlive a signal to our group for long enough to clean up
            )
        os.close(lock)

    def start(self, function: str, argument: Value) -> Call:
        """Call `module:function` with the argument, decoded as its first parameter's type, storage and a folder."""
        call = Call(self._process_for(function), self._release)
        with suppress(ConnectionError):  # the call's result will say that its process died
            request = Request(function, msgspec.Raw(msgspec.json.encode(argument)), self._storage)
            call.connection.send_bytes(msgspec.json.encode(request))
        self._calls[call] = function
        return call

    def _process_for(self, function: str) -> Connection:
        while self._idle[function]:
            if not (connection := self._idle[function].pop()).poll():
                return connection
            connection.close()  # it has died meanwhile
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            except OSError as error:
                raise errors.OutageError("The process that starts workers and auditors ended. Try again.") from error
            return Connection(ours.detach())

    def _release(self, call: Call, is_reusable: bool) -> None:
        if function := self._calls.pop(call, None):
            if is_reusable:
                self._idle[function].append(call.connection)
            else:
                call.connection.close()

    def wait(self, seconds: float) -> None:
        """Until a call is done, or for at most this long."""
        if self._calls:
            wait([call.connection for call in self._calls], seconds)
        else:
            time.sleep(seconds)

    def close(self) -> None:
        for connection in chain((call.connection for call in self._calls), *self._idle.values()):
            connection.close()
        self._control.close()
        self._spawner.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)


def _claim_scratch(root: Path) -> tuple[Path, int]:
    """A new folder and the lock that says it is in use. Folders that nobody has locked were left by a crash."""
    root.mkdir(parents=True, exist_ok=True)
    guard = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(guard, fcntl.LOCK_EX)
        for leftover in root.iterdir():
            with suppress(BlockingIOError, FileNotFoundError):
                os.close(_lock(leftover))
                shutil.rmtree(leftover, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(dir=root))
        return folder, _lock(folder)
    finally:
        os.close(guard)


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    return descriptor
