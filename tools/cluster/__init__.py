"""A real Hadoop on one machine, from Maven artifacts. `python -m tools.cluster --help` lists the commands."""
