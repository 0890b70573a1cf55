"""The hook that turns an `amr` connection into a slice. DAG files import this, so the slice is imported on use."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.sdk import BaseHook, Connection, conf
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_amr.model.cluster import ClusterSettings
from airflow_amr.model.errors import AmrError, UsageError
from airflow_amr.provider import CONNECTION_FIELDS

if TYPE_CHECKING:
    from airflow_amr.slice import Settings, Slice


class AmrHook(BaseHook):
    """Opens the engine, storage, ledger and signing key (together, a slice) that the connection `amr_conn_id` sets up.

    With None, they come from the AMR_ environment variables, as they do for `amr run`.
    """

    conn_name_attr = "amr_conn_id"
    default_conn_name = None
    conn_type = "amr"
    hook_name = "AMR slice"

    def __init__(self, amr_conn_id: str | None = None) -> None:
        super().__init__()
        self.amr_conn_id = amr_conn_id or None

    def get_conn(self, *, warm: bool = False) -> Slice:
        """The open slice, to be used in a `with` block."""
        from airflow_amr.slice import Slice

        return Slice(self.settings(), warm=warm)

    def settings(self, fallback_home: str = "") -> Settings:
        from msgspec.structs import replace

        from airflow_amr.slice import Settings, Slice, default_home

        if self.amr_conn_id is None:
            return Settings.from_environment()
        extra = self._extra(self.amr_conn_id)
        cluster = {name: extra.pop(name) for name in ClusterSettings.__struct_fields__ if name in extra}
        ledger_id, webhdfs_id = extra.pop("ledger_conn_id", None), extra.pop("webhdfs_conn_id", None)
        derived = {
            "cluster": cluster,
            "ledger_url": ledger_id and _ledger_url(_connection(ledger_id, "postgres", "sqlite")),
            "signing_key": _signing_key(extra.pop("private_key", ""), extra.pop("key_file", "")),
        }
        # Slices share no ledger and no key, so each has a home of its own.
        home = fallback_home or f"{default_home()}/slices/{quote(self.amr_conn_id, safe='')}"
        settings = Settings.build({"home": home} | extra | derived)
        if not webhdfs_id:
            return settings
        webhdfs = _webhdfs_options(_connection(webhdfs_id, "webhdfs"))
        if cluster_filesystem := Slice(settings, existing=True).engine.default_filesystem():
            webhdfs["serves"] = cluster_filesystem
        return replace(settings, storage=settings.storage | {"webhdfs": webhdfs})

    def _extra(self, conn_id: str) -> dict[str, Any]:
        """The connection's fields. Its form stores the empty ones too, and a URI gives JSON as text."""
        stored = _connection(conn_id, self.conn_type).extra_dejson
        extra = {name: value for name, value in stored.items() if value not in (None, "")}
        if unknown := sorted(extra.keys() - CONNECTION_FIELDS.keys()):
            raise UsageError(
                f"The connection {conn_id} has no field {unknown[0]!r}. Use these: {', '.join(CONNECTION_FIELDS)}."
            )
        for name in ("properties", "storage"):
            if isinstance(extra.get(name), str):
                try:
                    extra[name] = json.loads(extra[name])
                except ValueError:
                    raise UsageError(f"The field {name} of the connection {conn_id} must be a JSON object.") from None
        return extra

    def test_connection(self) -> tuple[bool, str]:
        """Reach the ledger, load the key, write to the root and, on Hadoop, ask for the nodes."""
        from airflow_amr.slice import Slice

        try:
            # Airflow tests a connection under a random id, which must not leave a home behind.
            with tempfile.TemporaryDirectory() as home, Slice(self.settings(home)) as amr:
                return True, amr.check()
        except AmrError as error:
            return False, str(error)


def _connection(conn_id: str, *types: str) -> Connection:
    try:
        connection: Connection = BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        raise UsageError(f"Airflow has no connection {conn_id!r}. Add one of type {types[0]}.") from None
    if connection.conn_type not in types:
        raise UsageError(
            f"The connection {conn_id!r} has the type {connection.conn_type}. Name one of type {types[0]}."
        )
    return connection


def _ledger_url(connection: Connection) -> str:
    from sqlalchemy import URL

    if connection.conn_type == "sqlite":
        url = URL.create("sqlite", database=connection.host)
    else:
        # The other extras of a postgres connection are for its own provider's hook.
        libpq = ("ssl", "options", "application_name", "target_session_attrs", "keepalives", "gss", "krb")
        query = {name: str(value) for name, value in connection.extra_dejson.items() if name.startswith(libpq)}
        place = (connection.host or None, connection.port, connection.schema or None)
        url = URL.create("postgresql+psycopg", connection.login or None, connection.password or None, *place, query)
    return url.render_as_string(hide_password=False)


def _signing_key(pem: str, key_file: str) -> str:
    if not key_file:
        return pem
    if pem:
        raise UsageError("The connection has both private_key and key_file. Keep one.")
    path = Path(key_file).expanduser()
    try:
        if path.stat().st_mode & 0o006:
            raise UsageError(f"Every user of this machine can use the key in {path}. Run `chmod o= {path}`.")
        return path.read_text()
    except OSError as error:
        raise UsageError(f"Cannot read the key_file {path}: {error.strerror}.") from None


def _webhdfs_options(connection: Connection) -> dict[str, Any]:
    """The HDFS provider's fields, except that certificates are verified unless the connection says otherwise."""
    if not connection.host:
        raise UsageError(f"The connection {connection.conn_id!r} has no host. Give the NameNode's.")
    extra = {name: _flag(value) for name, value in connection.extra_dejson.items() if value not in (None, "")}
    scheme = "https" if extra.get("use_ssl") else "http"
    suffix = (f":{connection.port}" if connection.port else "") + (f"/{connection.schema}" if connection.schema else "")
    given = {
        "endpoints": [f"{scheme}://{host.strip()}{suffix}" for host in connection.host.split(",")],
        "user": connection.login,
        "password": connection.password,
        "kerberos": conf.get("core", "security", fallback="") == "kerberos",
        "cert": [extra.get("cert"), extra["key"]] if extra.get("key") else extra.get("cert"),
        "headers": extra.get("headers"),
        "cookies": extra.get("cookies"),
    }
    return {name: value for name, value in given.items() if value} | {"verify": extra.get("verify", True)}


def _flag(value: Any) -> Any:
    """A connection that is written as a URI has only text."""
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
