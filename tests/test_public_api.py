"""The public names. To remove or move one breaks users' code, and needs an upgrade step in the changelog."""

import importlib
import importlib.metadata
import re

import pytest

from airflow_amr.engines import find_engine
from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import Format
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.storage.formats import input_format, output_format
from tests.bench import REPOSITORY

PUBLIC = {
    "airflow_amr.operators": {"AuditOperator", "StreamingMapReduceOperator", "audited_job"},
    "airflow_amr.sensors": {"AuditedDatasetSensor"},
    "airflow_amr.hooks": {"AmrHook"},
    "airflow_amr.functions": {"batch"},
    "airflow_amr.tracing": {
        *("trace", "export", "Tracer", "Settings", "Trace", "Record", "Note", "Context"),
        *("File", "FileId", "JobInfo", "Matches", "WithheldError"),
    },
    "airflow_amr.replay.confine": {"why_not"},
    "airflow_amr.storage.formats": {"InputFormat", "OutputFormat", "Records", "input_format", "output_format"},
    "airflow_amr.engines": {"Engine", "Wave", "WaveStatus", "Ended"},
    "airflow_amr.runtime.task": {"run_task"},
    "airflow_amr.model.job": {"InputFile", "Split", "Order"},
    "airflow_amr.model.recipe": {"Format"},
    "airflow_amr.model.errors": {"UsageError", "OutageError"},
}
ENTRY_POINT_GROUPS = {
    "airflow_amr.input_formats": lambda name: input_format(LOCAL, Format(name)),
    "airflow_amr.output_formats": lambda name: output_format(Format(name)),
    "airflow_amr.engines": find_engine,
}
PAGE = REPOSITORY / "docs/python-api.md"
EXAMPLES = [
    REPOSITORY / "README.md",
    *REPOSITORY.glob("docs/**/*.md"),
    *REPOSITORY.glob("dags/**/*.py"),
    REPOSITORY / "tests/storage/formats/third_party/amr_sqlite.py",  # the docs give it as a whole example
]


@pytest.mark.parametrize("module_name", PUBLIC)
def test_a_public_module_has_its_names_and_exports_no_others(module_name):
    module, names = importlib.import_module(module_name), PUBLIC[module_name]
    assert {name for name in names if hasattr(module, name)} == names
    if hasattr(module, "__all__"):
        assert set(module.__all__) == names


@pytest.mark.parametrize("group", ENTRY_POINT_GROUPS)
def test_a_name_is_looked_up_in_its_entry_point_group(group, monkeypatch):
    installed = importlib.metadata.EntryPoints([importlib.metadata.EntryPoint("added", "added:Class", group)])
    monkeypatch.setattr(importlib.metadata, "entry_points", installed.select)
    with pytest.raises(UsageError, match=r"\badded\b"):
        ENTRY_POINT_GROUPS[group]("misspelt")


def test_the_page_lists_exactly_these():
    modules, groups = (
        dict(re.findall(r"^\| `(airflow_amr[\w.]*)` \|([^|]*)\|", tables, re.MULTILINE))
        for tables in PAGE.read_text().split("| Entry point group |")
    )
    assert {module: set(re.findall(r"`(\w+)`", names)) for module, names in modules.items()} == PUBLIC
    assert groups.keys() == ENTRY_POINT_GROUPS.keys()


def imports_in(text):
    """Each module and name. Where a whole module is imported, the name is empty."""
    for module, names in re.findall(r"from (airflow_amr[\w.]*) import (\([^)]*\)|\w+(?:, \w+)*)", text):
        yield from ((module, name) for name in re.findall(r"\w+", names))
    yield from ((module, "") for module in re.findall(r"import (airflow_amr[\w.]*)", text))


def test_the_docs_and_examples_import_only_these():
    shown = {(path.name, *found) for path in EXAMPLES for found in imports_in(path.read_text())}
    assert {("README.md", "airflow_amr.operators"), ("access_log.py", "airflow_amr.hooks")} <= {
        (file, module) for file, module, _ in shown
    }
    allowed = {(module, name) for module, names in PUBLIC.items() for name in (*names, "")}
    assert [(file, module, name) for file, module, name in sorted(shown) if (module, name) not in allowed] == []
