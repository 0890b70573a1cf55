"""The base of every value, and the field types that bound what a worker may claim."""

from typing import Annotated, Literal

import msgspec

Stage = Literal["map", "combine", "reduce"]
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class Value(msgspec.Struct, frozen=True, omit_defaults=True):
    """Immutable, compared by content, and stored as JSON. Defaults are left out, so a stored default never changes."""


class Blob(Value):
    """Bytes known by their SHA-256."""

    digest: Digest
    size: Count
