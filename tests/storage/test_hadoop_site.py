import pytest

from airflow_amr.engines.hadoop.client import write_properties
from airflow_amr.model.errors import UsageError
from airflow_amr.slice import Settings
from airflow_amr.storage.hadoop_site import UMASK, parse_umask, site_umask


@pytest.mark.parametrize(
    ("text", "umask"), [("022", 0o022), ("0077", 0o077), ("u=rwx,g=rx,o=", 0o027), ("a=rx", 0o022), ("o-r", 0o077)]
)
def test_a_umask_is_octal_or_symbolic(text, umask):
    assert parse_umask(text) == umask


@pytest.mark.parametrize("text", ["", "77", "088", "private"])
def test_any_other_umask_is_refused(text):
    with pytest.raises(UsageError, match="Write it as 027"):
        parse_umask(text)


def test_the_slices_umask_wins_over_its_folders_and_that_over_the_environments(tmp_path, monkeypatch):
    for name in ("HADOOP_CONF_DIR", "HADOOP_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert site_umask() == 0o022
    for folder, umask in (("etc/hadoop", "007"), ("own", "027")):
        (tmp_path / folder).mkdir(parents=True)
        write_properties(tmp_path / folder / "hdfs-site.xml", {UMASK: umask})
    monkeypatch.setenv("HADOOP_HOME", str(tmp_path))
    own = str(tmp_path / "own")
    clusters = [{}, {"conf_dir": own}, {"conf_dir": own, "properties": {UMASK: "077"}}]
    options = [Settings.build({"cluster": each}).storage.get("hdfs", {}) for each in clusters]
    assert [site_umask(**each) for each in options] == [0o007, 0o027, 0o077]
