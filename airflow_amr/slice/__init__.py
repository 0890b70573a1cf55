"""One tenant's settings, the loop that drives its jobs, and the queries that the CLI and UI share."""
