"""Notes how much a Python program has printed each time that it reads a line, and changes nothing that it prints.

Python imports this at start-up, in the user's own interpreter, so it uses only the standard library and old syntax. The
program keeps its real stdout, with the same buffering and errors. What it has printed is what the text layer has passed
down, which a hook counts, plus what that layer still holds, which is read from the object's memory: Python offers no
cheap way to ask. The marks (see runtime/marks.py) are only a claim. Where they are wrong or missing, a replay finds
out, and the task gets one wide span.
"""

import os
import sys

BLOCK_LINES = 16384


def hide():
    """Leave the path and environment as they would have been, and run the sitecustomize that this one shadows."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    rest = os.pathsep.join(entry for entry in os.environ.pop("PYTHONPATH").split(os.pathsep) if entry != here)
    if rest:
        os.environ["PYTHONPATH"] = rest
    this = sys.modules.pop(__name__)
    sys.modules["_amr_shim"] = this
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = this


class RandomSeeder:
    """Seeds `random` when the program imports it."""

    def __init__(self, seed):
        self.seed = seed

    def find_spec(self, name, path=None, target=None):
        if name != "random":
            return None
        sys.meta_path.remove(self)
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_seed(module):
            execute(module)
            if hasattr(module, "SystemRandom"):  # and is not a file of the user's with that name
                module.seed(self.seed)

        spec.loader.exec_module = execute_and_seed
        return spec


def seed_random(seed):
    if sys.version_info[0] < 3 or "random" in sys.modules:
        __import__("random").seed(seed)
    else:
        sys.meta_path.insert(0, RandomSeeder(seed))


def find_held_count(io, c_int32):
    """The offset in a TextIOWrapper at which it counts the bytes that it holds back, found by experiment."""
    probe = io.TextIOWrapper(io.BytesIO(), "ascii")
    offsets = range(0, io.TextIOWrapper.__basicsize__ - 3, 4)
    for text, held in (("a" * 37, 37), ("b" * 64, 101)):
        probe.write(text)
        offsets = [offset for offset in offsets if c_int32.from_address(id(probe) + offset).value == held]
    return offsets[0] if len(offsets) == 1 else None


def capture(marks):
    import atexit
    import io
    from _ctypes import _SimpleCData  # all of ctypes would add a quarter to the interpreter's start
    from itertools import chain, compress, islice, repeat

    c_int32 = type("c_int32", (_SimpleCData,), {"_type_": "i"})
    offset = find_held_count(io, c_int32) if sys.implementation.name == "cpython" else None
    if offset is None:
        return
    noted = io.BytesIO()  # which, unlike a file, takes no lock
    text_wrapper, stdout_buffer, note = io.TextIOWrapper, sys.stdout.buffer, noted.write

    def save():
        if not marks.closed:
            marks.write(noted.getvalue())
        noted.seek(0)
        noted.truncate()

    def held_count(stream):
        if not isinstance(stream, text_wrapper):
            return c_int32(0)
        count = c_int32.from_address(id(stream) + offset)
        count.keep_alive = stream
        return count

    original, watched = sys.stdout, [sys.stdout, held_count(sys.stdout)]

    def held():
        if sys.stdout is not watched[0]:
            # Keeping a replaced stream alive would put off the flush that its last reference's end brings.
            stream = sys.stdout if isinstance(sys.stdout, text_wrapper) else original
            watched[:] = [sys.stdout, held_count(stream)]
        return watched[1]

    def count_written(size):
        if size:
            note_one(c_int32(-size))
        return size

    def note_one(number):
        note(number)
        if noted.tell() > 4 * BLOCK_LINES:
            save()

    buffer_write, os_write = stdout_buffer.write, os.write
    stdout_buffer.write = lambda data: count_written(buffer_write(data))
    os.write = lambda fd, data: count_written(os_write(fd, data)) if fd == 1 else os_write(fd, data)

    def mark():
        if not marks.closed:
            note_one(held())

    def blocks(real):
        """No Python code runs for a line: each one makes `note` copy the count's current bytes."""
        ended = []

        def end():
            ended.append(mark())
            return
            yield

        lines = chain(compress(real, map(note, repeat(held()))), end())
        while not ended:
            yield islice(lines, BLOCK_LINES)
            save()

    def watch(real, base):
        """A stand-in of the same class that marks each line read and leaves everything else to `real`."""

        class Watched(base):
            def __getattribute__(self, name):
                own = name in Watched.__dict__ and name not in ("__dict__", "__doc__", "__module__")
                return base.__getattribute__(self, name) if own else getattr(real, name)

            def __setattr__(self, name, value):
                setattr(real, name, value)

            def __repr__(self):
                return repr(real)

            def __iter__(self):
                return chain.from_iterable(blocks(real))

            def __next__(self):
                try:
                    return next(real)
                finally:
                    mark()

            def readline(self, *size):
                line = real.readline(*size)
                mark()
                return line

            def __del__(self):
                pass

        return Watched, Watched.__new__(Watched)

    real_text, real_buffer = sys.stdin, sys.stdin.buffer
    buffer_class, watched_buffer = watch(real_buffer, io.BufferedReader)
    text_class, watched_text = watch(real_text, text_wrapper)
    at_line_start = [True]

    def read1(self, size=-1):
        """A text layer that the program puts on top reads through here. Handing it one line at a time shows when."""
        piece = real_buffer.readline(size)
        if at_line_start[0]:
            mark()
        at_line_start[0] = piece.endswith(b"\n")
        return piece

    def detach(self):
        real_text.detach()
        return watched_buffer

    buffer_class.read1, text_class.buffer, text_class.detach = read1, watched_buffer, detach
    sys.stdin = sys.__stdin__ = watched_text

    def finish():
        mark()
        save()
        marks.close()
        del watched[:], stdout_buffer.write

    atexit.register(finish)  # registered first, so it runs after the program's own


def start():
    seed, path = (os.environ.pop("AMR_SHIM_" + name) for name in ("SEED", "MARKS"))
    hide()
    seed_random(int(seed))
    marks = open(path, "wb", 1 << 16) if path else None  # left empty, it tells the runtime that the shim could not mark
    if marks and sys.version_info >= (3, 6):
        loaded = set(sys.modules)
        try:
            capture(marks)
        except ImportError:  # built without ctypes
            pass
        for name in set(sys.modules) - loaded - {"atexit", "itertools", "_ctypes"}:
            del sys.modules[name]  # or they would hide the program's own modules of the same names


start()
