import sys

sys.stdin.read()
print(sys.argv[1:])
