"""What a worker runs. Replays go through it too."""
