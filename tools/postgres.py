"""A private PostgreSQL server on loopback, for tests."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tools.airflow_home import free_port


def find_programs() -> Path | None:
    """The folder of initdb, which Debian keeps off PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


@contextmanager
def server(programs: Path) -> Iterator[dict[str, Any]]:
    """Yields the fields of an Airflow connection to an empty database."""
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    password, port = f"p@ss/%{secrets.token_hex(8)}", free_port()
    with tempfile.TemporaryDirectory(prefix="amr-postgres-") as folder:
        Path(folder, "password").write_text(password)
        for path in (folder, f"{folder}/password") if user else ():
            shutil.chown(path, user)

        def run(program: str, *args: str) -> None:
            command = [programs / program, "--pgdata=data", *args]
            subprocess.run(command, cwd=folder, user=user, stdout=subprocess.DEVNULL, check=True)

        run(
            "initdb",
            "--username=amr",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--no-sync",
            "--no-locale",
            "-EUTF8",
        )
        options = f"-p {port} -h 127.0.0.1 -c unix_socket_directories= -c fsync=off"
        run("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")
        try:
            place = {"host": "127.0.0.1", "port": port, "schema": "postgres"}
            yield {"conn_type": "postgres", "login": "amr", "password": password} | place
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
