"""The process that forks the children of a ProcessPool, having paid for the imports once.

A child leads a process group for each call. That ends with the call, with the child, when the caller hangs up, or when
the pool closes.
"""

import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import threading
import typing
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

import msgspec

from airflow_amr.engines.pool import Reply, Request
from airflow_amr.model.errors import AmrError, InternalError, OutageError, UsageError
from airflow_amr.storage.filesystems import Storage, naming_full_disk
from airflow_amr.support.memory import reuse_freed_memory


def serve(control: socket.socket, scratch: Path) -> None:
    children: set[int] = set()

    def reap(*_: object) -> None:
        for child in list(children):
            with suppress(ChildProcessError):
                if os.waitpid(child, os.WNOHANG)[0]:
                    children.discard(child)
                    _kill_group(child)

    signal.signal(signal.SIGCHLD, reap)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if child := os.fork():
            children.add(child)
            os.close(descriptors[0])
            reap()
            continue
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            control.close()
            _answer_all(Connection(descriptors[0]), scratch)
        finally:
            os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for child in children:
        os.kill(child, signal.SIGKILL)
        _kill_group(child)
        os.waitpid(child, 0)
    shutil.rmtree(scratch, ignore_errors=True)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _answer_all(caller: Connection, scratch: Path) -> None:
    requests: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                requests.put(caller.recv_bytes())
        _kill_group(os.getpid())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    spawners_group, storage = os.getpgrp(), None
    while True:
        os.setpgid(0, 0)
        request = msgspec.json.decode(requests.get(), type=Request)
        storage = storage or Storage(request.storage)  # a pool serves one slice, so its connections are kept
        reply = _answer(request, storage, scratch)
        os.setpgid(0, spawners_group)
        _kill_group(os.getpid())  # whatever a program left running
        caller.send_bytes(msgspec.json.encode(reply))
        gc.collect()  # which closes its scratch files


def _answer(request: Request, storage: Storage, scratch: Path) -> Reply:
    try:
        module, _, name = request.function.partition(":")
        function = getattr(importlib.import_module(module), name)
        argument = msgspec.json.decode(request.argument, type=next(iter(typing.get_type_hints(function).values())))
        with naming_full_disk(str(scratch)):
            reply = Reply(msgspec.Raw(msgspec.json.encode(function(argument, storage, scratch))))
    except AmrError as error:
        kind = next(each for each in type(error).__mro__ if each.__module__ == AmrError.__module__)
        reply = Reply(error=kind.__name__, message=str(error))
    except PermissionError as error:
        reply = Reply(error=UsageError.__name__, message=str(UsageError.of_denial(error)))
    except (OSError, MemoryError) as error:
        reply = Reply(error=OutageError.__name__, message=str(error) or "out of memory")
    except Exception as error:
        reply = Reply(error=InternalError.__name__, message=str(InternalError.of(error)))
    return reply


if __name__ == "__main__":
    descriptor, folder, *modules = sys.argv[1:]
    gc.disable()
    for preloaded in modules:
        importlib.import_module(preloaded)
    gc.freeze()  # a collection in a child would otherwise touch, and so copy, every page of the libraries
    gc.enable()
    reuse_freed_memory()
    serve(socket.socket(fileno=int(descriptor)), Path(folder))
    os._exit(0)  # an orderly exit of the interpreter would only keep the caller waiting
