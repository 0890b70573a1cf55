import pytest

from airflow_amr.storage import filesystems
from airflow_amr.storage.filesystems import LOCAL


def test_remove_takes_a_name_and_follows_no_link(tmp_path):
    for name in ("a", "[a]*", "kept"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    (tmp_path / "link").symlink_to("kept")
    (tmp_path / "dangling").symlink_to("nowhere")
    for name in ("[a]*", "*", "link", "dangling", "missing"):
        LOCAL.remove(f"{tmp_path}/{name}")
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")) == [
        "a",
        "a/file",
        "kept",
        "kept/file",
    ]


def test_a_mode_is_for_the_folder_alone(tmp_path):
    LOCAL.make_folder(f"{tmp_path}/parent/private", 0o700)
    LOCAL.make_folder(f"{tmp_path}/plain")
    assert (tmp_path / "parent/private").stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "parent").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("a/../b?#%20", "hdfs://nn:1/base/b?#%20"),
        ("hdfs:///a/", "hdfs://nn:1/a"),
        ("hdfs://other//a", "hdfs://other/a"),
        ("file:///a/./b", "/a/b"),
    ],
)
def test_resolve(location, expected):
    assert filesystems.resolve(location, "hdfs://nn:1/base") == expected
