import sys

for line in sys.stdin:
    if len(fields := line.split()) == 4:
        host, second, path, size = fields
        for function in ("LongValueSum", "LongValueMax", "longvaluemin"):
            print(f"{function}:{host}\t{size}")
        for function in ("StringValueMax", "StringValueMin", "UniqValueCount", "ValueHistogram"):
            print(f"{function}:{host}\t{path}")
        print(f"DoubleValueSum:{host}\t{int(size) / 2**20}")
        print(f"DoubleValueSum:all\t{int(size) * 1.25}")
        print(f"ValueHistogram:all\t{path}\t{size}")
