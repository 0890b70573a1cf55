"""The snapshot of a job's programs and side files, and the checks that they can run."""

import errno
import gzip
import io
import itertools
import os
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import OWN_PYTHON, SCRIPT_SUFFIXES, Request, SideFile
from airflow_amr.model.value import ROLES
from airflow_amr.storage.filesystems import Storage, is_local

_Member: TypeAlias = tuple[tarfile.TarInfo, IO[bytes] | None]

_MAX_BUNDLE_BYTES = 32 << 30
_LONGEST_PATH = 4096
_ZIP_SUFFIXES = (".zip", ".jar")
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_SCRIPT_OPTIONS = ("-u", "-B", "-O", "-w", "-f")


def write_bundle(storage: Storage, request: Request, stream: IO[bytes]) -> None:
    """One tar whose top-level names are the working directory's. The same content always gives the same bytes."""
    with tarfile.open(fileobj=stream, mode="w|", format=tarfile.PAX_FORMAT) as bundle:
        for file in sorted(request.side_files, key=lambda file: file.link):
            try:
                for member, content in _refusing_escapes(file, _members(storage, file)):
                    if bundle.offset + member.size > _MAX_BUNDLE_BYTES:
                        raise UsageError(
                            f"With {file.url}, the side files unpack to more than the limit of "
                            f"{_MAX_BUNDLE_BYTES >> 30} GiB. Install what is that large on the workers instead."
                        )
                    bundle.addfile(member, content)
            except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UsageError(
                    f"The archive {file.url} is truncated or damaged ({str(error).splitlines()[0]}). Build it again."
                ) from error
            except OSError as error:
                if not isinstance(error, FileNotFoundError | PermissionError) and error.errno != errno.ELOOP:
                    raise
                raise UsageError(f"Cannot read the side file {file.url}: {error}. Check its path.") from error


def check_programs(storage: Storage, request: Request, search_path: str | None) -> None:
    """Refuse a job whose programs cannot start. `search_path` is the workers' PATH, or None if that is unknown."""
    for file in request.side_files:
        if file.content is None and not storage.exists(file.url):
            raise UsageError(f"{file.url} is to be shipped with the job, but does not exist. Check its path.")
    recipe = request.recipe
    search_path = search_path and recipe.variables.get("PATH", search_path)
    for stage in recipe.stages:
        argv = recipe.program(stage).argv
        if argv and argv[0] != OWN_PYTHON:
            _check_command(storage, f"The {ROLES[stage]}'s command", argv, request, search_path)


def _check_command(
    storage: Storage, subject: str, argv: tuple[str, ...], request: Request, search_path: str | None
) -> None:
    program = argv[0]
    if file := _shipped(program, request):
        _check_shebang(storage, file, program)
    elif "/" in program.lstrip("/") and not program.startswith("/"):
        raise UsageError(_not_shipped(subject, program))
    elif search_path is not None and not shutil.which(program, path=search_path):
        if program.endswith(SCRIPT_SUFFIXES):
            raise UsageError(_not_shipped(subject, program))
        raise UsageError(
            f"{subject} runs {program}, which is neither a side file nor a program on the workers' PATH. "
            "Install it, or ship it with `-files`."
        )
    script = next((word for word in argv[1:] if word not in _SCRIPT_OPTIONS), "")
    is_interpreter = posixpath.basename(program).startswith(
        ("python", "pypy", "perl", "ruby", "sh", "bash", "awk", "gawk", "mawk", "Rscript", "node", "php")
    )
    if is_interpreter and script.endswith(SCRIPT_SUFFIXES) and not _shipped(script, request):
        is_missing_here = search_path is not None and not Path(script).exists()
        if is_missing_here or not script.startswith("/"):
            raise UsageError(_not_shipped(subject, script))


def _not_shipped(subject: str, path: str) -> str:
    return (
        f"{subject} runs {path}, which is not among the files shipped with the job. "
        f"Ship it with `-files`, and name it in the command as {posixpath.basename(path)}."
    )


def _shipped(path: str, request: Request) -> SideFile | None:
    link = posixpath.normpath(path).partition("/")[0]
    return next((file for file in request.side_files if file.link == link), None)


