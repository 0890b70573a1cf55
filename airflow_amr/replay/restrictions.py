"""The system calls by which a process confines itself, just before it becomes a replay's program.

The programs' supervisor imports this, so it uses only the quick parts of the standard library.
"""

# ruff: noqa: PTH103, PTH112, PTH123

import ctypes
import errno
import os
import struct

SHARED_MEMORY = "/dev/shm"
# The architecture's audit number, and its numbers for socket and io_uring_setup (a ring can open sockets too).
SOCKET_CALLS = {"x86_64": (0xC000003E, 41, 425), "aarch64": (0xC00000B7, 198, 425)}

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _REFER, _TRUNCATE, _REACH_SOCKET_FILE = 1 << 1, 1 << 13, 1 << 14, 1 << 16
_REMOVE_AND_MAKE = 0b1_1111_1111 << 4
_SCOPE_SOCKETS_AND_SIGNALS = 0b11
_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 22, 24, 38
_NEW_MOUNTS, _NEW_IPC, _NEW_USERS = 0x20000, 0x8000000, 0x10000000
_READ_ONLY, _NO_SETUID, _NO_DEVICES, _NO_EXECUTION, _REMOUNT = 1, 2, 4, 8, 32
_BIND, _RECURSIVE, _PRIVATE, _FOLLOW_HOST = 1 << 12, 1 << 14, 1 << 18, 1 << 19
_CAP_SYS_PTRACE, _CAP_SYS_ADMIN = 19, 21
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_UNREACHABLE = (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.EACCES, errno.ESTALE, errno.ENOTCONN)

_libc = ctypes.CDLL(None, use_errno=True)


def enter(landlock: bool, namespaces: bool, folder: str, files: str) -> None:
    """From now on, write only in `folder` and in shared memory, and reach no server. `files` stays readable."""
    if namespaces:
        _enter_namespaces()
        # A mount that the host makes later would arrive writable, which only Landlock makes harmless.
        _mount(None, "/", _RECURSIVE | (_FOLLOW_HOST if landlock else _PRIVATE))
        _replace_shared_memory(folder, files)
        if not landlock:
            _make_read_only(folder)
    _prctl("no_new_privs", _PR_SET_NO_NEW_PRIVS, 1)
    own_sockets_only = landlock and _restrict_by_landlock(folder)
    _forbid_sockets(except_local=own_sockets_only)


def _checked(call: str, result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}")
    return result


def _prctl(name: str, option: int, first: int, second: int = 0) -> None:
    _checked(name, _libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def _mount(source: str | None, target: str, flags: int, kind: bytes | None = None) -> None:
    result = _libc.mount(source and os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None)
    _checked(f"mount {target}", result)


def _enter_namespaces() -> None:
    # Root does without a user namespace if it can, since in one it could no longer read other users' files.
    if _libc.unshare(_NEW_MOUNTS | _NEW_IPC) == 0:
        return
    user, group = os.geteuid(), os.getegid()
    _checked("unshare", _libc.unshare(_NEW_USERS | _NEW_MOUNTS | _NEW_IPC))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "wb", 0) as stream:
            stream.write(text.encode())


def _replace_shared_memory(*needed: str) -> None:
    """Give the process an empty /dev/shm, which vanishes with it. Scratch folders that lie there stay in view."""
    real = os.path.realpath(SHARED_MEMORY)
    hidden = {path: os.open(path, os.O_PATH) for path in needed if path.startswith(f"{real}/")}
    if os.path.isdir(real):
        _mount("tmpfs", real, _NO_SETUID | _NO_DEVICES, b"tmpfs")
    for path, descriptor in hidden.items():
        os.makedirs(path)
        _mount(f"/proc/self/fd/{descriptor}", path, _BIND)
        if path != needed[0]:
            _remount_read_only(path, _mounts()[path])


def _mounts() -> dict[str, list[bytes]]:
    """Each mount point's options. Of two mounts on one point, the later hides the earlier."""
    with open("/proc/self/mountinfo", "rb") as stream:
        rows = [line.split(b" ") for line in stream]
    return {os.fsdecode(row[4].decode("unicode_escape").encode("latin-1")): row[5].split(b",") for row in rows}


def _remount_read_only(point: str, options: list[bytes]) -> None:
    """A device can be written even on a read-only mount, so devices are turned off too."""
    kept = _NO_EXECUTION if b"noexec" in options else 0
    _mount(None, point, _REMOUNT | _BIND | _READ_ONLY | _NO_SETUID | _NO_DEVICES | kept)


def _make_read_only(folder: str) -> None:
    """One mount at a time, because the kernels that lack Landlock also lack the call that does them all."""
    writable = (folder, *_HARMLESS_DEVICES)
    for path in writable:
        _mount(path, path, _BIND)
    for point, options in _mounts().items():
        if point not in (*writable, os.path.realpath(SHARED_MEMORY)):
            try:
                _remount_read_only(point, options)
            except OSError as error:
                if error.errno not in _UNREACHABLE:  # what this process cannot reach, the program cannot either
                    raise
    # Or root's program could mount again, or reach the host's mounts through another process's entry in /proc.
    for capability in (_CAP_SYS_ADMIN, _CAP_SYS_PTRACE):
        _prctl("dropping a capability", _PR_CAPBSET_DROP, capability)


def _restrict_by_landlock(folder: str) -> bool:
    """Returns whether this version also keeps the process from every local socket but its own."""
    version = _checked("Landlock", _libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1))
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0)
    handled = on_folders | (_REACH_SOCKET_FILE if version >= 9 else 0)
    attributes = struct.pack("=QQQ", handled, 0, _SCOPE_SOCKETS_AND_SIGNALS if version >= 6 else 0)
    ruleset = _checked("Landlock", _libc.syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0))
    for path, allowed in ((folder, handled), (SHARED_MEMORY, on_folders), (os.devnull, on_files)):
        if os.access(path, os.F_OK):
            rule = struct.pack("=Qi", allowed, os.open(path, os.O_PATH))
            _checked("Landlock", _libc.syscall(_ADD_RULE, ruleset, 1, rule, 0))
    _checked("Landlock", _libc.syscall(_RESTRICT_SELF, ruleset, 0))
    return bool(handled & _REACH_SOCKET_FILE)


def _forbid_sockets(except_local: bool) -> None:
    """A network namespace would not do: a program could still reach its database through a socket file."""
    architecture, socket, ring = SOCKET_CALLS[os.uname().machine]
    load, jump_if_equal, finish, local = 0x20, 0x15, 0x06, 1
    allow, refuse = 0x7FFF0000, 0x00050000 | errno.EACCES
    steps = [  # each is (operation, steps to skip if true, steps to skip if false, operand)
        (load, 0, 0, 4),
        (jump_if_equal, 0, 6, architecture),
        (load, 0, 0, 0),
        (jump_if_equal, 4, 0, ring),
        (jump_if_equal, 0, 2, socket),
        (load, 0, 0, 16),
        (jump_if_equal, 0 if except_local else 1, 1, local),
        (finish, 0, 0, allow),
        (finish, 0, 0, refuse),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _prctl("seccomp", _PR_SET_SECCOMP, 2, ctypes.addressof(program))
