import sys

known = town = None
for line in sys.stdin:
    customer, tag, value = line.rstrip("\n").split("\t")
    if tag == "0":
        known, town = customer, value
    else:
        print(customer, town if customer == known else "unknown", value, sep="\t")
