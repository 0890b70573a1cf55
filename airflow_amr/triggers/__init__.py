"""Triggers behind the deferrable operators and sensors."""
