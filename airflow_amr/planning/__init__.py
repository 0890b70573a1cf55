"""From a Hadoop Streaming command line to a list of tasks."""
