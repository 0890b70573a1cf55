"""Tries each part of a slice as a job would use it, but binds the ledger to no key: the settings may be a draft."""

import secrets

from airflow_amr.ledger import keys
from airflow_amr.slice.outages import storage_outages
from airflow_amr.slice.slice import Slice
from airflow_amr.storage.signing import SigningKey


def check_up(amr: Slice) -> str:
    """What was found. The first part that does not work raises its own error."""
    with storage_outages():
        ledger, key = amr.ledger.id, _check_key(amr)
        probe = f"{amr.root}/work/checkup-{secrets.token_hex(4)}"
        amr.storage.make_folder(probe)
        amr.storage.remove(probe)
        nodes = amr.engine.workers() if amr.settings.engine == "hadoop" else None
    engine = "The engine is embedded" if nodes is None else f"Hadoop has {len(nodes):,} nodes up"
    shared = f"The ledger {ledger[:8]} answers" if amr.settings.ledger_url else "The ledger is in the slice's home"
    return f"{engine}, and the root is writable. {shared}. {key}"


def _check_key(amr: Slice) -> str:
    if not amr.settings.signing_key:
        return "The key is in the slice's home, so only machines that share that folder can use the slice."
    key = SigningKey.from_pem(amr.settings.signing_key).public
    with amr.ledger.reading() as db:
        keys.is_enrolled(db, keys.AUDITORS, key)  # this refuses another slice's ledger
    return f"The key is {key.id[:8]}."
