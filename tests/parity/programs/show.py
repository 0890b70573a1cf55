"""Makes every byte that it was fed visible."""

import sys

for line in sys.stdin.buffer:
    print(line)
