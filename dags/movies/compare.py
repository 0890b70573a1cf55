"""The full outer join of the two months: `title, rating, november, december`, with 0 for a month that has no count."""

import sys
from itertools import groupby

for (title, rating), rows in groupby((line.split("\t") for line in sys.stdin), lambda row: row[:2]):
    counts = {month: int(count) for _, _, month, count in rows}
    print(title, rating, counts.get("11", 0), counts.get("12", 0), sep="\t")
