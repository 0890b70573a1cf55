"""Operators that run and audit streaming jobs."""
