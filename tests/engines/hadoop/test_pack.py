import subprocess
import sys
import tarfile

import msgspec
import pytest

from airflow_amr.cli.main import pack
from airflow_amr.engines.hadoop.pack import own_pack_info, read_pack_info
from airflow_amr.model.errors import UsageError

IMPORT_EVERYTHING = """
import importlib, importlib.util, pkgutil, sys
sys.path.insert(0, sys.argv[1])
import airflow_amr, jinja2, markupsafe
for module in pkgutil.walk_packages(airflow_amr.__path__, "airflow_amr."):
    if ".shim" not in module.name and not module.name.endswith("__main__"):
        importlib.import_module(module.name)
assert "airflow_amr.engines.hadoop.node" in sys.modules
assert not importlib.util.find_spec("airflow")
"""


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("pack") / "pack.tar"
    pack(path, include=["Jinja2"])
    yield path
    path.unlink()


def test_a_bare_python_imports_the_whole_pack(archive, tmp_path):
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    subprocess.run([sys.executable, "-I", "-S", "-c", IMPORT_EVERYTHING, tmp_path], check=True)


def test_a_pack_is_known_by_what_it_holds(archive):
    assert read_pack_info(archive).digest == own_pack_info(("Jinja2",)).digest != own_pack_info().digest


def test_what_is_not_this_versions_pack_is_refused(tmp_path):
    stale = tmp_path / "amr-pack.json"
    stale.write_bytes(msgspec.json.encode(msgspec.structs.replace(own_pack_info(), runtime="older")))
    with tarfile.open(tmp_path / "stale.tar", "w") as archive:
        archive.add(stale, stale.name)
    with pytest.raises(UsageError, match="Run `amr pack` again"):
        read_pack_info(tmp_path / "stale.tar")
    with pytest.raises(UsageError, match="not an archive that `amr pack` built"):
        read_pack_info(stale)
    with pytest.raises(UsageError, match="no-such-package is not installed"):
        pack(tmp_path / "new.tar", include=["no-such-package"])
