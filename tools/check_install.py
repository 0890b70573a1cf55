"""Installs the package in a clean environment outside the checkout, and uses it there.

`python -m tools.check_install wheel` installs a wheel built from the checkout; `git` installs its last commit by URL.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]


def install_and_use(source: str, folder: Path) -> None:
    python = folder / "venv/bin/python"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{python.parent}{os.pathsep}{os.defpath}"

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=folder, env=environment, check=True)

    run(sys.executable, "-m", "venv", "venv")
    package = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", REPOSITORY)
        (package,) = map(str, (folder / "dist").iterdir())
    run(python, "-m", "pip", "install", "--quiet", "--constraint", REPOSITORY / "constraints.txt", package)
    for name in ("tools", "dags"):
        shutil.copytree(REPOSITORY / name, folder / name)
    run(python, "-c", "from tools.check_install import use; use()")


def use() -> None:
    """`amr run`, a DAG and the UI."""
    import requests

    import airflow_amr
    from tools.airflow_home import AirflowHome

    assert Path(airflow_amr.__file__).is_relative_to(sys.prefix)
    with AirflowHome("airflow", dags="dags") as home:
        job = ["-input", "sample.txt", "-output", "out", "-files", "mapper.py,reducer.py"]
        job += ["-mapper", "python3 mapper.py", "-reducer", "python3 reducer.py"]
        for command in (["run", *job], ["trace", "out/part-00000:1"], ["verify", "out"]):
            subprocess.run(["amr", *command], cwd="dags/word_count", env=home.env, check=True)
        run = home.test("word_count", {"drill": "local-0"})
        assert run.state == "success", run.log
        assert run.returned("report") == Path("dags/word_count/out/part-00000").read_bytes().count(b"\n")
        home.start("api-server")
        login, place = {"Authorization": f"Bearer {home.token()}"}, {"dag_id": "word_count", "run_id": run.run_id}
        assert "local-0" in requests.get(f"{home.url}/amr/run", place, headers=login, timeout=120).text
        styles = requests.get(f"{home.url}/amr/static/pages.css", headers=login, timeout=120)
        assert styles.headers["content-type"].startswith("text/css")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        install_and_use(sys.argv[1], Path(name))
