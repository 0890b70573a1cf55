"""Runs a stage again, confined and under limits."""
