import pyarrow.compute as pc

from airflow_amr.functions import batch


@batch
def mapper(rows):
    split = pc.ascii_split_whitespace(rows["line"])
    words, sources = pc.list_flatten(split), pc.list_parent_indices(split)
    lengths = pc.binary_length(words)
    kept = lengths.cast("bool")  # a line that begins or ends with a space gives an empty word
    return {"word": words.filter(kept), "count": pc.sign(lengths.filter(kept)), "source_row": sources.filter(kept)}


@batch
def reducer(rows):
    return rows.group_by("source_row", use_threads=False).aggregate([("key", "one"), ("value", "sum")])
