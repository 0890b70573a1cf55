"""The first tables."""

import uuid

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "amr_chain",
        sa.Column("position", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("hash", sa.Text(), nullable=False),
        sa.Column("envelope", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("position"),
        comment="Every receipt, verdict and manifest. Each hash covers the one before.",
    )
    op.create_table(
        "amr_jobs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("task_id", sa.Text(), nullable=False),
        sa.Column("map_index", sa.Integer(), nullable=False),
        sa.Column("audit_task_id", sa.Text(), nullable=False),
        sa.Column("output", sa.Text(), nullable=False),
        sa.Column("engine", sa.Text(), nullable=False),
        sa.Column("trust", sa.Text(), nullable=False),
        sa.Column("drill", sa.Boolean(), nullable=False),
        sa.Column("maps", sa.Integer(), nullable=False),
        sa.Column("reduces", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("policy", sa.LargeBinary(), nullable=True),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("submitted", sa.Double(), nullable=False),
        sa.Column("finished", sa.Double(), nullable=True),
        sa.Column("plan", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_amr_jobs_output"), "amr_jobs", ["output"], unique=False)
    op.create_index("ix_amr_jobs_run", "amr_jobs", ["dag_id", "run_id"], unique=False)
    op.create_index(op.f("ix_amr_jobs_submitted"), "amr_jobs", ["submitted"], unique=False)
    op.create_table(
        "amr_keys",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("pem", sa.Text(), nullable=False),
        sa.Column("enrolled", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", "holder"),
        comment="Public keys, past ones too. The holder is a worker's name, or '' for the auditors.",
    )
    op.create_table(
        "amr_ledger",
        sa.Column("id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        comment="One row: the identity of this ledger.",
    )
    op.create_table(
        "amr_notices",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "subject"),
        comment="What notifiers and metrics have been told of each job.",
    )
    op.create_table(
        "amr_worker_events",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("standing", sa.Text(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_amr_worker_events_worker"), "amr_worker_events", ["worker"], unique=False)
    op.create_table(
        "amr_workers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("standing", sa.Text(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "amr_datasets",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("output", sa.Text(), nullable=False),
        sa.Column("accountability", sa.Double(), nullable=True),
        sa.Column("rows", sa.BigInteger(), nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.Column("published", sa.Double(), nullable=False),
        sa.Column("replaced", sa.Double(), nullable=True),
        sa.Column("metadata_folder", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["job_id"],
            ["amr_jobs.id"],
        ),
        sa.PrimaryKeyConstraint("digest"),
        comment="accountability: null if unaudited, 0 if a stage was not replayed. metadata_folder: '' once gone.",
    )
    op.create_index(op.f("ix_amr_datasets_job_id"), "amr_datasets", ["job_id"], unique=False)
    op.create_index(op.f("ix_amr_datasets_output"), "amr_datasets", ["output"], unique=False)
    op.create_table(
        "amr_job_inputs",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["job_id"],
            ["amr_jobs.id"],
        ),
        sa.PrimaryKeyConstraint("job_id", "url"),
        comment="Each file that a job reads, with the digest of the dataset that holds it, or ''.",
    )
    op.create_index(op.f("ix_amr_job_inputs_dataset"), "amr_job_inputs", ["dataset"], unique=False)
    op.create_index(op.f("ix_amr_job_inputs_url"), "amr_job_inputs", ["url"], unique=False)
    op.create_table(
        "amr_waves",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("live", sa.Boolean(), nullable=False),
        sa.Column("record", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["job_id"],
            ["amr_jobs.id"],
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_amr_waves_job_id"), "amr_waves", ["job_id"], unique=False)
    op.create_table(
        "amr_attempts",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("wave_id", sa.Text(), nullable=False),
        sa.Column("input", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("started", sa.Double(), nullable=True),
        sa.Column("ended", sa.Double(), nullable=True),
        sa.Column("receipt_digest", sa.Text(), nullable=False),
        sa.Column("seed", sa.Text(), nullable=False),
        sa.Column("units", sa.BigInteger(), nullable=False),
        sa.Column("replayed", sa.BigInteger(), nullable=False),
        sa.Column("audit_seconds", sa.Double(), nullable=False),
        sa.Column("blame", sa.Text(), nullable=False),
        sa.Column("evidence", sa.Text(), nullable=False),
        sa.Column("receipt_entry", sa.BigInteger(), nullable=True),
        sa.Column("verdict_entry", sa.BigInteger(), nullable=True),
        sa.Column("differences", sa.LargeBinary(), nullable=True),
        sa.Column("stderr", sa.Text(), nullable=False),
        sa.Column("methods", sa.Text(), nullable=False, comment="How each stage was audited, as in map:sample."),
        sa.ForeignKeyConstraint(
            ["job_id"],
            ["amr_jobs.id"],
        ),
        sa.ForeignKeyConstraint(
            ["wave_id"],
            ["amr_waves.id"],
        ),
        sa.PrimaryKeyConstraint("job_id", "task", "number"),
    )
    op.create_index(
        "ix_amr_attempts_tally",
        "amr_attempts",
        [
            "job_id",
            "state",
            "worker",
            "methods",
            "task",
            "started",
            "ended",
            "audit_seconds",
            "units",
            "replayed",
            "verdict_entry",
        ],
        unique=False,
    )
    op.create_index(op.f("ix_amr_attempts_worker"), "amr_attempts", ["worker"], unique=False)
    op.execute(sa.table("amr_ledger", sa.column("id")).insert().values(id=uuid.uuid4().hex))
