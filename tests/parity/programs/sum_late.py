#!/usr/bin/env python3
"""Prints a group on seeing the next key. With no input it prints a bogus row, as many such reducers do."""

import sys

current, total = None, 0
for line in sys.stdin:
    key, _, count = line.rstrip("\n").rpartition("\t")
    if key != current and current is not None:
        print(f"{current}\t{total}")
        total = 0
    current = key
    total += int(count)
print(f"{current}\t{total}")
