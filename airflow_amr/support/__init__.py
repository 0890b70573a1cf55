"""Signing, byte strings and columns. Nothing here knows of MapReduce."""
