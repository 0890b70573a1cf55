"""Lets any text be one field of a line, by showing the characters that would end it as Unicode's control pictures.

A backslash, the usual escape, is common in real text, and a script that printed one would have to know to double it.
"""

import re

import numpy as np
import pyarrow.compute as pc

from airflow_amr.storage.lines import Binaries, bytes_of

NULL = "␀"
_CONTROLS = "\t\n\r\x01\x02\x03\x04\x1f"
_PICTURES = [chr(0x2400 + ord(control)) for control in _CONTROLS]
# Applied in this order, and undone in the reverse. Text that holds a picture itself gets it back.
_STEPS = [
    *((picture, f"␛{index:x}") for index, picture in enumerate(["␛", NULL, *_PICTURES])),
    *zip(_CONTROLS, _PICTURES, strict=True),
]
_PICTURE_PREFIX = NULL.encode()[:2]
_SPECIAL = re.compile(f"[{''.join(old for old, _ in _STEPS)}]")


def escape(text: str, keep: str = "") -> str:
    if (text.isascii() and text.isprintable()) or not _SPECIAL.search(text):
        return text
    for old, new in _STEPS:
        text = text if old == keep else text.replace(old, new)
    return text


def unescape(text: str) -> str:
    if not text.isascii() and _SPECIAL.search(text):
        for old, new in reversed(_STEPS):
            text = text.replace(new, old)
    return text


def escape_all(texts: Binaries, keep: str = "") -> Binaries:
    codes = np.frombuffer(bytes_of(texts), np.int8)
    if codes.min(initial=32) < 32:  # a control character, or one beyond ASCII
        data = codes[codes < 32].tobytes()
        for old, new in _STEPS:
            if old != keep and old.encode() in data:
                texts = pc.replace_substring(texts, old, new)
    return texts


def unescape_all(texts: Binaries) -> Binaries:
    if _PICTURE_PREFIX in bytes(bytes_of(texts)):
        for old, new in reversed(_STEPS):
            texts = pc.replace_substring(texts, new, old)
    return texts
