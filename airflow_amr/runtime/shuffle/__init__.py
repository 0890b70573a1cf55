"""Partitions, sorts, stores and merges map output."""
