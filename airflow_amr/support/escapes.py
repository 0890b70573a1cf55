"""Lets any text be one field of a line, by showing the characters that would end it as Unicode's control pictures.

A backslash, the usual escape, is common in real text, and a script that printed one would have to know to double it.
"""

import re

NULL = "␀"
_CONTROLS = "\t\n\r\x01\x02\x03\x04\x1f"
_PICTURES = [chr(0x2400 + ord(control)) for control in _CONTROLS]
# Applied in this order, and undone in the reverse. Text that holds a picture itself gets it back.
STEPS = [
    *((picture, f"␛{index:x}") for index, picture in enumerate(["␛", NULL, *_PICTURES])),
    *zip(_CONTROLS, _PICTURES, strict=True),
]
_SPECIAL = re.compile(f"[{''.join(old for old, _ in STEPS)}]")


def escape(text: str, keep: str = "") -> str:
    if (text.isascii() and text.isprintable()) or not _SPECIAL.search(text):
        return text
    for old, new in STEPS:
        text = text if old == keep else text.replace(old, new)
    return text


def unescape(text: str) -> str:
    if not text.isascii() and _SPECIAL.search(text):
        for old, new in reversed(STEPS):
            text = text.replace(new, old)
    return text
