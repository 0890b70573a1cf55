"""The sensor that waits for an audited dataset."""

from airflow_amr.sensors.dataset import AuditedDatasetSensor

__all__ = ["AuditedDatasetSensor"]
