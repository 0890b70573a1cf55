"""A job that is given credentials in every way that there is, and a search for them."""

import base64
import re
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.bench import cheating

CANARY = "canary-7f3a"
CANARY_OPTIONS = [
    *("-cmdenv", f"SALT_SECRET={CANARY}-salt", "-cmdenv", f"DB=postgresql://etl:{CANARY}-url@db/sales"),
    *("-cmdenv", f"LOGIN={CANARY}-declared", "--secret", "LOGIN"),
    *("-D", f"api.key={CANARY}-property", "-D", f"mapreduce.map.env=A=1,API_TOKEN={CANARY}-stage"),
    *(
        "-D",
        f"fs.s3a.secret.key={CANARY}-hadoop",
        "-mapper",
        f"python3 mapper.py --token {CANARY}-word -p{CANARY}-declared",
    ),
]
# Its output depends on one credential. It shows the others on stderr, and on a worker checks that it has them all.
CANARY_MAPPER = cheating(
    """
import os, sys
given = [*sys.argv[2:], *map(os.environ.get, ("DB", "api_key", "API_TOKEN", "fs_s3a_secret_key"))]
if worker != "auditor":
    assert [each.split("7f3a-")[1] for each in given] == "word declared url@db/sales property stage hadoop".split()
assert "7f3a-host" not in repr(os.environ)
sys.stderr.write(f"{given}\\nreporter:counter:logins,{given[0]},1\\nreporter:status:{given[1]}\\n")
for line in sys.stdin:
    print(f"{len(line)}\\t{len(os.environ['SALT_SECRET'])}")
""",
    "alter",
)


def canary_output(text):
    return sorted(f"{len(line)}\t{len(CANARY) + 5}".encode() for line in text.splitlines(keepends=True))


def files_with(text, *folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if text.encode() in _readable(path)]


def _readable(path):
    """The file's bytes, a database's values in one piece, and what any envelope among them holds."""
    data = path.read_bytes()
    if data.startswith(b"SQLite format"):
        with closing(sqlite3.connect(path)) as db:
            tables = db.execute("select name from sqlite_master where type = 'table'").fetchall()
            data += repr([db.execute(f'select * from "{name}"').fetchall() for (name,) in tables]).encode()
    payloads = re.findall(rb'"payload":"([\w+/]+)', data)
    return data + b"".join(base64.b64decode(each + b"A" * (-len(each) % 4)) for each in payloads)
