"""The hook that turns an Airflow connection into a slice."""

from airflow_amr.hooks.amr import AmrHook

__all__ = ["AmrHook"]
