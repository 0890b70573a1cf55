"""HDFS through its own protocol, with hdfs-native, and the base class that webhdfs.py shares.

The libraries' own fsspec classes parse each path as a URL, which cuts names at `?`, `#` and `;`. Ours take paths as
they are, and raise nothing but OSError.
"""

import io
import posixpath
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any

from fsspec import AbstractFileSystem
from hdfs_native import AclEntry, Client, FileStatus, FileWriter, WriteOptions

from airflow_amr.storage.hadoop_site import AclsDisabledError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

Info = dict[str, Any]

# The NameNode's answers reach us as text. This is the one place where they become types.
_ERRORS: dict[str, type[OSError]] = {
    "dfs.namenode.acls.enabled": AclsDisabledError,
    "Path is not a file": IsADirectoryError,
    "(is not a directory)": NotADirectoryError,
    "AccessControlException": PermissionError,
    "AuthorizationException": PermissionError,
    "SecurityException": PermissionError,
    "FileNotFoundException": FileNotFoundError,
    "FileAlreadyExistsException": FileExistsError,
    "ParentNotDirectoryException": NotADirectoryError,
}

# Half a minute of retries outlasts a failover. Hadoop's default would say nothing of a dead NameNode for three.
_RETRY_PROPERTIES = {"dfs.client.failover.sleep.max.millis": "2000"}


