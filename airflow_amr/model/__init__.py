"""Values only: nothing here does I/O."""
