"""File systems, record formats, digests and signatures."""
