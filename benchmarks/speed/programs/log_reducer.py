import sys
from itertools import groupby

for key, rows in groupby((line.split("\t") for line in sys.stdin), key=lambda row: row[0]):
    requests = total = 0
    for _, size in rows:
        requests += 1
        total += int(size)
    print(f"{key}\t{requests}\t{total}")
