"""What makes one slice: its engine, folders, ledger and key."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from airflow_amr.model.cluster import ClusterSettings
from airflow_amr.model.errors import UsageError
from airflow_amr.model.value import Value
from airflow_amr.planning.credentials import refuse_in_url

_FROM_ENVIRONMENT = (
    "root",
    "engine",
    "ledger_url",
    "workers",
    "auditors",
    "signing_key",
    "provenance",
    "retention_days",
    "replay",
)


class Settings(Value, forbid_unknown_fields=True):
    home: str
    """A private local folder: scratch files and, unless they are given, the key, the ledger and the root."""
    engine: Literal["embedded", "hadoop"] = "embedded"
    root: str = ""
    """The folder of work files and evidence, and the base of relative data paths. On Hadoop, ~/amr on HDFS."""
    ledger_url: str = ""
    workers: int = 0
    """Of the embedded engine. With 0, one for each core."""
    auditors: int = 0
    """The most that audit at once. With 0, one for each core."""
    signing_key: str = ""
    """The auditors' private key, as PEM text."""
    provenance: str = ""
    """A folder that keeps provenance apart from the outputs."""
    retention_days: float = 30
    replay: Literal["confined", "unconfined"] = "confined"
    """For the stages whose replay a job does not set."""
    cluster: ClusterSettings = ClusterSettings()
    storage: dict[str, dict[str, Any]] = {}
    """File systems' options, by scheme."""

    def __repr__(self) -> str:
        return f"Settings(home={self.home!r}, engine={self.engine!r})"  # the rest may hold credentials

    @classmethod
    def build(cls, values: dict[str, Any]) -> "Settings":
        """From values as a person writes them. Empty ones take their defaults."""
        given = {name: value for name, value in values.items() if value not in (None, "")}
        try:
            settings = msgspec.convert({"home": default_home()} | given, cls, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"The slice's settings are mistaken: {error}.") from None
        if min(settings.workers, settings.auditors, settings.retention_days) < 0:
            raise UsageError("workers, auditors and retention_days cannot be negative.")
        refuse_in_url(settings.root)
        refuse_in_url(settings.provenance)
        if hdfs := settings.cluster.hdfs_options(settings.storage.get("hdfs", {})):
            settings = msgspec.structs.replace(settings, storage=settings.storage | {"hdfs": hdfs})
        return msgspec.structs.replace(settings, home=str(Path(settings.home).expanduser().absolute()))

    @classmethod
    def from_environment(cls, **overrides: Any) -> "Settings":
        """AMR_HOME, AMR_ROOT, AMR_LEDGER_URL and so on."""
        values = {name: os.environ.get(f"AMR_{name.upper()}") for name in _FROM_ENVIRONMENT}
        return cls.build(values | {name: value for name, value in overrides.items() if value is not None})


def default_home() -> str:
    return os.environ.get("AMR_HOME") or f"{os.environ.get('AIRFLOW_HOME') or '~/airflow'}/amr"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
