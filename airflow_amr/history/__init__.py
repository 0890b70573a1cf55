"""What happened: the queries behind the command, the sensor and the pages, and retention."""
