"""Measurements. Speed is judged here, as ratios within one run, and never in tests."""
