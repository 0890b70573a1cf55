"""Reads a side file, and imports a shipped package."""

import sys
from pathlib import Path

sys.path.insert(0, ".")
from textlib import stem

common = set(Path(sys.argv[1]).read_text().split())
for line in sys.stdin:
    for word in line.split():
        if word not in common:
            print(f"{stem(word)}\t1")