def _check_shebang(storage: Storage, file: SideFile, program: str) -> None:
    url = file.url + posixpath.normpath(program).removeprefix(file.link)
    if file.unpack or file.content is not None:
        return
    filesystem, path = storage.locate(url)
    if not filesystem.isfile(path):
        raise UsageError(f"The program {url} is not a file. Check its path.")
    with storage.open_read(url) as stream:
        first_line = stream.read(256).partition(b"\n")[0]
    if first_line.startswith(b"#!") and b"\r" in first_line:
        raise UsageError(
            f"The #! line of {url} ends in a carriage return (CR), so the system cannot find its interpreter. "
            "Save the script with Unix line ends, for example with dos2unix."
        )
    if first_line.startswith(b"\xef\xbb\xbf#!"):
        raise UsageError(f"{url} has a byte order mark (BOM) before its #! line. Save it as UTF-8 without one.")
    if not first_line.startswith(b"#!") and url.endswith((".py", ".pl", ".rb")):
        raise UsageError(
            f"{url} has no #! line, so it would be run as a shell script. Add one, or name its interpreter in the "
            "command, as in `python3 mapper.py`."
        )


def _members(storage: Storage, file: SideFile) -> Iterator[_Member]:
    if file.content is not None:
        yield _entry(file.link, size=len(file.content)), io.BytesIO(file.content)
    elif file.unpack and file.url.lower().endswith(_ZIP_SUFFIXES + _TAR_SUFFIXES):
        yield _entry(file.link, tarfile.DIRTYPE), None
        with storage.open_read(file.url) as stream:
            yield from (_zip_members if file.url.lower().endswith(_ZIP_SUFFIXES) else _tar_members)(file, stream)
    else:
        yield from _tree_members(storage, file.url, file.link)


def _tree_members(storage: Storage, url: str, name: str) -> Iterator[_Member]:
    filesystem, path = storage.locate(url)
    if filesystem.isdir(path):
        yield _entry(name, tarfile.DIRTYPE), None
        # Bytecode changes without its source, and with every file's time at 0 it could be mistaken for current.
        for child in storage.list_names(url):
            if child != "__pycache__":
                yield from _tree_members(storage, f"{url}/{child}", f"{name}/{child}")
        return
    if is_local(url) and Path(url).exists() and not Path(url).is_file():
        raise UsageError(f"The side file {url} is a pipe or a device. Save its content in a file.")
    with storage.open_read(url) as stream:
        size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        yield _entry(name, size=size), stream


def _zip_members(file: SideFile, stream: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            name = _inside(file, member.filename)
            if member.is_dir():
                yield _entry(name, tarfile.DIRTYPE), None
            elif stat.S_ISLNK(member.external_attr >> 16):
                with archive.open(member) as content:
                    yield _entry(name, tarfile.SYMTYPE, target=os.fsdecode(content.read(_LONGEST_PATH))), None
            else:
                with archive.open(member) as content:
                    yield _entry(name, size=member.file_size), content


def _tar_members(file: SideFile, stream: IO[bytes]) -> Iterator[_Member]:
    with tarfile.open(fileobj=stream) as archive:
        for member in archive:
            name = _inside(file, member.name)
            if member.isdir():
                yield _entry(name, tarfile.DIRTYPE), None
            elif member.issym():
                yield _entry(name, tarfile.SYMTYPE, target=member.linkname), None
            elif member.islnk():
                yield _entry(name, tarfile.LNKTYPE, target=_inside(file, member.linkname)), None
            elif member.isfile():
                yield _entry(name, size=member.size), archive.extractfile(member)
        # tarfile takes a header that is cut short for the end, and gzip checks its sum only when it is read through.
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise EOFError("it has no end marker")
        while archive.fileobj.read(1 << 20):
            pass


def _inside(file: SideFile, name: str) -> str:
    return posixpath.normpath(f"{file.link}/{name}")


def _refusing_escapes(file: SideFile, members: Iterator[_Member]) -> Iterator[_Member]:
    """A link may point anywhere, as a virtualenv's do, but unpacking must never write through one."""
    links: set[str] = set()
    for member, content in members:
        for name in (member.name, member.linkname) if member.islnk() else (member.name,):
            parts = name.split("/")
            if parts[0] != file.link or not links.isdisjoint(itertools.accumulate(parts, "{}/{}".format)):
                raise UsageError(f"The archive {file.url} holds {name}, which lies outside its folder. Build it again.")
        if member.issym():
            links.add(member.name)
        yield member, content


def _entry(name: str, kind: bytes = tarfile.REGTYPE, *, size: int = 0, target: str = "") -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.type, entry.size, entry.linkname = kind, size, target
    entry.mode = 0o755 if kind == tarfile.DIRTYPE else 0o555
    return entry
