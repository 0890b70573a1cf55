"""A replay changes no file outside its folder and reaches no server, whether the system or the shim sees to it."""

import socket
import sys
import tempfile
from pathlib import Path

import pytest

from airflow_amr.model.errors import ProgramError
from airflow_amr.replay import confine
from tests.runtime.stages import run_program

CHANGES = {
    "overwrite": "open(kept, 'w')",
    "append": "open(kept, 'a').write('more')",
    "truncate": "os.truncate(kept, 0)",
    "truncate-on-opening": "os.open(kept, os.O_RDONLY | os.O_TRUNC)",
    "create": "open(outside + '/new', 'x')",
    "remove": "os.remove(kept)",
    "remove-tree": "shutil.rmtree(outside)",
    "make-folder": "os.mkdir(outside + '/new')",
    "move-in": "os.rename(kept, 'here')",
    "move-out": "open('here', 'w').close(); os.replace('here', kept)",
    "through-a-link": "os.symlink(kept, 'link'); open('link', 'w')",
    "through-a-hard-link": "os.link(kept, 'link'); open('link', 'w')",
    "side-file": "os.chmod('side.txt', 0o644); open('side.txt', 'w')",
    "database": "import sqlite3; sqlite3.connect(outside + '/db').execute('create table t (a)')",
    "child": "import subprocess; subprocess.run(['rm', kept], check=True)",
}
HARMLESS = """
import tempfile
with tempfile.TemporaryDirectory() as folder:
    shutil.copy(kept, folder + "/copy")
    shutil.move(folder + "/copy", "here")
    shutil.copy("side.txt", folder)
open(os.devnull, "w").write("nothing")
open("/dev/stdout", "w").write(open("here").read())
"""


@pytest.fixture(params=["system", "shim"])
def replay(request, tmp_path):
    if request.param == "system" and not confine.can_confine():
        pytest.skip("needs Landlock")
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/kept").write_text("kept\n")

    def spawn(argv, cwd, **options):
        return confine.spawn_confined(cwd.parent, argv, cwd=cwd, **options)

    def run(code):
        prelude = f"import os, shutil, socket\noutside = '{tmp_path}/outside'\nkept = outside + '/kept'\n"
        files = {"script.py": prelude + code, "side.txt": ""}
        return run_program(tmp_path, f"{sys.executable} script.py", b"", files=files, **how)

    how = {"spawn": spawn} if request.param == "system" else {"guarded": True}
    return run


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_outside_changes(replay, tmp_path, change):
    with pytest.raises(ProgramError, match=r"Permission|cross-device|unable to open"):
        replay(CHANGES[change])
    assert {path.name: path.read_text() for path in (tmp_path / "outside").iterdir()} == {"kept": "kept\n"}


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_no_server_is_reached(replay, family, kind):
    # A socket's path must be short, which pytest's folders are not.
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(getattr(socket, family), getattr(socket, kind)) as server,
    ):
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else str(Path(folder, "socket")))
        server.setblocking(False)
        if kind == "SOCK_STREAM":
            server.listen()
        action = "connect(" if kind == "SOCK_STREAM" else "sendto(b'row', "
        with pytest.raises(ProgramError, match="PermissionError"):
            replay(f"socket.socket(socket.{family}, socket.{kind}).{action}{server.getsockname()!r})")
        with pytest.raises(BlockingIOError):
            server.accept() if kind == "SOCK_STREAM" else server.recv(9)


def test_reading_anywhere_and_writing_at_home_are_allowed(replay):
    assert replay(HARMLESS).output == b"kept\n"


def test_the_auditor_itself_stays_free(replay, tmp_path):
    replay("pass")
    assert (tmp_path / "outside/new").write_text("free") == 4
