"""No credential reaches a job's description, a program, a log, the ledger, the output or evidence."""

import base64
import json

from airflow_amr.storage.signing import SigningKey
from tests.support import MAPPER, cheating, prose

SECRET = "hunter2-hunter2"


def test_credentials_stay_where_they_were_given(bench):
    key = SigningKey.generate().pem
    shows_environment = "import os\nprint('leaked' if 'hunter2' in repr(os.environ) else 'clean', 1, sep='\\t')\n"
    bench.word_count(prose(300), shows_environment + cheating(MAPPER, "alter"))
    environment = {
        "AMR_SIGNING_KEY": key,
        "AIRFLOW__CORE__FERNET_KEY": SECRET,
        "AIRFLOW_CONN_WAREHOUSE": f"postgres://etl:{SECRET}@warehouse/sales",
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }
    programs = ["-mapper", "python3 mapper.py", "-reducer", "cat", "-files", "mapper.py"]
    secret_properties = [f"-Dfs.s3a.secret.key={SECRET}", f"-Dssl.server.keystore.password={SECRET}"]
    done = bench.cli("run", *secret_properties, "-input", "in.txt", "-output", "out", *programs, env=environment)
    assert done.returncode == 0, done.stderr
    assert bench.lines().count(b"clean\t1") == 2
    assert list((bench.home / "evidence").iterdir())
    statements = repr(bench.last_report()).encode()  # envelopes are base64, which would hide a secret from a search
    stored = [
        path.read_bytes()
        for folder in (bench.home, bench.folder / "out")
        for path in folder.rglob("*")
        if path.is_file()
    ]
    for data in (*stored, statements, done.stdout.encode(), done.stderr.encode()):
        assert SECRET.encode() not in data
        assert key.splitlines()[1].encode() not in data


def test_whoever_reads_an_output_learns_neither_the_jobs_variables_nor_its_stderr(bench):
    bench.write("in.txt", "b\t1\na\t2\n")
    bench.write("tag.awk", '{ print "bad row: private" > "/dev/stderr"; print $1 "\\t" length(ENVIRON["TENANT"]) }')
    command = f"-Dmapreduce.map.env=OTHER={SECRET} -cmdenv TENANT={SECRET} -mapper 'awk -f tag.awk' -file tag.awk"
    outcome = bench.run(f"-input in.txt -output out {command}")
    assert "bad row: private" in outcome.attempts[0].stderr
    names = ("manifest.json", "statements.jsonl")
    envelopes = [line for name in names for line in (bench.folder / "out/_amr" / name).read_bytes().splitlines()]
    published = b"".join(base64.b64decode(json.loads(envelope)["payload"]) for envelope in envelopes)
    assert b"tag.awk" in published
    assert SECRET.encode() not in published
    assert b"private" not in published
    (traced,) = map(json.loads, bench.cli("trace", "out/part-00000:1", "--json").stdout.splitlines())
    assert (traced["line"], traced["exact"]) == (2, True)  # refining still has the variables
