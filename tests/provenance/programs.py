"""Pure map and reduce functions. The oracle calls them, and jobs run this file: `programs.py FUNCTION [STYLE]`."""

import sys
from itertools import groupby, pairwise


def words(line):
    return [f"{word}\t1" for word in line.split()]


def initials(line):
    return [f"{word[0]}\t{len(word)}" for word in line.split() if word[-1] in "02468"]


def first_word(line):
    return [f"{line.split()[0]}\t{len(line)}"] if line.split() else []


def pairs(line):
    found = line.split()
    return [f"{one}-{other}\t2" for one, other in pairwise(found)][:2]


def total(key, values):
    return [f"{key}\t{sum(map(int, values))}"]


def greatest(key, values):
    return [f"{key}\t{max(map(int, values))}"]


def frequent(key, values):
    return [f"{key}\t{len(values)}"] if len(values) > 1 else []


def join(key, values):
    """Each small value with each large one."""
    numbers = sorted(set(map(int, values)))
    return [f"{key}\t{small} {large}" for small in numbers[:2] for large in numbers[2:4]]


MAPPERS = (words, initials, first_word, pairs)
REDUCERS = (total, greatest, frequent, join)
COMBINERS = (total, greatest)


def main(name, style="streaming"):
    function = globals()[name]
    if function in MAPPERS:
        printed = (row for line in sys.stdin for row in function(line.rstrip("\n")))
    else:
        grouped = groupby((line.rstrip("\n").split("\t") for line in sys.stdin), key=lambda pair: pair[0])
        groups = ((key, [value for _, value in rows]) for key, rows in grouped)
        if style == "at-end":
            groups = sorted(groups, key=lambda group: group[0][::-1])
        printed = (row for key, values in groups for row in function(key, values))
    for row in printed:
        print(row)


if __name__ == "__main__":
    main(*sys.argv[1:])
