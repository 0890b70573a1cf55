"""Tries each part of a slice, as a job would use it."""

import secrets

from airflow_amr.slice.outages import storage_outages
from airflow_amr.slice.slice import Slice
from airflow_amr.storage import filesystems


def check_up(amr: Slice) -> str:
    """What was found. The first part that does not work raises its own error."""
    with storage_outages():
        ledger, key = amr.ledger.id, amr.key.public.id
        probe = f"{amr.root}/work/checkup-{secrets.token_hex(4)}"
        filesystems.make_folder(probe)
        filesystems.remove(probe)
        nodes = amr.engine.workers()
    engine = "The engine is embedded" if nodes is None else f"Hadoop has {len(nodes):,} nodes up"
    return f"{engine}, {amr.root} is writable, the ledger is {ledger[:8]} and the key is {key[:8]}."
