"""After a bad line it prints the previous line's values again."""

import contextlib
import sys

host = size = "0"
for line in sys.stdin:
    with contextlib.suppress(ValueError):
        host, second, path, size = line.split()
    print(f"{host}\t{size}")
