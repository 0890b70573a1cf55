"""What Airflow learns about this provider. It asks before its own settings are ready, so this imports nothing of it."""

from importlib.metadata import entry_points
from typing import Any


def _field(label: str, description: str, kind: str = "string", **schema: Any) -> dict[str, Any]:
    return {"label": label, "description": description, "schema": {"type": [kind, "null"], **schema}}


CONNECTION_FIELDS = {
    "engine": _field(
        "Engine", "Where tasks run: on Airflow's own machine (embedded), or on Hadoop.", default="embedded"
    ),
    "root": _field("Root", "The folder for work files and evidence. A job's relative paths start here."),
    "home": _field(
        "Home",
        "A private local folder for scratch files and, unless they are set here, the signing key and the ledger. "
        "By default, $AMR_HOME/slices/ followed by the connection's id.",
    ),
    "ledger_conn_id": _field(
        "Ledger connection",
        "The id of a postgres connection for the ledger, the database of jobs, verdicts and workers. By default, the "
        "ledger is a SQLite file in the home folder.",
    ),
    "private_key": _field(
        "Signing key", "The Ed25519 private key that signs verdicts and outputs, as PEM text.", format="password"
    ),
    "key_file": _field(
        "Signing key file", "Or a private file with that key. By default, one is made in the home folder."
    ),
    "workers": _field(
        "Embedded workers", "How many the embedded engine runs. By default, one for each core.", "integer"
    ),
    "auditors": _field(
        "Auditors", "The most audit processes that one Airflow task runs. By default, one for each core.", "integer"
    ),
    "provenance": _field(
        "Provenance folder", "A folder for the files that traces read. By default, they are kept inside each output."
    ),
    "retention_days": _field(
        "Retention in days",
        "How long `amr gc` keeps blocked jobs, and the programs that traces run again. By default, 30.",
        "number",
    ),
    "replay": _field(
        "Replay",
        "How the auditor runs a job's programs again, unless the job says. Confined, the default, they can write only "
        "in their own folder and can open no connection.",
        enum=["confined", "unconfined"],
    ),
    "storage": _field(
        "Storage options", 'fsspec options by URL scheme, such as {"s3": {"profile": "logs"}}.', "object"
    ),
    "webhdfs_conn_id": _field(
        "WebHDFS connection", "The id of a webhdfs connection. Airflow then reaches HDFS through it, as its login."
    ),
    "command": _field("Hadoop command", "The path of mapred or hadoop. By default, the one on PATH."),
    "conf_dir": _field("Hadoop configuration folder", "By default, HADOOP_CONF_DIR."),
    "streaming_jar": _field("Streaming jar", "Needed only if Hadoop keeps its streaming jar in an unusual place."),
    "user": _field("Hadoop user", "The user who submits jobs. The workers run as this user."),
    "ticket_cache": _field("Kerberos ticket cache", "That user's ticket cache, if it is not Airflow's own."),
    "ca_bundle": _field("CA bundle", "A file with the authorities that signed the cluster's HTTPS certificates."),
    "python": _field(
        "Nodes' Python", "By default, the Python on the nodes' PATH that has the same version as Airflow's."
    ),
    "pack": _field(
        "Runtime pack", "An archive from `amr pack`, with the code that nodes need. By default, one is built as needed."
    ),
    "node_key": _field(
        "Nodes' key file", "Where a node keeps its own signing key, if it has one. By default, /etc/amr/worker.key."
    ),
    "properties": _field(
        "Hadoop properties", "Properties for every job, as JSON. A job's own override them.", "object"
    ),
}

_UI_CONNECTIONS = {
    "description": "The ids of more amr connections whose jobs the pages should show, separated by commas. Name "
    "those that are in a secrets backend, since Airflow cannot list them.",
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
