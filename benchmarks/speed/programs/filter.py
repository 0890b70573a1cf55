import re
import sys

server_error = re.compile(r'"status":5\d\d')
for line in sys.stdin:
    if server_error.search(line):
        print("error", line, sep="\t", end="")
