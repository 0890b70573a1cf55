import json
import sys

for line in sys.stdin:
    event = json.loads(line)
    print(f"{event['service']}/{event['status']}\t{event['bytes']}")
