"""Runs a user's program as Hadoop Streaming would, and notes what it printed for each record."""
