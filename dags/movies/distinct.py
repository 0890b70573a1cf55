"""Prints each run of equal lines once."""

import sys
from itertools import groupby

for line, _ in groupby(sys.stdin.buffer):
    sys.stdout.buffer.write(line)
