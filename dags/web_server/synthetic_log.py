"""A made-up day of a web server's access log, in the Common Log Format. A day always gives the same lines."""

import random
from datetime import UTC, datetime, timedelta

# Each path with its share of the requests, and the chance that one fails.
PATHS = {"/": (40, 0.001), "/search": (25, 0.01), "/cart": (15, 0.01), "/checkout": (5, 0.1), "/logo.png": (15, 0)}


def synthetic_log(day, requests=20_000):
    draw, midnight = random.Random(day), datetime.fromisoformat(day).replace(tzinfo=UTC)
    for number, path in enumerate(draw.choices(list(PATHS), [share for share, _ in PATHS.values()], k=requests)):
        time = midnight + timedelta(days=number / requests)
        query = f"?q={draw.randrange(1000)}" if path == "/search" else ""
        failed, cached = draw.random() < PATHS[path][1], draw.random() < 0.2
        answer = "500 120" if failed else "304 -" if cached else f"200 {draw.randrange(200, 20_000)}"
        line = f'192.0.2.{draw.randrange(256)} - - [{time:%d/%b/%Y:%H:%M:%S %z}] "GET {path}{query} HTTP/1.1" {answer}'
        yield (line[:30] if draw.random() < 0.001 else line) + "\n"  # real logs have torn lines too
