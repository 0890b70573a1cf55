import os
import sys

is_customers = os.environ["map_input_file"].endswith("customers.tsv")  # noqa: SIM112
for line in sys.stdin:
    if is_customers:
        customer, town = line.split()
        print(f"{customer}\t0\t{town}")
    elif not line.startswith("day"):
        fields = line.strip().split(",")
        print(f"{fields[1]}\t1\t{fields[-1]}")
