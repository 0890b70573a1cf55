"""A record is several lines, ended by a blank one."""

import sys

card = {}
for line in sys.stdin:
    if line.strip():
        name, value = line.strip().split(": ")
        card[name] = value
    elif card:
        print(f"{card['town']}\t{card['age']}")
        card = {}
