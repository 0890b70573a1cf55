import sys

for line in sys.stdin:
    sys.stderr.write(f"reporter:counter:Text,Words,{len(line.split())}\nreporter:status:reading\n{'noise ' * 200}\n")
    print(f"{len(line.split())}\t1")
