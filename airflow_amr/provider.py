"""What Airflow learns about this provider."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {"package-name": "airflow-amr", "name": "AMR", "description": "Audited, traced Hadoop Streaming jobs."}
