"""In-mapper combining, flushed whenever the table fills."""

import sys
from collections import Counter

counts = Counter()


def flush():
    for word, count in counts.items():
        print(f"{word}\t{count}")
    counts.clear()


for line in sys.stdin:
    counts.update(line.split())
    if len(counts) > 500:
        flush()
flush()
