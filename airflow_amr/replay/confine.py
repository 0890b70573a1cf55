"""Finds out, by trying, how this system can confine a replay. restrictions.py does the confining."""

import errno
import os
import platform
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from airflow_amr.model.errors import UsageError
from airflow_amr.replay import restrictions
from airflow_amr.runtime.program.process import (
    Confinement,
    ConfinementError,
    Launch,
    Limits,
    Process,
    Reporter,
    close_idle_supervisors,
)


class Mechanisms(NamedTuple):
    landlock: bool
    """Landlock refuses writes. Without it, read-only mounts do."""
    namespaces: bool
    """The program has mounts of its own, among them its /dev/shm."""

    def around(self, folder: Path, files: Path) -> Confinement:
        return (restrictions.__name__, *self, str(folder.resolve()), str(files.resolve()))


_LANDLOCK, _NAMESPACES = Mechanisms(landlock=True, namespaces=False), Mechanisms(landlock=False, namespaces=True)
_BOTH = Mechanisms(landlock=True, namespaces=True)
_IS_SUPPORTED = sys.platform == "linux" and platform.machine() in restrictions.SOCKET_CALLS
_CANNOT = "This system cannot confine a program (run it with no network, and no writes outside its own folder)"
_REFUSALS = (
    *map(os.strerror, (errno.EACCES, errno.EPERM, errno.EROFS, errno.EXDEV)),
    # SQLite and the resolver put the system's error in words of their own.
    "unable to open database file",
    "attempt to write a readonly database",
    "Temporary failure in name resolution",
)


@cache
def why_not() -> str:
    """Why replays cannot be confined on this system, as a sentence. Empty if they can."""
    if not _IS_SUPPORTED:
        return f"{_CANNOT}, because that takes Linux on x86-64 or ARM64."
    best = _best()
    close_idle_supervisors()  # a job's driver asks, and runs no program itself
    if best:
        return ""
    return (
        f"{_CANNOT}, because it allows neither Landlock ({_failure(_LANDLOCK)}) nor user "
        f"namespaces ({_failure(_NAMESPACES)})."
    )


def mechanisms() -> Mechanisms:
    """The best that this system allows. Raises UsageError if it allows none."""
    if _IS_SUPPORTED and (best := _best()):
        return best
    raise UsageError(f"{why_not()} If the programs are safe to run twice, use `--replay unconfined`.")


def mentions_confinement_error(stderr: str) -> bool:
    """Whether a failed program quotes an error that confinement causes.

    Only an unconfined run could prove the cause, and on a sample that could overwrite a real result. Nor would it do to
    watch for refused calls, since shells and interpreters make some that they can do without.
    """
    return any(words in stderr for words in _REFUSALS)


def _best() -> Mechanisms | None:
    return next((each for each in (_BOTH, _LANDLOCK, _NAMESPACES) if not _failure(each)), None)


@cache
def _failure(tried: Mechanisms) -> str:
    """What goes wrong when a program that is confined in this way writes in its folder and beside it."""
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name, "folder"), Path(name, "files")
        folder.mkdir()
        files.mkdir()
        argv = ["/bin/sh", "-c", "echo > written; echo > ../files/written"]
        launch = Launch(argv, folder, {"PATH": os.defpath}, 0, 1 << 20, Limits(), tried.around(folder, files))
        try:
            list(Process(launch, Reporter(b"reporter:"), lambda: None).output(iter(())))
        except ConfinementError as error:
            return error.refusal
        if (files / "written").exists():
            return "a test program could write outside its folder"
        return "" if (folder / "written").exists() else "a test program could not write in its folder"
