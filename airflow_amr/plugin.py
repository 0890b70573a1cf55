"""Registers the pages with Airflow."""

from airflow.plugins_manager import AirflowPlugin


class AmrPlugin(AirflowPlugin):
    name = "amr"
