"""`title, year` to `title` in lower case. Given a year, it leaves out films released after it."""

import sys

from words import words_of

sys.stdin.reconfigure(errors="replace")
for line in sys.stdin:
    title, _, year = line.partition("\t")
    if title.strip() and (len(sys.argv) < 2 or int(year) <= int(sys.argv[1])):
        print(" ".join(words_of(title)))
