"""The shim changes nothing that a script prints. To try other interpreters, list them in SHIM_TEST_PYTHONS."""

import os
import subprocess
import sys
from itertools import accumulate

import pytest

from airflow_amr.model.errors import ProgramError
from tests.runtime.program.stages import VARIABLES, run_program

# Longer than Python's buffers, with a line that is too.
LINES = [" ".join(["wörd", str(number), "x" * 30][: number % 4]) for number in range(1500)] + ["long" * 5000, "a b"]
DATA = "".join(f"{line}\n" for line in LINES).encode()
EXACT = list(accumulate((len(line.split()) for line in LINES), initial=0))

PRELUDE = """
import io, os, sys
def emit(line, write=None):
    for word in line.split():
        write(word) if write else print(word)
def write_bytes(word):
    sys.stdout.buffer.write(word + b"\\n")
"""
LOOP = "for line in sys.stdin: emit(line)"
LINE_AT_A_TIME = {
    "iteration": LOOP,
    "readline": "for line in iter(sys.stdin.readline, ''): emit(line)",
    "next-then-iteration": f"emit(next(sys.stdin)); emit(sys.stdin.readline())\n{LOOP}",
    "two-loops": f"for _, line in zip(range(9), sys.stdin): emit(line)\n{LOOP}",
    "input": "try:\n    while True: emit(input())\nexcept EOFError: pass",
    "fileinput": "import fileinput\nfor line in fileinput.input(): emit(line)",
    "csv": "import csv\nout = csv.writer(sys.stdout)\n"
    "for row in csv.reader(sys.stdin): emit(''.join(row), lambda word: out.writerow([word]))",
    "buffer": "for line in sys.stdin.buffer: emit(line, write_bytes)",
    "buffer-readline": "for line in iter(sys.stdin.buffer.readline, b''): emit(line, write_bytes)",
    "rewrapped-stdin": "for line in io.TextIOWrapper(sys.stdin.buffer, encoding='utf-8'): emit(line)",
    "rewrapped-stdout": f"sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='latin-1')\n{LOOP}",
    "detached": "sys.stdin = io.TextIOWrapper(sys.stdin.detach(), 'latin-1')\n"
    f"sys.stdout = io.TextIOWrapper(sys.stdout.detach(), 'utf-8')\n{LOOP}",
    "codecs-writer": f"import codecs\nsys.stdout = codecs.getwriter('utf-8')(sys.stdout.buffer)\n{LOOP}",
    "reconfigure": "if sys.version_info >= (3, 7):\n"
    f"    sys.stdin.reconfigure(encoding='ascii', errors='replace'); sys.stdout.reconfigure(newline='\\r\\n')\n{LOOP}",
    "with": "with sys.stdin as lines, sys.stdout:\n    for line in lines: emit(line)",
    "os-write": "for line in sys.stdin: emit(line, lambda word: os.write(1, word.encode() + b'\\n'))",
    "flushing": "for line in sys.stdin: emit(line); sys.stdout.flush()",
    "sys-exit": f"{LOOP}\nsys.exit(0)",
    "silent-atexit": f"import atexit\natexit.register(sys.stderr.write, 'done')\n{LOOP}",
    "local-imports": "import ctypes, helper\nfor line in sys.stdin: emit(line, lambda word: print(word, helper.NAME))",
    "thread": f"import threading\ndef work():\n    {LOOP}\nthreading.Thread(target=work).start()",
}
ONE_SPAN = {
    "read": "emit(sys.stdin.read())",
    "readlines": "for line in sys.stdin.readlines(): emit(line)",
    "list": "for line in list(sys.stdin): emit(line)",
    "buffer-read": "emit(sys.stdin.buffer.read(), write_bytes)",
    "descriptor": "for line in open(0): emit(line)",
    "reopened-stdout": f"sys.stdout = open(1, 'w', closefd=False)\n{LOOP}",
    "codecs-reader": "import codecs\nfor line in codecs.getreader('utf-8')(sys.stdin.buffer): emit(line)",
    "child-reads": "import subprocess\nsubprocess.check_call(['cat'])",
    "child-writes": f"os.system('echo heading')\n{LOOP}",
    "python-child": "import subprocess\nsubprocess.check_call([sys.executable, '-c', 'print(input())'])",
    "pool": "import multiprocessing\nwith multiprocessing.get_context('fork').Pool(1) as pool:\n"
    "    for line in pool.map(str.upper, sys.stdin): emit(line)",
    "early-exit": "emit(''.join(next(sys.stdin) for _ in range(9)))\nsys.exit()",
    "hard-exit": f"{LOOP}\nsys.stdout.flush(); os._exit(0)",
    "printing-atexit": f"import atexit\natexit.register(print, 'total')\n{LOOP}",
}
SURROUNDINGS = """
print(sys.argv, __name__, sys.path[1:], os.environ.get("PYTHONPATH"), [name for name in os.environ if "SHIM" in name])
for stream in (sys.stdin, sys.stdin.buffer, sys.stdout, sys.stdout.buffer):
    print(stream, stream.__class__, stream.name, stream.mode, stream.fileno(), stream.isatty(), stream.seekable())
    print(stream.readable(), stream.closed, isinstance(stream, io.TextIOWrapper), isinstance(stream, io.BufferedIOBase))
print(sys.stdin.encoding, sys.stdin.errors, sys.stdin is sys.__stdin__, sys.stdout.line_buffering)
print("text"); write_bytes(b"bytes overtake text"); os.write(1, b"and the descriptor overtakes both\\n")
"""