class Hdfs(AbstractFileSystem):  # type: ignore[misc]
    """Subclasses add `info`, `_list`, `_open`, `mkdir`, `chmod`, `mv`, `rm`, `add_acl` and `_acl_scopes`."""

    root_marker = "/"
    cachable = False
    _user = ""

    def __init__(self, umask: int) -> None:
        super().__init__()
        self._umask = umask

    def _new_mode(self, path: str, usual: int) -> int:
        """The mode of a new file or folder. As in Hadoop, a default ACL above it takes the umask's place."""
        while usual & self._umask and path != "/":
            path = posixpath.dirname(path)
            with suppress(FileNotFoundError):
                if self._has_default_acl(path):
                    return usual
                break
        return usual & ~self._umask

    def _has_default_acl(self, path: str) -> bool:
        try:
            return "default" in self._acl_scopes(path)
        except AclsDisabledError:
            return False

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.rstrip("/") or "/"

    def exists(self, path: str, **_: Any) -> bool:
        """An outage is an error here, where fsspec would answer no."""
        try:
            self.info(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def isdir(self, path: str) -> bool:
        return self.exists(path) and self.info(path)["type"] == "directory"

    def isfile(self, path: str) -> bool:
        return self.exists(path) and self.info(path)["type"] == "file"

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        listing = self._list(path)
        return listing if detail else [info["name"] for info in listing]

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if not exist_ok and self.exists(path):
            raise FileExistsError(path)
        self.mkdir(path)

    def acting_user(self, path: str) -> str:
        """The owner of something that we make at or above `path`: only the NameNode knows how logins map to users."""
        if not self._user:
            while not self.isdir(path):
                path = posixpath.dirname(path)
            probe = posixpath.join(path, f".amr-{secrets.token_hex(8)}")
            self.mkdir(probe)
            self._user = self.info(probe)["owner"]
            self.rm(probe)
        return self._user


def file_info(path: str, is_folder: bool, size: int, modified: int, block_size: int, owner: str, mode: int) -> Info:
    return {
        "name": path,
        "type": "directory" if is_folder else "file",
        "size": size,
        "modification_time": modified,
        "block_size": block_size,
        "owner": owner,
        "mode": mode,
    }


def remote_error(url: str, message: str, otherwise: type[OSError] = OSError) -> OSError:
    """The Python error for a message that names a Java exception. The Java stack trace is left out."""
    summary = message.partition("\n\tat ")[0].partition("\\n\\tat ")[0]
    return next((kind for name, kind in _ERRORS.items() if name in summary), otherwise)(f"{url}: {summary}")


def open_ranges(size: int, fetch: Callable[[int, int], bytes]) -> IO[bytes]:
    """A seekable file of `size` bytes, from a function of offset and length."""
    return io.BufferedReader(_RangeReader(size, fetch), 256 << 10)


class _RangeReader(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self._take(len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, limit: int) -> bytes:
        length = min(limit, self._size - self._position)
        if length <= 0:
            return b""
        data = self._fetch(self._position, length)
        if len(data) != length:
            raise OSError(f"HDFS returned {len(data)} bytes of the {length} asked for at offset {self._position}.")
        self._position += length
        return data


class RpcHdfs(Hdfs):
    """Acts as HADOOP_USER_NAME, the login user, or the holder of this process's Kerberos ticket or Hadoop token."""

    protocol = "hdfs"

    def __init__(
        self, origin: str, umask: int, config: dict[str, str] | None = None, config_dir: str | None = None
    ) -> None:
        super().__init__(umask)
        self._origin = origin
        with _as_os_error(origin):
            self._client = Client(origin, _RETRY_PROPERTIES | (config or {}), config_dir or None)

    def info(self, path: str, **_: Any) -> Info:
        with _as_os_error(self._origin + path):
            return _describe(self._client.get_file_info(path))

    def _list(self, path: str) -> list[Info]:
        with _as_os_error(self._origin + path):
            return [_describe(status) for status in self._client.list_status(path)]

    def _open(self, path: str, mode: str = "rb", **_: Any) -> IO[bytes]:
        url = self._origin + path
        if mode != "rb":
            options = WriteOptions(permission=self._new_mode(path, 0o644), overwrite=True)
            with _as_os_error(url):
                return io.BufferedWriter(_Writer(self._client.create(path, options), url), 1 << 20)
        with _as_os_error(url):
            reader = self._client.read(path)

        def fetch(offset: int, length: int) -> bytes:
            with _as_os_error(url):
                return bytes(reader.read_range(offset, length))

        return open_ranges(reader.size, fetch)

    def mkdir(self, path: str, create_parents: bool = True, mode: int | None = None, **_: Any) -> None:
        mode = mode or self._new_mode(path, 0o755)
        with _as_os_error(self._origin + path):
            self._client.mkdirs(path, mode, create_parents)

    def chmod(self, path: str, mode: int) -> None:
        with _as_os_error(self._origin + path):
            self._client.set_permission(path, mode)

    def mv(self, path1: str, path2: str, **_: Any) -> None:
        with _as_os_error(self._origin + path1):
            self._client.rename(path1, path2, overwrite=True)

    def rm(self, path: str, recursive: bool = False, **_: Any) -> None:
        with _as_os_error(self._origin + path):
            self._client.delete(path, recursive)

    def add_acl(self, path: str, entries: list[tuple[str, str, str, str]]) -> None:
        acl = [AclEntry(kind, scope, rights, name or None) for scope, kind, name, rights in entries]
        with _as_os_error(self._origin + path):
            self._client.modify_acl_entries(path, acl)

    def _acl_scopes(self, path: str) -> set[str]:
        with _as_os_error(self._origin + path):
            return {entry.scope for entry in self._client.get_acl_status(path).entries}


class _Writer(io.RawIOBase):
    def __init__(self, writer: FileWriter, url: str) -> None:
        self._writer, self._url, self._position = writer, url, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, buffer: "ReadableBuffer") -> int:
        data = bytes(buffer)
        with _as_os_error(self._url):
            self._writer.write(data)
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            with _as_os_error(self._url):
                self._writer.close()


def _describe(status: FileStatus) -> Info:
    return file_info(
        status.path,
        status.isdir,
        status.length,
        status.modification_time,
        status.blocksize or 0,
        status.owner,
        status.permission,
    )


@contextmanager
def _as_os_error(url: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, NotImplementedError) as error:
        raise remote_error(url, str(error)) from error
    except OSError as error:
        raise remote_error(url, str(error), type(error)) from error
