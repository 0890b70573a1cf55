import sys
from collections import Counter

totals = Counter()
for line in sys.stdin:
    key, count = line.split("\t")
    totals[key] += int(count)
for key, total in totals.items():
    print(key, total, sep="\t")
