"""Which input records made which output records."""
