"""Starts a process that can write only in one folder and can open no socket.

Landlock and seccomp both bind the calling thread and what it starts. So a short-lived thread confines itself and starts
the process, which costs no extra interpreter and leaves the auditor as it was.
"""

import ctypes
import os
import platform
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from errno import EACCES
from functools import cache
from pathlib import Path
from typing import Any

from airflow_amr.model.errors import OutageError

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0b1_1111_1111 << 4
_SCOPE_SIGNALS = 1 << 1
# The architecture's audit number, and its numbers for socket and io_uring_setup (a ring can open sockets too).
_SOCKET_CALLS = {"x86_64": (0xC000003E, 41, 425), "aarch64": (0xC00000B7, 198, 425)}

_libc = ctypes.CDLL(None, use_errno=True)


@cache
def _landlock_version() -> int:
    if sys.platform != "linux" or platform.machine() not in _SOCKET_CALLS:
        return 0
    return max(0, int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)))


def why_not() -> str:
    """Why replays cannot be confined on this system, as a sentence. Empty if they can."""
    return "" if _landlock_version() else "This system cannot confine replays, because it has no Landlock."


def can_confine() -> bool:
    return not why_not()


def spawn_confined(folder: Path, *args: Any, **options: Any) -> "subprocess.Popen[Any]":
    def start() -> "subprocess.Popen[Any]":
        _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
        _restrict_writes(folder)
        _forbid_sockets()
        return subprocess.Popen(*args, **options)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(start).result()


def _checked(result: int) -> int:
    if result < 0:
        raise OutageError(f"This system would not confine a replay: {os.strerror(ctypes.get_errno())}.")
    return result


def _restrict_writes(folder: Path) -> None:
    version = _landlock_version()
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    handled = on_files | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0)
    attributes = struct.pack("=QQQ", handled, 0, _SCOPE_SIGNALS if version >= 6 else 0)
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0))
    try:
        for path, allowed in ((folder, handled), (Path(os.devnull), on_files)):
            descriptor = os.open(path, os.O_PATH)
            result = _libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
            _checked(result)
        _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)


def _forbid_sockets() -> None:
    """Landlock stops only TCP, and a program could reach its database over a local socket."""
    architecture, socket, ring = _SOCKET_CALLS[platform.machine()]
    load, jump_if_equal, finish = 0x20, 0x15, 0x06
    allow, refuse = 0x7FFF0000, 0x00050000 | EACCES
    steps = [  # each is (operation, steps to skip if true, steps to skip if false, operand)
        (load, 0, 0, 4),
        (jump_if_equal, 0, 4, architecture),
        (load, 0, 0, 0),
        (jump_if_equal, 2, 0, socket),
        (jump_if_equal, 1, 0, ring),
        (finish, 0, 0, allow),
        (finish, 0, 0, refuse),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    _checked(_libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code))))
