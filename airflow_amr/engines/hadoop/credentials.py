"""Getting a job's credentials to its containers, and not to a barred host.

YARN copies a wave's files to every host on which it starts a container, and cannot be told to leave one out. So a wave
that has hosts to avoid carries its credentials encrypted. A container asks for the key by putting a public key of its
own in its status. Whoever follows the wave answers, through the work folder, if the master says that the host is
allowed. Only that container can read the answer.
"""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from airflow_amr.model.errors import OutageError
from airflow_amr.storage.blobs import write_at_once
from airflow_amr.storage.encryption import decrypt, encrypt
from airflow_amr.storage.filesystems import Storage

PATIENCE_SECONDS = 600
"""Long enough for a retry, or a triggerer, to take up a wave that nobody is following."""

_REQUEST = "waiting for the job's credentials as "
_PUBLIC_BYTES, _MOST_ANSWER_BYTES = 32, 256


def encrypt_credentials(key: bytes, credentials: Mapping[str, str]) -> bytes:
    return encrypt(key, msgspec.json.encode(credentials))


def obtain_credentials(storage: Storage, work: str, encrypted: bytes, say: Callable[[str], None]) -> dict[str, str]:
    """In a container: ask for the key and wait for it. `say` sets the container's status."""
    own = X25519PrivateKey.generate()
    request = own.public_key().public_bytes_raw().hex()
    say(_REQUEST + request)
    url, began = _answer_url(work, request), time.monotonic()
    while not storage.exists(url):
        if (waited := time.monotonic() - began) > PATIENCE_SECONDS:
            raise OutageError(
                f"The container was not given the job's credentials within {PATIENCE_SECONDS} s. "
                "Check that the job's task, or the triggerer if it is deferred, is running."
            )
        time.sleep(0.2 + waited / 50)
    with storage.open_read(url) as file:
        answer = file.read(_MOST_ANSWER_BYTES)
    try:
        key = decrypt(_shared_key(own, answer[:_PUBLIC_BYTES]), answer[_PUBLIC_BYTES:])
        return msgspec.json.decode(decrypt(key, encrypted), type=dict[str, str])
    except (InvalidTag, ValueError):
        raise OutageError(
            "The key that the container was given does not open the job's credentials. "
            "Check that Airflow's workers and its triggerer have the same slice key."
        ) from None


def request_in(status: str) -> str | None:
    """The public key with which a container asks, if it does."""
    found = re.match(_REQUEST + "([0-9a-f]{64})", status)
    return found[1] if found else None


def answer(storage: Storage, work: str, request: str, key: bytes) -> None:
    own, url = X25519PrivateKey.generate(), _answer_url(work, request)
    with suppress(ValueError):  # No container of ours asks with a public key that is invalid.
        text = own.public_key().public_bytes_raw() + encrypt(_shared_key(own, bytes.fromhex(request)), key)
        if not storage.exists(url):  # Replacing an earlier follower's answer would fail whoever is reading it.
            write_at_once(storage, url, text)


def _answer_url(work: str, request: str) -> str:
    return f"{work}/key-{request}"


def _shared_key(own: X25519PrivateKey, other: bytes) -> bytes:
    shared = own.exchange(X25519PublicKey.from_public_bytes(other))
    return blake3(shared, derive_key_context="airflow-amr container credentials 1").digest()