@pytest.fixture(params=os.environ.get("SHIM_TEST_PYTHONS", "").split() or [sys.executable], ids=lambda path: path[-30:])
def python(request):
    return request.param


def with_shim(folder, python, script, *options, data=DATA, **files):
    """Checks that the script prints the same without it."""
    files = {"script.py": PRELUDE + script, "helper.py": "NAME = 'local'"} | {
        f"{name}.py": files[name] for name in files
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    environment = VARIABLES | dict(option.split("=", 1) for option in options) | {"PATH": os.environ["PATH"]}
    plain = subprocess.run([python, "script.py"], input=data, cwd=folder, env=environment, capture_output=True)
    assert (plain.returncode, bool(plain.stdout)) == (0, True), plain.stderr
    ran = run_program(folder, f"{python} script.py", data, *(["-cmdenv", *options] if options else []), files=files)
    assert ran.output == plain.stdout.replace(b"\r\n", b"\n")
    return ran


@pytest.mark.parametrize("style", LINE_AT_A_TIME)
def test_a_line_at_a_time_gives_exact_spans(tmp_path, python, style):
    assert with_shim(tmp_path, python, LINE_AT_A_TIME[style]).bounds == EXACT


@pytest.mark.parametrize("style", ONE_SPAN)
def test_any_other_style_gives_one_span(tmp_path, python, style):
    assert with_shim(tmp_path, python, ONE_SPAN[style]).bounds is None


@pytest.mark.parametrize("style", ["iteration", "readline"])
def test_more_marks_than_are_held_in_memory(tmp_path, python, style):
    assert with_shim(tmp_path, python, LINE_AT_A_TIME[style], data=b"a\n" * 40_000).bounds == list(range(40_001))


def test_iteration_goes_on_after_an_error_that_the_script_catches(tmp_path, python):
    script = "it = iter(sys.stdin)\ntry: next(it)\nexcept ValueError: print(len(list(it)))"
    with_shim(tmp_path, python, script, "PYTHONIOENCODING=utf-8:strict", data=b"\xff\n" + b"a\n" * 9000)


def test_unbuffered_output(tmp_path, python):
    assert with_shim(tmp_path, python, LOOP, "PYTHONUNBUFFERED=1").bounds == EXACT


def test_a_script_sees_its_usual_surroundings(tmp_path, python):
    assert b"__main__" in with_shim(tmp_path, python, SURROUNDINGS).output


def test_bytes_that_are_not_utf8_pass_through(tmp_path, python):
    ran = with_shim(tmp_path, python, LOOP, "PYTHONIOENCODING=utf-8:surrogateescape", data=b"\xff\xfe a\0\n\xe9\n")
    assert (ran.output, ran.bounds) == (b"\xff\xfe\na\0\n\xe9\n", [0, 2, 3])


def test_the_users_own_sitecustomize_and_path_still_count(tmp_path, python):
    own = {"sitecustomize": "print('customized')"}
    ran = with_shim(tmp_path, python, "print(os.environ['PYTHONPATH'])", f"PYTHONPATH={tmp_path}:/more", **own)
    assert ran.output.startswith(b"customized\n")


def test_local_modules_may_have_the_names_of_those_that_the_shim_imports(tmp_path, python):
    own = dict.fromkeys(("ctypes", "struct", "random"), "NAME = 'mine'")
    ran = with_shim(
        tmp_path, python, "import ctypes, struct, random; print(ctypes.NAME, struct.NAME, random.NAME)", **own
    )
    assert ran.output == b"mine mine mine\n"


def test_a_wrapper_that_adds_to_the_path_keeps_its_entry(tmp_path, python):
    files = {"python3": f'#!/bin/sh\nPYTHONPATH=/first:$PYTHONPATH exec {python} "$@"'}
    files["script.py"] = "import os; print(os.environ['PYTHONPATH'])"
    assert run_program(tmp_path, "python3 script.py", b"", files=files).output == b"/first\n"


@pytest.mark.parametrize("command", ["script.py", "env A=1 {} -u script.py", "{} -m script"])
def test_ways_of_starting_a_script(tmp_path, python, command):
    files = {"script.py": f"#!{python}{PRELUDE}{LOOP}"}
    assert run_program(tmp_path, command.format(python), DATA, files=files).bounds == EXACT


def test_an_isolated_interpreter_runs_without_the_shim(tmp_path, python):
    ran = run_program(tmp_path, f"{python} -I script.py", b"a b\n", files={"script.py": PRELUDE + LOOP})
    assert (ran.output, ran.bounds) == (b"a\nb\n", None)


def test_random_is_seeded_by_the_job_unless_the_script_seeds_it(tmp_path, python):
    def drawn(seed, setup="pass"):
        return run_program(
            tmp_path, f"{python} -c 'import random; {setup}; print(random.random())'", b"", seed=seed
        ).output

    assert drawn(1) == drawn(1) != drawn(2)
    assert drawn(1, "random.seed(7)") == drawn(2, "random.seed(7)") == b"0.32383276483316237\n"


def test_an_exception_fails_the_program_as_it_would(tmp_path, python):
    with pytest.raises(ProgramError, match=r"(?s)exited with code 1.*UnicodeDecodeError"):
        options = ("-cmdenv", "PYTHONIOENCODING=utf-8:strict")
        run_program(tmp_path, f"{python} script.py", b"\xff\n", *options, files={"script.py": PRELUDE + LOOP})
