import sys

for line in sys.stdin:
    for word in set(line.split()):
        print(word)
