"""HDFS through WebHDFS or HttpFS."""

import io
import posixpath
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any
from urllib.parse import quote

import requests

from airflow_amr.model.errors import UsageError
from airflow_amr.storage.hdfs import Hdfs, Info, file_info, open_ranges, remote_error

_TIMEOUT_SECONDS = (10, 300)


def new_session(kerberos: bool, verify: bool | str) -> requests.Session:
    """A session for a Hadoop server. Like Hadoop's own clients, it ignores the environment's proxies."""
    session = requests.Session()
    session.trust_env = False
    session.verify = verify
    if kerberos:
        try:
            from requests_kerberos import OPTIONAL, HTTPKerberosAuth
        except ImportError:
            raise UsageError("The cluster uses Kerberos. Install airflow-amr with its extra `kerberos`.") from None

        session.auth = HTTPKerberosAuth(mutual_authentication=OPTIONAL)
    return session


class WebHdfs(Hdfs):
    protocol = "webhdfs"

    def __init__(
        self,
        endpoints: Sequence[str],
        umask: int,
        user: str = "",
        password: str = "",
        kerberos: bool = False,
        verify: bool | str = True,
        cert: str | Sequence[str] | None = None,
        headers: Mapping[str, str] | None = None,
        cookies: Mapping[str, str] | None = None,
    ) -> None:
        """`endpoints` are the NameNodes of one file system, each as `http://host:9870` with any gateway's prefix."""
        super().__init__(umask)
        self._endpoints = [endpoint.rstrip("/") for endpoint in endpoints]
        self._identity = {"user.name": user} if user and not kerberos else {}
        self._session = new_session(kerberos, verify)
        self._session.headers.update(headers or {})
        self._session.cookies.update(dict(cookies or {}))
        if cert:
            self._session.cert = cert if isinstance(cert, str) else (cert[0], cert[1])
        if password:
            self._session.auth = (user, password)

    def info(self, path: str, **_: Any) -> Info:
        return _describe(path, self._call("GET", path, op="GETFILESTATUS").json()["FileStatus"])

    def _list(self, path: str) -> list[Info]:
        statuses = self._call("GET", path, op="LISTSTATUS").json()["FileStatuses"]["FileStatus"]
        return [_describe(posixpath.join(path, status["pathSuffix"]).rstrip("/"), status) for status in statuses]

    def _open(self, path: str, mode: str = "rb", **_: Any) -> IO[bytes]:
        if mode != "rb":
            options = {"op": "CREATE", "overwrite": "true", "permission": f"{self._new_mode(path, 0o644):o}"}
            return _Upload(lambda body: self._transfer("PUT", path, body, **options))
        info = self.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError(path)
        return open_ranges(
            info["size"],
            lambda offset, length: self._transfer("GET", path, None, op="OPEN", offset=offset, length=length),
        )

    def mkdir(self, path: str, create_parents: bool = True, mode: int | None = None, **_: Any) -> None:
        self._call("PUT", path, op="MKDIRS", permission=f"{mode or self._new_mode(path, 0o755):o}")

    def chmod(self, path: str, mode: int) -> None:
        self._call("PUT", path, op="SETPERMISSION", permission=f"{mode:o}")

    def mv(self, path1: str, path2: str, **_: Any) -> None:
        # Without the option, a rename that fails says so only with `false`, and one onto a folder moves into it.
        reply = self._call("PUT", path1, op="RENAME", destination=path2, renameoptions="OVERWRITE")
        if reply.content and not reply.json()["boolean"]:  # HttpFS ignores the option.
            raise OSError(f"{self._endpoints[0]} would not rename {path1} to {path2}.")

    def rm(self, path: str, recursive: bool = False, **_: Any) -> None:
        self._call("DELETE", path, op="DELETE", recursive=str(recursive).lower())

    def add_acl(self, path: str, entries: list[tuple[str, str, str, str]]) -> None:
        aclspec = ",".join(":".join(entry).removeprefix("access:") for entry in entries)
        self._call("PUT", path, op="MODIFYACLENTRIES", aclspec=aclspec)

    def _acl_scopes(self, path: str) -> set[str]:
        entries = self._call("GET", path, op="GETACLSTATUS").json()["AclStatus"]["entries"]
        return {"default" if entry.startswith("default:") else "access" for entry in entries}

    def _call(self, method: str, path: str, **parameters: Any) -> requests.Response:
        """Ask each NameNode in turn until the active one answers, and ask that one first from then on."""
        failure = OSError("No WebHDFS endpoint is configured.")
        for endpoint in self._endpoints:
            url = f"{endpoint}/webhdfs/v1{quote(path)}"
            try:
                reply = self._send(method, url, params=self._identity | parameters)
            except ConnectionError as error:
                failure = error
            else:
                self._endpoints = sorted(self._endpoints, key=lambda other: other != endpoint)
                return reply
        raise failure

    def _transfer(self, method: str, path: str, body: IO[bytes] | None, **parameters: Any) -> bytes:
        reply = self._call(method, path, **parameters)
        if reply.is_redirect:
            headers = {"Content-Type": "application/octet-stream"}
            reply = self._send(method, reply.headers["Location"], data=body, headers=headers)
        elif method == "PUT":
            raise OSError(f"{self._endpoints[0]} named no DataNode to write {path} to.")
        return reply.content

    def _send(self, method: str, url: str, **options: Any) -> requests.Response:
        shown = url.partition("?")[0]  # A DataNode's query holds a token, and so do the messages of `requests`.
        try:
            reply = self._session.request(method, url, timeout=_TIMEOUT_SECONDS, allow_redirects=False, **options)
        except requests.RequestException as error:
            raise ConnectionError(f"No answer from {shown} ({type(error).__name__}).") from None
        # Any other redirect, as from a gateway to its login page, means that nothing was done.
        to_datanode = reply.is_redirect and options.get("params", {}).get("op") in ("OPEN", "CREATE")
        if reply.status_code < 300 or to_datanode:
            return reply
        try:
            remote = reply.json()["RemoteException"]
        except (ValueError, KeyError):
            kind = PermissionError if reply.status_code in (401, 403) else ConnectionError
            raise kind(f"{shown} answered {reply.status_code} {reply.reason}.") from None
        if remote["exception"] == "StandbyException":
            raise ConnectionError(f"{shown} is on a standby NameNode.")
        raise remote_error(shown, f"{remote['exception']}: {remote.get('message')}")


class _Upload(io.BufferedRandom):
    """Gathers a file on local disk and sends it on closing, as WebHDFS takes a file in one request."""

    def __init__(self, send: Callable[[IO[bytes] | None], object]) -> None:
        super().__init__(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._send = send

    def close(self) -> None:
        if self.closed:
            return
        try:
            size = self.seek(0, io.SEEK_END)
            self.flush()
            self.seek(0)
            self._send(self if size else None)
        finally:
            super().close()


def _describe(path: str, status: Mapping[str, Any]) -> Info:
    return file_info(
        path,
        status["type"] == "DIRECTORY",
        status["length"],
        status["modificationTime"],
        status["blockSize"],
        status["owner"],
        int(status["permission"], 8),
    )
