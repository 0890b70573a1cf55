"""Adds up the last field of the lines that agree in all the others."""

import sys
from itertools import groupby

for key, rows in groupby((line.rsplit("\t", 1) for line in sys.stdin), lambda row: row[0]):
    print(f"{key}\t{sum(int(count) for _, count in rows)}")
