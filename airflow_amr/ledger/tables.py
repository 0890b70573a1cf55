"""The ledger's tables. A change needs a migration, and its revision in `REVISION`. Times are seconds since 1970."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    true,
)

REVISION = "0003"
VERSION_TABLE = "amr_version"

metadata = MetaData()

ledger = Table(
    "amr_ledger",
    metadata,
    Column("id", Text, primary_key=True),
    comment="One row: the identity of this ledger.",
)

jobs = Table(
    "amr_jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("dag_id", Text, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("task_id", Text, nullable=False),
    Column("map_index", Integer, nullable=False),
    Column("audit_task_id", Text, nullable=False),
    Column("output", Text, nullable=False, index=True),
    Column("engine", Text, nullable=False),
    Column("trust", Text, nullable=False),
    Column("drill", Boolean, nullable=False),
    Column("maps", Integer, nullable=False),
    Column("reduces", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("message", Text, nullable=False, default=""),
    Column("policy", LargeBinary),
    Column("fingerprint", Text, nullable=False),
    Column("holder", Text, nullable=False),
    Column("dataset", Text, nullable=False, default=""),
    Column("submitted", Double, nullable=False, index=True),
    Column("finished", Double),
    Column("plan", LargeBinary, nullable=False),
    Index("ix_amr_jobs_run", "dag_id", "run_id"),
)

job_inputs = Table(
    "amr_job_inputs",
    metadata,
    Column("job_id", ForeignKey(jobs.c.id), primary_key=True),
    Column("url", Text, primary_key=True, index=True),
    Column("dataset", Text, nullable=False, index=True),
    Column("is_input", Boolean, nullable=False, server_default=true()),
    Column("is_side_file", Boolean, nullable=False, server_default=false()),
    comment="Each file that a job reads, with the digest of the dataset that holds it, or ''.",
)

waves = Table(
    "amr_waves",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job_id", ForeignKey(jobs.c.id), nullable=False, index=True),
    Column("live", Boolean, nullable=False),
    Column("record", LargeBinary, nullable=False),
)

attempts = Table(
    "amr_attempts",
    metadata,
    Column("job_id", ForeignKey(jobs.c.id), primary_key=True),
    Column("task", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("wave_id", ForeignKey(waves.c.id), nullable=False),
    Column("input", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("reason", Text, nullable=False, default=""),
    Column("worker", Text, nullable=False, default="", index=True),
    Column("started", Double),
    Column("ended", Double),
    Column("receipt_digest", Text, nullable=False, default=""),
    Column("seed", Text, nullable=False, default=""),
    Column("units", BigInteger, nullable=False, default=0),
    Column("replayed", BigInteger, nullable=False, default=0),
    Column("audit_seconds", Double, nullable=False, default=0),
    Column("blame", Text, nullable=False, default=""),
    Column("evidence", Text, nullable=False, default=""),
    Column("receipt_entry", BigInteger),
    Column("verdict_entry", BigInteger),
    Column("differences", LargeBinary),
    Column("stderr", Text, nullable=False, default=""),
    Column("counters", LargeBinary),
    Column("partitions", LargeBinary, comment="A map's list of segments, kept only until its job has ended."),
    Column("methods", Text, nullable=False, default="", comment="How each stage was audited, as in map:sample."),
    Index(  # all that the pages add up, so that they never read the rows
        "ix_amr_attempts_tally",
        *("job_id", "state", "worker", "methods"),
        *("task", "started", "ended", "audit_seconds", "units", "replayed", "verdict_entry"),
    ),
)

trial_runs = Table(
    "amr_trial_runs",
    metadata,
    Column("job_id", ForeignKey(jobs.c.id), primary_key=True),
    Column("attempt", Text, primary_key=True),
    Column("place", Integer, primary_key=True),
    Column("side", Text, nullable=False),
    Column("worker", Text, nullable=False),
    Column("result", Text, nullable=False),
    Column("receipt", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("receipt_entry", BigInteger),
)

chain = Table(
    "amr_chain",
    metadata,
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("hash", Text, nullable=False),
    Column("envelope", LargeBinary, nullable=False),
    comment="Every receipt, verdict and manifest. Each hash covers the one before.",
)

datasets = Table(
    "amr_datasets",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("job_id", ForeignKey(jobs.c.id), nullable=False, index=True),
    Column("output", Text, nullable=False, index=True),
    Column("accountability", Double),
    Column("rows", BigInteger, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("published", Double, nullable=False),
    Column("replaced", Double),
    Column("metadata_folder", Text, nullable=False),
    comment="accountability: null if unaudited, 0 if a stage was not replayed. metadata_folder: '' once gone.",
)

keys = Table(
    "amr_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("holder", Text, primary_key=True),
    Column("pem", Text, nullable=False),
    Column("enrolled", Double, nullable=False),
    comment="Public keys, past ones too. The holder is a worker's name, or '' for the auditors.",
)

workers = Table(
    "amr_workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("standing", Text, nullable=False),
    Column("since", Double, nullable=False),
)

worker_events = Table(
    "amr_worker_events",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("worker", Text, nullable=False, index=True),
    Column("time", Double, nullable=False),
    Column("standing", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("job_id", Text, nullable=False),
)

notices = Table(
    "amr_notices",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("subject", Text, primary_key=True),
    comment="What notifiers and metrics have been told of each job.",
)
