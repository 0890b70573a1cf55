"""Eager: prints a key as soon as it sees it."""

import sys

previous = None
for line in sys.stdin:
    key = line.split("\t")[0]
    if key != previous:
        print(key)
    previous = key
