"""AES-GCM, with a fresh nonce ahead of each text."""

import secrets

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12


def encrypt(key: bytes, text: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, text, None)


def decrypt(key: bytes, encrypted: bytes) -> bytes:
    """Raises InvalidTag, or ValueError if it is cut very short."""
    return AESGCM(key).decrypt(encrypted[:_NONCE_BYTES], encrypted[_NONCE_BYTES:], None)
