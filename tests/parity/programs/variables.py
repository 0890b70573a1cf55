"""Prints how many lines it read, then the last part of each variable that its arguments name."""

import os
import sys

print(len(sys.stdin.readlines()), *(os.environ.get(name, "unset").rpartition("/")[2] for name in sys.argv[1:]))
