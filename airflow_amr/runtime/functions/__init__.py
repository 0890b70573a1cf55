"""The program that runs a user's Python function as a mapper, combiner or reducer."""
