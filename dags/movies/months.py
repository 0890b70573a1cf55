"""Keeps the counts of November and December."""

import sys

for line in sys.stdin:
    if line.split("\t")[2] in ("11", "12"):
        sys.stdout.write(line)
