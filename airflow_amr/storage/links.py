"""Symbolic links give a local file several names. Wherever names are compared, they are compared as real paths."""

import os

from airflow_amr.storage import filesystems


def real_url(url: str) -> str:
    return os.path.realpath(url) if filesystems.is_local(url) else url
