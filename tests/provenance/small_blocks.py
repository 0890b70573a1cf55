"""Workers and auditors load this first, so that a small job has many column blocks and many pages."""

from airflow_amr.provenance import column_file, index
from airflow_amr.support import columns

SIZES = ((columns, "BLOCK_LENGTH", 8), (column_file, "BLOCK_LENGTH", 8), (index, "PAGE_BYTES", 64))

if __name__ == "small_blocks":
    for setting in SIZES:
        setattr(*setting)
