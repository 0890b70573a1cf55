"""A replay changes no file outside its folder and reaches no server, under every kind of confinement."""

import json
import secrets
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from airflow_amr.model import errors
from airflow_amr.model.errors import ProgramError, UsageError
from tests.bench import REPOSITORY
from tests.replay.systems import CONFINING, NEITHER, landlock_version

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
    "device": "open('/dev/full', 'w')",
    "through-another-process": "open(f'/proc/{os.getppid()}/root{kept}', 'a')",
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


@contextmanager
def auditor_on(system):
    """A function that has a process on that system replay a command, with the side files in `folder`/files."""
    command = [sys.executable, "-m", "tests.replay.replaying"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=REPOSITORY, preexec_fn=system, **pipes) as process:

        def run(folder, command):
            print(json.dumps([str(folder), command]), file=process.stdin, flush=True)
            outcome, text = json.loads(process.stdout.readline())
            if outcome != "printed":
                raise getattr(errors, outcome)(text)
            return text

        yield run


@pytest.fixture(scope="module", params=CONFINING)
def system(request):
    return request.param


@pytest.fixture(scope="module")
def auditor(system):
    with auditor_on(CONFINING[system]) as run:
        yield run


@pytest.fixture
def kept(tmp_path):
    for name in ("outside", "files"):
        (tmp_path / name).mkdir()
    (tmp_path / "files/side.txt").write_text("")
    (tmp_path / "outside/kept").write_text("kept\n")
    return tmp_path / "outside/kept"


@pytest.fixture
def replay(auditor, tmp_path, kept):
    def run(code):
        prelude = f"import os, shutil, socket\noutside, kept = '{kept.parent}', '{kept}'\n"
        (tmp_path / "files/script.py").write_text(prelude + code)
        return auditor(tmp_path, f"{sys.executable} script.py")

    return run


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_outside_changes(replay, kept, change):
    with pytest.raises(ProgramError, match=r"Permission|Read-only|cross-device|unable to open"):
        replay(CHANGES[change])
    assert {path.name: path.read_text() for path in kept.parent.iterdir()} == {"kept": "kept\n"}


def test_a_shell_cannot_append_to_an_outside_file(auditor, system, tmp_path, kept):
    refusal = "Read-only file system" if system.startswith("namespaces") else "Permission denied"
    with pytest.raises(ProgramError, match=refusal):
        auditor(tmp_path, f"sh -c 'echo more >> {kept}'")
    assert kept.read_text() == "kept\n"


def test_nothing_runs_where_nothing_confines_it(tmp_path, kept):
    said = r"neither Landlock \(.*not implemented\) nor user namespaces \(.*not permitted\)"
    with auditor_on(NEITHER) as run, pytest.raises(UsageError, match=f"{said}.*use `--replay unconfined`"):
        run(tmp_path, f"sh -c 'echo more >> {kept}'")
    assert kept.read_text() == "kept\n"


@pytest.mark.parametrize("place", ["port", "file", "abstract"])
@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_no_server_is_reached(replay, place, kind):
    family = "AF_INET" if place == "port" else "AF_UNIX"
    # A socket's path must be short, which pytest's folders are not.
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(getattr(socket, family), getattr(socket, kind)) as server,
    ):
        server.bind({"port": ("127.0.0.1", 0), "file": f"{folder}/socket", "abstract": f"\0{folder}"}[place])
        server.setblocking(False)
        if kind == "SOCK_STREAM":
            server.listen()
        action = "connect(" if kind == "SOCK_STREAM" else "sendto(b'row', "
        with pytest.raises(ProgramError, match="PermissionError"):
            replay(f"socket.socket(socket.{family}, socket.{kind}).{action}{server.getsockname()!r})")
        with pytest.raises(BlockingIOError):
            server.accept() if kind == "SOCK_STREAM" else server.recv(9)


def test_reading_anywhere_and_writing_at_home_are_allowed(replay):
    assert replay(HARMLESS) == "kept\n"


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("rates.db", "'rates.db'"),
        ("rates.db", "os.path.dirname(os.path.realpath(__file__)) + '/rates.db'"),
        ("archive/data/rates.db", "'archive/data/rates.db'"),
    ],
    ids=["by-name", "beside-the-script", "in-an-archive"],
)
def test_a_shipped_sqlite_file_can_be_read(replay, tmp_path, journal, name, found):
    path = tmp_path / "files" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"pragma journal_mode={journal}; create table rates as select 7")
    path.chmod(0o555)
    assert replay(f"import sqlite3; print(*sqlite3.connect({found}).execute('select * from rates'))") == "(7,)\n"
    assert list(path.parent.glob("rates.db*")) == [path]


def test_processes_share_memory_and_semaphores(replay):
    program = """
import concurrent.futures, multiprocessing, multiprocessing.shared_memory
memory = multiprocessing.shared_memory.SharedMemory(create=True, size=1)
def fill(value):
    memory.buf[0] = value
with multiprocessing.Pool(2) as pool, concurrent.futures.ProcessPoolExecutor(2) as executor:
    pool.map(fill, [7])
    print(memory.buf[0], *executor.map(abs, [-1, -2]))
memory.unlink()
"""
    assert replay(program) == "7 1 2\n"


def test_processes_reach_each_others_sockets_where_landlock_can_tell_those_from_a_servers(auditor, system):
    with tempfile.TemporaryDirectory() as name:  # a socket's path must be short
        Path(name, "files").mkdir()
        command = f"{sys.executable} -c 'import multiprocessing; print(multiprocessing.Manager().list([7]))'"
        if landlock_version() >= 9 and not system.startswith("namespaces"):
            assert auditor(name, command) == "[7]\n"
        else:
            with pytest.raises(ProgramError, match="PermissionError"):
                auditor(name, command)


def test_shared_memory_is_private_where_there_are_namespaces(replay, system):
    left = Path("/dev/shm", f"amr-test-{secrets.token_hex(8)}")
    try:
        replay(f"open('{left}', 'w')")
        assert left.exists() == (system == "landlock")
    finally:
        left.unlink(missing_ok=True)


def test_scratch_folders_may_lie_in_shared_memory(auditor, system):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        side = Path(name, "files/side.txt")
        side.parent.mkdir()
        side.write_text("side\n")
        assert auditor(name, "sh -c 'cp side.txt copy; cat copy; echo more >> side.txt; true'") == "side\n"
        assert side.read_text() == ("side\nmore\n" if system == "landlock" else "side\n")


def test_a_daemon_ends_with_its_replay(auditor, tmp_path, kept):
    (tmp_path / "files/run.sh").write_text("(env -i setsid sleep 600 >/dev/null 2>&1 & echo $!)")
    assert not psutil.pid_exists(int(auditor(tmp_path, "sh run.sh")))
