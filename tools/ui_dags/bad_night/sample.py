"""Keeps half of the lines, by a coin that no replay can toss again."""

import secrets
import sys

for line in sys.stdin:
    if secrets.randbelow(2):
        print(line, end="")
