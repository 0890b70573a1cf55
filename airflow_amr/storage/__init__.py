"""File systems, files that are known by their digests, and record formats."""
