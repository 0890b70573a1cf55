"""Word count's mapper, as it would run if local-1 had a bit stuck in its memory."""

import os
import sys

faulty = os.environ["AMR_WORKER"] == "local-1"
for line in sys.stdin:
    for word in line.split("\t")[-1].split():
        print(f"{word}\t{9 if faulty and len(line) % 16 == 0 else 1}")
