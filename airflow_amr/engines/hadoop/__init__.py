"""The engine that runs waves as streaming jobs on YARN. Nodes import this package too, so it imports nothing."""
