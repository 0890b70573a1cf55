"""How a slice reaches its Hadoop cluster."""

from airflow_amr.model.value import Value


class ClusterSettings(Value):
    """With every default, `mapred` or `hadoop` on PATH and HADOOP_CONF_DIR are enough."""

    command: str = ""
    """The `mapred` or `hadoop` command."""
    conf_dir: str = ""
    streaming_jar: str = ""
    """For a `hadoop` command whose installation keeps that jar in an unusual place."""
    user: str = ""
    """Who submits, and so who the workers act as. It may differ from the user who publishes."""
    ticket_cache: str = ""
    """The submitter's Kerberos credentials, where they are not this process's."""
    ca_bundle: str = ""
    """The authorities that sign the certificates of the cluster's HTTPS servers."""
    python: str = ""
    """The nodes' Python. By default, the one on their PATH with this process's version, such as `python3.11`."""
    pack: str = ""
    """A local archive that `amr pack` built. By default, one is built from this process's own libraries."""
    node_key: str = "/etc/amr/worker.key"
    """Where a node keeps its signing key, if it has one. `{host}` stands for the node's name."""
    properties: dict[str, str] = {}
    """Hadoop properties for every wave. A job's own win over these."""
