import os

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_amr.model.errors import UsageError
from airflow_amr.planning.dialect import parse
from airflow_amr.planning.splits import plan_splits
from airflow_amr.storage.filesystems import LOCAL

NAMES = ["a1", "a2", "b1", "x[1]", "it's 5%: #1?", "_SUCCESS", ".a1.crc"]


def planned(folder, *arguments):
    return plan_splits(
        LOCAL, parse(LOCAL, ["-output", "out", *arguments], files_base=str(folder), data_base=str(folder))
    )


def listed(folder, *arguments):
    return [split.file.url.removeprefix(f"{folder}/") for split in planned(folder, "-Dmapred.map.tasks=1", *arguments)]


@pytest.fixture
def folder(tmp_path):
    for name in (*(f"day/{name}" for name in NAMES), "tree/top", "tree/deep/er", "tree/_logs/log", "_tmp/seen"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x\n")
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("day", ["a1", "a2", "b1", "it's 5%: #1?", "x[1]"]),
        ("d*/*1", ["a1", "b1"]),
        ("day/a?", ["a1", "a2"]),
        ("day/[^a]1", ["b1"]),
        ("day/{b1,a{1,9}}", ["a1", "b1"]),
        ("day/x[1]", ["x[1]"]),
        ("day/x\\[*", ["x[1]"]),
        ("day/b1,day/a1,day/b1", ["b1", "a1", "b1"]),
    ],
)
def test_globs_lists_and_folders(folder, pattern, names):
    assert listed(folder, "-input", pattern) == [f"day/{name}" for name in names]


def test_folders_within_an_input(folder):
    with pytest.raises(UsageError, match=r"holds the folder deep.*recursive=true"):
        listed(folder, "-input", "tree")
    assert listed(folder, "-input", "tree", "-Dmapred.input.dir.recursive=true") == ["tree/deep/er", "tree/top"]
    ignore = "-Dmapreduce.input.fileinputformat.input.dir.nonrecursive.ignore.subdirs=true"
    assert listed(folder, "-input", "tree", ignore) == ["tree/top"]
    assert listed(folder, "-input", "tree/*") == ["tree/deep/er", "tree/top"]
    assert listed(folder, "-input", "_tmp/seen") == ["_tmp/seen"]


def test_links_are_followed(folder):
    (folder / "links").mkdir()
    (folder / "links/file").symlink_to(folder / "day/a1")
    (folder / "links/folder").symlink_to(folder / "tree/deep")
    splits = planned(folder, "-input", "links", "-Dmapred.input.dir.recursive=true")
    assert [(split.file.url, split.length) for split in splits] == [
        (f"{folder}/links/file", 2),
        (f"{folder}/links/folder/er", 2),
    ]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("night", "does not exist"), ("day/z*", "matches no file"), ("day/_SUCCESS", "is hidden"), ("pipe", "is a pipe")],
)
def test_refusals(folder, pattern, message):
    os.mkfifo(folder / "pipe")
    with pytest.raises(UsageError, match=message):
        planned(folder, "-input", f"day,{pattern}")


def test_another_file_system(tmp_path):
    fsspec.filesystem("memory").pipe({f"{tmp_path}/in/a": b"1\n", f"{tmp_path}/in/b": b"1\n2\n"})
    assert listed(f"memory://{tmp_path}", "-input", "i*") == ["in/b", "in/a"]


def plain_splits(sizes, maps, least):
    size, splits = max(least, 1, sum(sizes) // maps), []
    for index, left in enumerate(sizes):
        while left * 10 > size * 11:
            splits.append((index, sizes[index] - left, size))
            left -= size
        splits.append((index, sizes[index] - left, left))
    return sorted(splits, key=lambda split: -split[2])


@given(st.lists(st.integers(0, 300), min_size=1, max_size=4), st.integers(1, 9), st.integers(0, 80))
def test_splits_equal_their_twin(tmp_path_factory, sizes, maps, least):
    folder = tmp_path_factory.mktemp("splits")
    for index, size in enumerate(sizes):
        (folder / str(index)).write_bytes(b"x" * size)
    splits = planned(folder, "-input", ".", f"-Dmapred.map.tasks={maps}", f"-Dmapred.min.split.size={least}")
    assert [(int(split.file.url[-1]), split.start, split.length) for split in splits] == plain_splits(
        sizes, maps, least
    )


def test_no_split_is_longer_than_a_block(tmp_path):
    with (tmp_path / "sparse").open("wb") as stream:
        stream.truncate(100 << 20)
    assert [split.length >> 20 for split in planned(tmp_path, "-input", "sparse")] == [32, 32, 32, 4]
