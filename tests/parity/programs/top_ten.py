import sys
from collections import Counter

totals = Counter(line.split("\t")[0] for line in sys.stdin)
for word, total in sorted(totals.items(), key=lambda item: (-item[1], item[0]))[:10]:
    print(f"{total}\t{word}")
