import pytest

from airflow_amr.engines.hadoop.client import (
    default_filesystem,
    home_folder,
    load_site,
    resource_managers,
    write_properties,
)
from airflow_amr.model.cluster import ClusterSettings
from airflow_amr.model.errors import UsageError
from airflow_amr.slice import Settings, Slice


def site(folder, properties):
    write_properties(folder / "core-site.xml", properties)
    return ClusterSettings(conf_dir=str(folder))


def test_references_and_includes_are_followed(tmp_path, monkeypatch):
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    monkeypatch.setenv("HADOOP_USER_NAME", "ada")
    write_properties(tmp_path / "hosts.xml", {"master": "${env.NO_SUCH_VARIABLE:-nn}", "loop": "${loop}"})
    (tmp_path / "core-site.xml").write_text(
        '<configuration xmlns:xi="http://www.w3.org/2001/XInclude"><xi:include href="hosts.xml"/>'
        "<property><name> fs.defaultFS </name><value>\n hdfs://${master}:8020/ </value></property></configuration>"
    )
    assert home_folder(ClusterSettings(user="submitter")) == "hdfs://nn:8020/user/ada"


def test_mistaken_configuration_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.delenv("HADOOP_CONF_DIR", raising=False)
    with pytest.raises(UsageError, match="Set HADOOP_CONF_DIR"):
        load_site(ClusterSettings())
    with pytest.raises(UsageError, match="has no core-site"):
        load_site(ClusterSettings(conf_dir=str(tmp_path)))
    with pytest.raises(UsageError, match="embedded engine"):
        default_filesystem(site(tmp_path, {}))
    (tmp_path / "yarn-site.xml").write_text("<configuration>")
    with pytest.raises(UsageError, match=r"Cannot read.*yarn-site"):
        load_site(site(tmp_path, {}))


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({"resourcemanager.hostname": "rm"}, ["http://rm:8088"]),
        ({"resourcemanager.address": "rm:8032", "resourcemanager.webapp.address": "0.0.0.0:80"}, ["http://rm:80"]),
        ({"resourcemanager.hostname": "rm", "http.policy": "HTTPS_ONLY"}, ["https://rm:8090"]),
        (
            {
                "resourcemanager.ha.enabled": "true",
                "resourcemanager.ha.rm-ids": "a, b",
                "resourcemanager.hostname.a": "one",
                "resourcemanager.webapp.address.b": "two:8188",
            },
            ["http://one:8088", "http://two:8188"],
        ),
    ],
)
def test_resource_managers(properties, expected):
    assert resource_managers({f"yarn.{name}": value for name, value in properties.items()}) == expected


@pytest.mark.parametrize(
    ("root", "message"), [("file:///srv/amr", "on this machine"), ("hdfs://nn/my root", "' ' in its path")]
)
def test_a_root_that_nodes_cannot_use_is_refused(tmp_path, root, message):
    write_properties(tmp_path / "core-site.xml", {"fs.defaultFS": "hdfs://nn"})
    site = {"conf_dir": str(tmp_path)}
    with pytest.raises(UsageError, match=message):
        Slice(
            Settings.build({"home": str(tmp_path), "engine": "hadoop", "root": root, "cluster": site})
        ).engine.identity()
