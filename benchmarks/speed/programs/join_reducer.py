import sys

current = name = None
for line in sys.stdin:
    user, side, rest = line.rstrip("\n").split("\t")
    if side == "0":
        current, name = user, rest
    elif user == current:
        print(f"{user}\t{name}\t{rest}")
