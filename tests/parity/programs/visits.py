"""Prints host, second, path and size, joined by its argument."""

import sys

for line in sys.stdin:
    if len(fields := line.split()) == 4:
        print(*fields, sep=sys.argv[1] if sys.argv[1:] else "\t")
