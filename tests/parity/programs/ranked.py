"""A heading, then a running number for each key."""

import sys
from itertools import groupby

print("rank\tword")
for rank, (key, _) in enumerate(groupby(line.split("\t")[0] for line in sys.stdin), 1):
    print(f"{rank}\t{key}")
