"""Keeps a job's credentials for as long as its programs may be replayed: encrypted, and only in the audit folder.

These are the secrets that a job's programs need. For the credentials that open storage, see slice.py.
"""

from collections.abc import Mapping, Sequence

import msgspec
from cryptography.exceptions import InvalidTag

from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import Job, Order
from airflow_amr.model.plan import Plan
from airflow_amr.slice import Slice
from airflow_amr.storage.filesystems import Storage
from airflow_amr.support.signing import SigningKey, decrypt, encrypt

CREDENTIALS_NAME = "credentials-1"


def keyed_digest(amr: Slice, credentials: Mapping[str, str]) -> bytes:
    """It changes when they do. Without the slice's key, it is no help in guessing them."""
    return amr.key.secret_for(b"digest " + msgspec.json.encode(credentials))


def _job_key(key: SigningKey, job: Job) -> bytes:
    return key.secret_for(f"cipher {job.id}".encode())


def keep_credentials(amr: Slice, plan: Plan, credentials: Mapping[str, str]) -> None:
    if credentials:
        with amr.storage.open_write(f"{plan.audit_folder}/{CREDENTIALS_NAME}") as stream:
            stream.write(encrypt(_job_key(amr.key, plan.job), msgspec.json.encode(credentials)))


def read_credentials(storage: Storage, key: SigningKey, job: Job, audit_folder: str) -> dict[str, str]:
    try:
        with storage.open_read(f"{audit_folder}/{CREDENTIALS_NAME}") as stream:
            text = decrypt(_job_key(key, job), stream.read())
    except (FileNotFoundError, InvalidTag, ValueError):
        raise UsageError(
            f"The credentials of job {job.id} cannot be read: either the signing key has been replaced since the job "
            "was submitted, or their file is damaged or gone. Run the job again."
        ) from None
    return msgspec.json.decode(text, type=dict[str, str])


def with_credentials(amr: Slice, plan: Plan, orders: Sequence[Order]) -> tuple[Order, ...]:
    """The orders as they are handed to whoever runs their programs."""
    if not plan.job.recipe.credentials:
        return tuple(orders)
    credentials = read_credentials(amr.storage, amr.key, plan.job, plan.audit_folder)
    return tuple(order.given(credentials) for order in orders)
