"""Scan, sample, replay and judge: the trusted side's check of one attempt."""
