"""Every function of `Storage`, on a real HDFS, by each way of reaching it."""

import random
import socket

import pytest

from airflow_amr.slice import Settings, Slice
from airflow_amr.storage.filesystems import Storage, login_user, resolve, split_origin
from airflow_amr.storage.hadoop_site import UMASK
from tools.cluster.layout import STORAGE

pytestmark = pytest.mark.cluster

RPC, WEB = "hdfs://localhost:8020", "http://localhost:9870"
AWKWARD = ["a b", "100%", "%41", "a+b", "[ab]*", "{a,b}", "why?", "#1", "a;b", "k=v&x", "é"]


@pytest.fixture
def dead_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.fixture(params=["hdfs", "webhdfs", "hdfs through webhdfs"])
def route(request):
    return request.param


@pytest.fixture
def fs(route):
    return acting_as(login_user()) if route == "hdfs through webhdfs" else STORAGE


@pytest.fixture
def folder(route, data):
    STORAGE.make_folder(data)
    return data.replace(RPC, "webhdfs://localhost:9870") if route == "webhdfs" else data


def acting_as(user):
    return Storage({"webhdfs": {"endpoints": [WEB], "serves": RPC, "user": user}})


def write(fs, url, data=b"x"):
    with fs.open_write(url) as file:
        file.write(data)


def read(fs, url):
    with fs.open_read(url) as file:
        return file.read()


def info(fs, url):
    filesystem, path = fs.locate(url)
    return filesystem.info(path)


def test_names_are_never_patterns_or_urls(fs, folder):
    for name in ["a", *AWKWARD]:
        write(fs, f"{folder}/in/{name}", name.encode())
    assert fs.list_names(RPC + split_origin(folder)[1] + "/in") == sorted(["a", *AWKWARD])
    for name in AWKWARD:
        fs.rename(f"{folder}/in/{name}", f"{folder}/{name}")
        assert read(fs, f"{folder}/{name}") == name.encode()
    assert fs.list_names(folder) == sorted(["in", *AWKWARD])
    for name in AWKWARD:
        fs.remove(f"{folder}/in/{name}")
        fs.remove(f"{folder}/{name}")
    assert (fs.list_names(folder), fs.list_names(f"{folder}/in")) == (["in"], ["a"])


def test_ranges_read_back_as_written(fs, folder):
    chance = random.Random(1)
    data = chance.randbytes(3_000_000)
    with fs.open_write(f"{folder}/big") as file:
        file.write(data[:10])
        file.write(memoryview(data)[10:])
        assert file.tell() == len(data)
    write(fs, f"{folder}/empty", b"")
    assert (read(fs, f"{folder}/big"), read(fs, f"{folder}/empty")) == (data, b"")
    assert info(fs, f"{folder}/big")["block_size"] == 128 << 20
    with fs.open_read(f"{folder}/big") as file:
        for start in [0, len(data) - 1, len(data), len(data) + 5, *chance.sample(range(len(data)), 5)]:
            file.seek(start)
            assert file.read(400_000) == data[start : start + 400_000]


def test_rename_replaces_a_file_and_never_merges_folders(fs, folder):
    for name in ("old/part", "new/part", "a", "b"):
        write(fs, f"{folder}/{name}", name.encode())
    fs.rename(f"{folder}/a", f"{folder}/b")
    with pytest.raises(OSError):
        fs.rename(f"{folder}/new", f"{folder}/old")
    with pytest.raises(FileNotFoundError):
        fs.rename(f"{folder}/a", f"{folder}/c")
    fs.rename(f"{folder}/new", f"{folder}/newer")
    assert [read(fs, f"{folder}/{name}") for name in ("b", "old/part", "newer/part")] == [
        b"a",
        b"old/part",
        b"new/part",
    ]


def test_missing_files_and_modes(fs, folder):
    assert (fs.exists(f"{folder}/no"), fs.list_names(f"{folder}/no")) == (False, [])
    with pytest.raises(FileNotFoundError):
        read(fs, f"{folder}/no")
    with pytest.raises(IsADirectoryError):
        read(fs, folder)
    fs.make_folder(f"{folder}/a/private", 0o700)
    write(fs, f"{folder}/a/file")
    assert not fs.exists(f"{folder}/a/file/below")
    assert [info(fs, f"{folder}/{name}")["mode"] for name in ("a", "a/private")] == [0o755, 0o700]
    assert fs.acting_user(f"{folder}/not/yet") == login_user()
    assert fs.list_names(folder) == ["a"]


@pytest.mark.parametrize("umask", ["022", "077"])
def test_a_shared_folder_admits_its_two_users_only(fs, folder, umask):
    fs = Storage(fs.options | {"hdfs": {"config": {UMASK: umask}}})
    fs.share_folder(f"{folder}/root/work/job", "worker")
    write(fs, f"{folder}/root/work/job/programs")
    work = RPC + split_origin(folder)[1] + "/root/work/job"
    fs = acting_as("worker")
    assert read(fs, f"{work}/programs") == b"x"
    assert fs.acting_user(work) == "worker"
    write(fs, f"{work}/attempt/file")
    with pytest.raises(PermissionError):
        write(fs, resolve("../output", work))
    fs = acting_as("stranger")
    with pytest.raises(PermissionError):
        read(fs, f"{work}/attempt/file")


@pytest.mark.parametrize("scheme", ["hdfs", "webhdfs"])
def test_an_outage_is_not_a_missing_file(cluster, scheme, dead_port):
    fs = Storage({"hdfs": {"config": {"dfs.client.failover.max.attempts": "1"}}})
    with pytest.raises(OSError, match=str(dead_port)) as caught:
        fs.exists(f"{scheme}://localhost:{dead_port}/a")
    assert not isinstance(caught.value, FileNotFoundError)


def test_a_servers_slices_do_not_share_credentials(hdfs_folder, tmp_path):
    STORAGE.make_folder(f"{hdfs_folder}/open", 0o777)
    options = [{"webhdfs": {"endpoints": [WEB], "serves": RPC, "user": user}} for user in ("first", "second")]
    slices = [Slice(Settings.build({"home": str(tmp_path), "storage": each})) for each in options]
    assert [each.storage.acting_user(f"{hdfs_folder}/open") for each in slices] == ["first", "second"]


def test_webhdfs_moves_on_to_the_next_namenode(hdfs_folder, dead_port):
    fs = Storage({"webhdfs": {"endpoints": [f"http://localhost:{dead_port}", WEB], "serves": RPC}})
    assert fs.exists(hdfs_folder)
