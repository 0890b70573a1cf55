"""The replicated join: `title, rating, month, 1` for each n-gram that is in titles.txt."""

import sys

with open("titles.txt", "rb") as file:  # noqa: PTH123
    titles = {line.strip() for line in file}

for line in sys.stdin.buffer:
    ngram, rating, datetime, _ = line.split(b"\t", 3)
    if ngram in titles:
        sys.stdout.buffer.write(b"%s\t%s\t%s\t1\n" % (ngram, rating, datetime[5:7]))
