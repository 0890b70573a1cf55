"""The simulator of misbehaving workers. Drills, the tests and the detection benchmark all use it."""
