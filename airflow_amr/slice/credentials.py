"""Keeps a job's credentials from its submission to its end: encrypted, in the audit folder, and nowhere else."""

import secrets
from collections.abc import Mapping, Sequence

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import Order
from airflow_amr.model.plan import Plan
from airflow_amr.slice.slice import Slice

_NAME, _NONCE_BYTES = "credentials-1", 12


def keyed_digest(amr: Slice, credentials: Mapping[str, str]) -> bytes:
    """It changes when they do. Without the slice's key, it is no help in guessing them."""
    return amr.key.secret_for(b"digest " + msgspec.json.encode(credentials))


def _cipher(amr: Slice, plan: Plan) -> AESGCM:
    return AESGCM(amr.key.secret_for(f"cipher {plan.job.id}".encode()))


def keep_credentials(amr: Slice, plan: Plan, credentials: Mapping[str, str]) -> None:
    if credentials:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        with amr.storage.open_write(f"{plan.audit_folder}/{_NAME}") as stream:
            stream.write(nonce + _cipher(amr, plan).encrypt(nonce, msgspec.json.encode(credentials), None))


def with_credentials(amr: Slice, plan: Plan, orders: Sequence[Order]) -> tuple[Order, ...]:
    """The orders as they are handed to whoever runs their programs."""
    if not plan.job.recipe.credentials:
        return tuple(orders)
    try:
        with amr.storage.open_read(f"{plan.audit_folder}/{_NAME}") as stream:
            text = _cipher(amr, plan).decrypt(stream.read(_NONCE_BYTES), stream.read(), None)
    except (FileNotFoundError, InvalidTag, ValueError):
        raise UsageError(
            f"The credentials of job {plan.job.id} cannot be read: the slice's key was rotated while it ran, or their "
            "file is damaged. Run the job again."
        ) from None
    credentials = msgspec.json.decode(text, type=dict[str, str])
    return tuple(order.given(credentials) for order in orders)
