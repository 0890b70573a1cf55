"""Engines run a wave, avoid named workers, and say who ran what."""
