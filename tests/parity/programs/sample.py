import random
import sys

random.seed(7)
for line in sys.stdin:
    if random.random() < 0.2:
        sys.stdout.write(line)
