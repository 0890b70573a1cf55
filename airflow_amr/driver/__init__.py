"""A job's life, from submission to its end. states.py lists the states, and loop.py is where to begin reading."""
