import pytest

from airflow_amr.hooks import AmrHook
from airflow_amr.model.cluster import ClusterSettings
from airflow_amr.model.errors import UsageError
from airflow_amr.provider import CONNECTION_FIELDS
from airflow_amr.support.signing import SigningKey
from tests.dag_bench import connection


@pytest.fixture
def connect(monkeypatch, tmp_path):
    monkeypatch.setenv("AMR_HOME", str(tmp_path))

    def add(conn_id="slice", **fields):
        monkeypatch.setenv(*connection(conn_id, **fields).popitem())
        return AmrHook(conn_id)

    return add


def test_slices_share_no_ledger_and_no_key(connect):
    identities = set()
    for hook in (AmrHook(), connect("one"), connect("two", extra=dict.fromkeys(CONNECTION_FIELDS))):
        with hook.get_conn() as amr:
            identities |= {amr.ledger.id, amr.key.public.id, amr.root}
    assert len(identities) == 9


def test_the_form_has_every_setting_of_a_cluster():
    assert set(ClusterSettings.__struct_fields__) <= CONNECTION_FIELDS.keys()


def test_a_connection_may_be_a_uri(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SLICE", "amr://?workers=3&properties=%7B%22a%22%3A%22b%22%7D")
    settings = AmrHook("slice").settings()
    assert (settings.workers, settings.cluster.properties) == (3, {"a": "b"})


def test_webhdfs_serves_the_clusters_own_urls(connect, tmp_path):
    site = "<property><name>fs.defaultFS</name><value>hdfs://master:8020</value></property>"
    (tmp_path / "core-site.xml").write_text(f"<configuration>{site}</configuration>")
    connect("web", conn_type="webhdfs", host="a, b", port=9871, login="publisher", extra={"use_ssl": "True"})
    extra = {"engine": "hadoop", "conf_dir": str(tmp_path), "user": "jobs", "webhdfs_conn_id": "web"}
    settings = connect(extra=extra).settings()
    assert settings.cluster == ClusterSettings(conf_dir=str(tmp_path), user="jobs")
    assert settings.storage == {
        "hdfs": {"config_dir": str(tmp_path)},
        "webhdfs": {
            "endpoints": ["https://a:9871", "https://b:9871"],
            "user": "publisher",
            "verify": True,
            "serves": "hdfs://master:8020",
        },
    }


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " ", ""], ids=["LF", "CRLF", "spaces", "one line"])
def test_the_key_may_be_pasted_into_the_form(connect, line_end):
    key = SigningKey.generate()
    with connect(extra={"private_key": key.pem.replace("\n", line_end)}).get_conn() as amr:
        assert amr.key.public.id == key.public.id


def test_a_key_file_must_be_private(connect, tmp_path):
    key, path = SigningKey.generate(), tmp_path / "key.pem"
    path.write_text(key.pem)
    hook = connect(extra={"key_file": str(path)})
    path.chmod(0o644)
    with pytest.raises(UsageError, match="chmod"):
        hook.settings()
    path.chmod(0o640)
    assert key.public.id[:8] in hook.test_connection()[1]


def test_testing_a_connection_binds_its_ledger_to_no_key_and_leaves_no_home(connect, tmp_path):
    connect("db", conn_type="sqlite", host=str(tmp_path / "shared.db"))
    draft, final = ({"ledger_conn_id": "db", "private_key": SigningKey.generate().pem} for _ in range(2))
    assert connect(extra={"ledger_conn_id": "db"}).test_connection()[0]
    assert connect(extra=draft).test_connection()[0]
    assert not (tmp_path / "slices").exists()
    with connect(extra=final).get_conn() as amr:
        assert amr.key.pem == final["private_key"]
    assert "another signing key" in connect(extra=draft).test_connection()[1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"conn_type": "http"}, "has the type http"),
        ({"extra": {"worker": 2}}, "no field 'worker'"),
        ({"extra": {"engine": "spark"}}, "spark"),
        ({"extra": {"properties": "a=b"}}, "JSON object"),
        ({"extra": {"ledger_conn_id": "slice"}}, "Name one of type postgres"),
        ({"extra": {"private_key": "secret"}}, "Ed25519"),
        ({"extra": {"root": "/dev/null/root"}}, "/dev/null/root"),
    ],
)
def test_testing_a_connection_names_what_is_wrong(connect, fields, message):
    works, said = connect(**fields).test_connection()
    assert not works
    assert message in said
