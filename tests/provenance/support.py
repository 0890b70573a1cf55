from airflow_amr.ledger import datasets
from airflow_amr.provenance.column_file import ColumnFile, encode_columns
from airflow_amr.storage.filesystems import LOCAL

AWK_MAPPER = '{ for (i = 1; i <= NF; i++) print $i "\\t1" }'
AWK_REDUCER = 'NR > 1 && $1 != key { print key "\\t" n; n = 0 } { key = $1; n += $2 } END { if (NR) print key "\\t" n }'
AWK_WORD_COUNT = "-input in.txt -output out -mapper 'awk -f m.awk' -reducer 'awk -f r.awk' -files m.awk,r.awk"
RECOUNT = "-mapper 'python3 mapper.py' -reducer 'python3 reducer.py' -files mapper.py,reducer.py"


def awk_job(bench, text, mapper=AWK_MAPPER, reducer=AWK_REDUCER):
    """Write the files that AWK_WORD_COUNT names."""
    for name, content in (("in.txt", text), ("m.awk", mapper), ("r.awk", reducer)):
        bench.write(name, content)


def job_at(bench, output):
    with bench.amr.ledger.reading() as db:
        return datasets.current_at(db, str(bench.folder / output)).job_id


def lines_holding(text, word):
    return [number for number, line in enumerate(text.split("\n"), 1) if word in line.split()]


def numbers(answer):
    return [record.line for record in answer]


def kinds(answer):
    return {note.kind for note in answer.notes}


def packed(tmp_path, **named):
    data = b"".join(encode_columns(named))
    (tmp_path / "packed").write_bytes(data)
    return ColumnFile(LOCAL, str(tmp_path / "packed"), len(data)).columns
