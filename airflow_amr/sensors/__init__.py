"""Sensors that wait for audited datasets."""
