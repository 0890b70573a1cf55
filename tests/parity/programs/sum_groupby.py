import sys
from itertools import groupby

for key, rows in groupby((line.rstrip("\n").split("\t") for line in sys.stdin), lambda row: row[0]):
    sys.stdout.write(f"{key}\t{sum(int(row[1]) for row in rows)}\n")
