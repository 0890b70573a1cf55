import sys

next(sys.stdin)
for line in sys.stdin:
    day, customer, *_, cents = line.rstrip("\n").split(",")
    print(f"{customer}\t{cents}")
