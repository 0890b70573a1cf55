import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from airflow_amr.model.errors import UsageError
from airflow_amr.planning.bundle import check_programs, write_bundle
from airflow_amr.planning.dialect import parse
from airflow_amr.storage.filesystems import LOCAL


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lib/__pycache__").mkdir(parents=True)
    (tmp_path / "lib/__pycache__/words.pyc").touch()
    (tmp_path / "lib/words.py").write_bytes(bytes(range(256)) * 100)
    (tmp_path / "m.py").write_text("#!/usr/bin/env python3\n")
    (tmp_path / "dos.py").write_bytes(b"#!/usr/bin/env python3\r\n")
    (tmp_path / "bom.py").write_text("#!/usr/bin/env python3\n", "utf-8-sig")
    return tmp_path


def request(folder, options):
    return parse(LOCAL, f"-input in -output out {options}", files_base=str(folder), data_base=str(folder))


def bundled(folder, options):
    stream = io.BytesIO()
    write_bundle(LOCAL, request(folder, options), stream)
    return stream.getvalue()


def members(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as bundle:
        return {one.name: bundle.extractfile(one).read() if one.isfile() else one.linkname for one in bundle}


def test_the_snapshot_depends_only_on_content(folder):
    first = bundled(folder, "-files m.py#run,lib")
    os.utime(folder / "m.py", (1, 1))
    assert bundled(folder, "-files lib -files m.py#run") == first
    assert list(members(first)) == ["lib", "lib/words.py", "run"]
    assert tarfile.TarFile(fileobj=io.BytesIO(first)).getmember("run").mode == 0o555


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_archives_are_unpacked_and_truncated_ones_named(folder, kind):
    archive = shutil.make_archive(folder / "pack", kind, folder, "lib")
    assert (
        members(bundled(folder, f"-archives {archive}#p"))["p/lib/words.py"] == (folder / "lib/words.py").read_bytes()
    )
    os.truncate(archive, Path(archive).stat().st_size // 2)
    with pytest.raises(UsageError, match=r"pack.* is truncated or damaged"):
        bundled(folder, f"-archives {archive}")


@pytest.mark.parametrize(("kind", "kept"), [("tar", 1024), ("tar", 1100), ("gztar", -4)])
def test_an_archive_that_is_cut_between_members_is_named(folder, kind, kept):
    archive = Path(shutil.make_archive(folder / "pack", kind, folder, "lib"))
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(UsageError, match="is truncated or damaged"):
        bundled(folder, f"-archives {archive}")


def test_a_virtualenv_keeps_its_links(folder):
    (folder / "lib/python").symlink_to("/usr/bin/python3")
    archive = shutil.make_archive(folder / "env", "gztar", folder / "lib")
    assert members(bundled(folder, f"-archives {archive}#env"))["env/python"] == "/usr/bin/python3"


def test_an_archive_cannot_write_outside_its_folder(folder):
    with zipfile.ZipFile(folder / "climb.zip", "w") as archive:
        archive.writestr("../m.py", "")
    with pytest.raises(UsageError, match="outside its folder"):
        bundled(folder, "-archives climb.zip")
    with tarfile.open(folder / "through.tar", "w") as archive:
        link = tarfile.TarInfo("out")
        link.type, link.linkname = tarfile.SYMTYPE, str(folder)
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("out/m.py"))
    with pytest.raises(UsageError, match="outside its folder"):
        bundled(folder, "-archives through.tar")


@pytest.mark.parametrize(
    "options",
    [
        "-mapper cat -reducer aggregate",
        "-files m.py -mapper ./m.py",
        "-files dos.py -mapper 'sh dos.py'",
        "-files lib -mapper 'sh lib/words.py'",
        "-mapper 'grep setup.py'",
        "-mapper cat -reducer missing -numReduceTasks 0",
    ],
)
def test_programs_that_can_start(folder, options):
    assert check_programs(LOCAL, request(folder, options), os.defpath) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-files gone.py", "gone.py is to be shipped with the job, but does not exist"),
        ("-mapper m.py", "m.py, which is not among the files shipped"),
        ("-mapper 'sh m.py'", "m.py, which is not among"),
        (
            "-files lib/words.py -reducer 'sh lib/words.py'",
            "reducer.s command runs lib/words.py.*in the command as words.py",
        ),
        ("-files dos.py -combiner dos.py", "ends in a carriage return"),
        ("-files bom.py -mapper bom.py", "byte order mark"),
        ("-files lib -mapper lib/words.py", "has no #! line"),
        ("-mapper no-such-program", "nor a program on the workers' PATH"),
    ],
)
def test_programs_that_cannot(folder, options, message):
    with pytest.raises(UsageError, match=message):
        check_programs(LOCAL, request(folder, options), os.defpath)


def test_what_a_cluster_may_have_is_not_refused(folder):
    assert check_programs(LOCAL, request(folder, "-mapper 'python9 /opt/m.py'"), None) is None
