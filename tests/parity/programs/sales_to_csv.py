"""csv.writer ends its rows with CRLF."""

import csv
import sys

writer = csv.writer(sys.stdout)
for row in csv.reader(sys.stdin):
    writer.writerow(row[::-1])
