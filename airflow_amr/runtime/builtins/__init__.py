"""Programs that stand in for the Java classes of Hadoop's library."""

FIELD_MARK = b"\0\x1f\0"
"""Separates key from value on the way in and out, since a key may hold tabs."""
