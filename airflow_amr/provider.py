"""What Airflow learns about this provider. It asks before its own settings are ready, so this imports nothing of it."""

from importlib.metadata import entry_points
from typing import Any


def _field(label: str, description: str, kind: str = "string", **schema: Any) -> dict[str, Any]:
    return {"label": label, "description": description, "schema": {"type": [kind, "null"], **schema}}


CONNECTION_FIELDS = {
    "engine": _field("Engine", "Where tasks run.", default="embedded"),
    "root": _field("Root", "Holds work files and evidence. Relative data paths start here."),
    "home": _field("Home", "A private local folder. By default, slices/CONNECTION in $AMR_HOME."),
    "ledger_conn_id": _field("Ledger connection", "A postgres connection. By default, SQLite in the home."),
    "private_key": _field("Signing key", "The auditors' Ed25519 key, as PEM.", format="password"),
    "key_file": _field("Signing key file", "A private file with that key. By default, one is made in the home."),
    "workers": _field("Embedded workers", "By default, one for each core.", "integer"),
    "auditors": _field("Auditors", "The most that audit at once in a task. By default, one for each core.", "integer"),
    "provenance": _field("Provenance folder", "Keeps provenance apart from the outputs."),
    "retention_days": _field("Retention in days", "How long `amr gc` keeps what is no longer current.", "number"),
    "replay": _field("Replay", "For jobs that do not set it. By default, confined.", enum=["confined", "unconfined"]),
    "storage": _field("Storage options", "File systems' options by scheme, as JSON.", "object"),
    "webhdfs_conn_id": _field("WebHDFS connection", "Airflow's side then reaches HDFS through it, as its login."),
    "command": _field("Hadoop command", "The path of mapred or hadoop. By default, the one on PATH."),
    "conf_dir": _field("Hadoop configuration folder", "By default, HADOOP_CONF_DIR."),
    "streaming_jar": _field("Streaming jar", "Only if the hadoop command keeps it in an unusual place."),
    "user": _field("Hadoop user", "Who submits, and so who the workers act as."),
    "ticket_cache": _field("Kerberos ticket cache", "The submitter's, if it is not Airflow's."),
    "ca_bundle": _field("CA bundle", "The authorities behind the cluster's HTTPS certificates."),
    "python": _field("Nodes' Python", "By default, the one on their PATH with Airflow's version."),
    "pack": _field("Runtime pack", "An archive from `amr pack`. By default, one is built when it is needed."),
    "node_key": _field("Nodes' key file", "Where a node keeps its own signing key."),
    "properties": _field("Hadoop properties", "For every job, as JSON. A job's own win.", "object"),
}

_UI_CONNECTIONS = {
    "description": "Further amr connections for the pages to show, comma-separated: those in a secrets backend, "
    "which cannot be listed.",
    "version_added": None,
    "type": "string",
    "example": "amr_sales,amr_search",
    "default": "",
}


def get_provider_info() -> dict[str, Any]:
    engine = CONNECTION_FIELDS["engine"]
    choices = {"enum": sorted(entry_points(group="airflow_amr.engines").names)}
    modules = {
        kind: [{"integration-name": "AMR", "python-modules": [f"airflow_amr.{kind}"]}]
        for kind in ("operators", "sensors", "hooks", "triggers")
    }
    connection = {
        "connection-type": "amr",
        "hook-class-name": "airflow_amr.hooks.AmrHook",
        "hook-name": "AMR slice",
        "ui-field-behaviour": {
            "hidden-fields": ["host", "port", "schema", "login", "password"],
            "relabeling": {},
            "placeholders": {},
        },
        "conn-fields": CONNECTION_FIELDS | {"engine": engine | {"schema": engine["schema"] | choices}},
    }
    return {
        "package-name": "airflow-amr",
        "name": "AMR",
        "description": "Audited, traced Hadoop Streaming jobs.",
        "connection-types": [connection],
        "extra-links": ["airflow_amr.operators.base.AuditLink"],
        "config": {"amr": {"description": "Audited MapReduce jobs.", "options": {"ui_connections": _UI_CONNECTIONS}}},
        **modules,
    }
