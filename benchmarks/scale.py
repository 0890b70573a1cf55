"""Jobs of awkward shapes, checked against an independent count: `python -m benchmarks.scale [FILESxREDUCERS ...]`."""

import sys
import tempfile
import time

from tests.bench import WORD_COUNT, Bench, count_words, prose


def measure(files: int, reducers: int) -> float:
    with tempfile.TemporaryDirectory() as folder, Bench(folder) as bench:
        texts = [prose(100, seed=number) for number in range(files)]
        bench.word_count("")
        for number, text in enumerate(texts):
            bench.write(f"in/{number}.txt", text)
        began = time.perf_counter()
        bench.run(WORD_COUNT.replace("in.txt", "in").replace("Tasks 2", f"Tasks {reducers}"))
        seconds = time.perf_counter() - began
        if bench.lines() != count_words("".join(texts)):
            raise SystemExit("The output is wrong.")
    return seconds


if __name__ == "__main__":
    for shape in sys.argv[1:] or ["1000x100", "10000x2"]:
        files, reducers = map(int, shape.split("x"))
        print(f"{files:,} files, {reducers} reducers: {measure(files, reducers):.0f} s")
