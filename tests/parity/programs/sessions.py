"""Needs each host's visits together and in order of time."""

import sys
from itertools import groupby, pairwise

for host, rows in groupby((line.split("\t") for line in sys.stdin), lambda row: row[0]):
    seconds = [int(row[1]) for row in rows]
    gaps = sum(later - earlier > 5000 for earlier, later in pairwise(seconds))
    print(host, seconds[0], seconds[-1], gaps + 1, sep="\t")
