"""Audited, traced jobs against the same programs on other engines."""
