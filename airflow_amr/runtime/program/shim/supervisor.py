"""The parent of programs. It runs one at a time for its owner, a worker or an auditor, and ends all that one started.

Linux hands it every orphan of the program, so no daemon gets away, and it outlives an owner that is killed for long
enough to end them. Being small and having one thread, it can also fork cheaply and then enter namespaces. It runs in an
interpreter of its own and imports little, because each worker waits for it to start.
"""

import _signal as signal  # type: ignore[import-not-found]
import ctypes
import errno
import marshal
import os
import select
import sys
from _socket import CMSG_SPACE, SCM_RIGHTS, SOL_SOCKET, socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_ADOPTS_ORPHANS = sys.platform == "linux"


def send(channel: socket, *message: object, descriptors: tuple[int, ...] = ()) -> None:
    data = marshal.dumps(message)
    numbers = b"".join(each.to_bytes(4, sys.byteorder) for each in descriptors)
    channel.sendmsg([len(data).to_bytes(4)], [(SOL_SOCKET, SCM_RIGHTS, numbers)] if numbers else [])
    channel.sendall(data)


def receive(channel: socket) -> "tuple[Any, ...]":
    """A message, followed by the descriptors that came with it. Raises EOFError if the other side has ended."""
    size, attached, _, _ = channel.recvmsg(4, CMSG_SPACE(12))
    data, missing = b"", int.from_bytes(size)
    while missing and (more := channel.recv(missing)):
        data, missing = data + more, missing - len(more)
    return (*marshal.loads(data), *(each for _, _, numbers in attached for each in memoryview(numbers).cast("i")))


def serve() -> None:
    """Answers a request to start with "started" or "failed", and the next message with "ended". Between them, it says
    "exited" when the program does."""
    owner = socket(fileno=os.dup(0))
    if _ADOPTS_ORPHANS:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    child_ended, waking = os.pipe()
    os.set_blocking(waking, False)
    signal.set_wakeup_fd(waking, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        while True:
            program, failure = _start(*receive(owner))
            try:
                send(owner, "failed" if failure else "started", failure)
                while owner not in select.select([owner, child_ended], [], [])[0]:
                    os.read(child_ended, 4096)
                    if (code := _reap()[0].get(program)) is not None:
                        send(owner, "exited", code)
                receive(owner)
            finally:
                _end_all(program)
            send(owner, "ended", None)
    except (EOFError, ConnectionError):
        os._exit(0)


def _start(
    argv: list[bytes],
    cwd: bytes,
    environment: dict[bytes, bytes],
    group: int,
    confinement: "tuple[Any, ...]",
    *pipes: int,
) -> tuple[int, tuple[str, int, str] | None]:
    """The program's id and, if it did not start, the step that failed with the system's error number and words."""
    confine: Callable[..., None] = lambda: None  # noqa: E731
    if confinement:
        confine = __import__(confinement[0], fromlist=["enter"]).enter
    reading, writing = os.pipe()
    if not (program := os.fork()):
        step = "confine"
        try:
            for number, pipe in enumerate(pipes):
                os.dup2(pipe, number)
                os.close(pipe)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            # Where orphans cannot be adopted, a group of its own is the only way to find them.
            os.setpgid(0, group if _ADOPTS_ORPHANS else 0)
            confine(*confinement[1:])
            step = "execute"
            os.chdir(cwd)
            _execute(argv, environment)
        except (OSError, ValueError) as error:
            os.write(writing, marshal.dumps((step, getattr(error, "errno", 0), getattr(error, "strerror", str(error)))))
        finally:
            os._exit(127)
    for descriptor in (writing, *pipes):
        os.close(descriptor)
    with open(reading, "rb") as stream:
        failure = stream.read()
    return program, marshal.loads(failure) if failure else None


def _execute(argv: list[bytes], environment: dict[bytes, bytes]) -> None:
    try:
        (os.execve if b"/" in argv[0] else os.execvpe)(argv[0], argv, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # Java hands a script that has no #! line to the shell.
    os.execve("/bin/sh", [b"/bin/sh", *argv], environment)


def _reap() -> tuple[dict[int, int], bool]:
    """The exit codes of the children that have ended, and whether any child is left."""
    codes = {}
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return codes, False
    return codes, True


def _end_all(program: int) -> None:
    if not _ADOPTS_ORPHANS:
        _kill(-program)
        return
    # The children of each one that is killed become ours, and are found in the next round.
    while _reap()[1] and (killed := [child for child in _children() if _kill(child)]):
        for child in killed:
            os.waitpid(child, 0)


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stream:
                if int(stream.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    children.append(int(name))
        except OSError:  # it has ended, or is hidden from this user
            continue
    return children


def _kill(process: int) -> bool:
    try:
        os.kill(process, signal.SIGKILL)
    except OSError:  # it has ended, or has become another user's
        return False
    return True
