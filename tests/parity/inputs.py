"""The files that the jobs read, made afresh from a fixed seed."""

import bz2
import gzip
import io
import random
import zipfile
import zlib
from codecs import BOM_UTF8
from functools import cache
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
SYLLABLES = ["ka", "lo", "mi", "ne", "su", "tra", "vé", "zo", "pu", "ri", "dan", "ße", "語"]
TOWNS = ["Aberdeen", "Bergen", "Cádiz", "Delft", "Évora"]


@cache
def data_files():
    """Content by path. Files that are read together differ in length, since Hadoop breaks ties by listing order."""
    draw = random.Random(5).random  # the one method whose sequence Python promises to keep

    def below(limit):
        return int(draw() * limit)

    def word():
        return "".join(SYLLABLES[below(len(SYLLABLES))] for _ in range(1 + below(3)))

    def lines(items):
        return "".join(f"{item}\n" for item in items).encode()

    book = lines(" ".join(word() for _ in range(below(7))) for _ in range(4000))
    half = book.index(b"\n", len(book) // 3) + 1
    poem = lines(f"{word()} {word()}" for _ in range(40))
    sales = (f'2024-01-{1 + below(28):02},c{below(900)},"{word()}, {word()}",{below(9999)}' for _ in range(3000))
    visits = (
        f"h{below(700)} {second * 7919 % 30011} /{word()} {below(50000)}" if below(300) else "timed out"
        for second in range(3000)
    )
    cards = (f"name: {word()}\ntown: {TOWNS[below(5)]}\nage: {below(90)}\n" for _ in range(500))
    numbers = (f"{(number * 37 % 1009 - 500) / 8:g}\t{word()}" for number in range(1009))
    return {
        "book.txt": book,
        "poem.txt": poem,
        "empty.txt": b"",
        "sales.csv": lines(["day,customer,item,cents", *sales]),
        "customers.tsv": lines(f"c{number}\t{TOWNS[below(5)]}" for number in range(850)),
        "visits.log": lines(visits),
        "cards.txt": lines(cards),
        "numbers.tsv": lines(numbers),
        "messy.txt": BOM_UTF8 + b"bom\r\nlone\rcr\n\n\r\ntab\t\n\tfirst\nlatin \xe9\xff\nnul\0\n" + BOM_UTF8 + b"last",
        "pairs.txt": b"b=2\na=1=x\nc\ttab=3\nbare\n=empty\n",
        "boundaries.txt": b"".join(b"%07d\r\n" % number for number in range(10)) + b"x" * 60 + b"\rend\r\n" * 5,
        "members.gz": gzip.compress(book[: half + 3], mtime=0) + gzip.compress(book[half + 3 :], mtime=0),
        "book.bz2": bz2.compress(book),
        "book.deflate": zlib.compress(book),
        "days/01/a.txt": book[:half],
        "days/01/_SUCCESS": b"hidden\n",
        "days/01/.swap": b"hidden\n",
        "days/02/b.txt": book[half:],
        "days/10/it's 5% more.txt": poem,
    }


@cache
def side_files():
    """Content by path: the programs, and what they open."""
    common = " ".join(SYLLABLES).encode()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr(zipfile.ZipInfo("lists/common.txt"), common)
    programs = (path for path in sorted(PROGRAMS.rglob("*")) if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(PROGRAMS)): path.read_bytes() for path in programs} | {
        "common.txt": common,
        "lists.zip": archive.getvalue(),
    }


def write_files(folder, files):
    """None gets the execute bit."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
