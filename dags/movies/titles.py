"""`title, year` to `title` in lower case. If RELEASED_BY is set to a year, later films are left out."""

import os
import sys

from words import words_of

last_year = os.environ.get("RELEASED_BY")
sys.stdin.reconfigure(errors="replace")
for line in sys.stdin:
    title, _, year = line.partition("\t")
    if title.strip() and (not last_year or int(year) <= int(last_year)):
        print(" ".join(words_of(title)))
