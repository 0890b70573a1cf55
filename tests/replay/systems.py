"""Systems that lack Landlock, namespaces or both, made by having the kernel refuse those calls to a process."""

import ctypes
import errno
import os
import platform
import struct

_LANDLOCK, _UNSHARE = 444, {"x86_64": 272, "aarch64": 97}[platform.machine()]
_NEW_USERS = 0x10000000
_libc = ctypes.CDLL(None, use_errno=True)


def landlock_version():
    return _libc.syscall(_LANDLOCK, None, ctypes.c_size_t(0), 1)


def _prctl(option, first, second=0):
    assert _libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))) == 0


def _refuse(call, number):
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, call), (0x06, 0, 0, 0x50000 | number), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _prctl(38, 1)
    _prctl(22, 2, ctypes.addressof(program))


def _without_landlock():
    _refuse(_LANDLOCK, errno.ENOSYS)


def _without_namespaces():
    """As in a container with Docker's default profile."""
    _refuse(_UNSHARE, errno.EPERM)


def _without_privileges():
    """Become user 1000 of a new user namespace: after exec it has no capabilities, and still owns the test's files."""
    user, group = os.geteuid(), os.getegid()
    assert _libc.unshare(_NEW_USERS) == 0
    for name, text in (("setgroups", "deny"), ("uid_map", f"1000 {user} 1"), ("gid_map", f"1000 {group} 1")):
        descriptor = os.open(f"/proc/self/{name}", os.O_WRONLY)
        os.write(descriptor, text.encode())
        os.close(descriptor)


def _system(*steps):
    return lambda: [step() for step in steps]


# Each is a preexec_fn for subprocess.
CONFINING = {
    "both": _system(),
    "both-unprivileged": _system(_without_privileges),
    "landlock": _system(_without_namespaces),
    "namespaces": _system(_without_landlock),
    "namespaces-unprivileged": _system(_without_privileges, _without_landlock),
}
NEITHER = _system(_without_landlock, _without_namespaces)
