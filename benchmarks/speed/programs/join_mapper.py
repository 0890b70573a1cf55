import sys

for line in sys.stdin:
    kind, user, rest = line.rstrip("\n").split(",", 2)
    print(f"{user}\t{0 if kind == 'user' else 1}\t{rest}")
