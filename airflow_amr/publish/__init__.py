"""Puts a job's output in place, and verifies one that is."""
