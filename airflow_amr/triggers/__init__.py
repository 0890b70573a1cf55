"""What the triggerer runs while a task is deferred."""

from airflow_amr.triggers.dataset import DatasetTrigger
from airflow_amr.triggers.wave import WaveTrigger

__all__ = ["DatasetTrigger", "WaveTrigger"]
