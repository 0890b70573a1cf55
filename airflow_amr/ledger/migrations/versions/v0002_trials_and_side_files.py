"""The runs of trials, attempts' counters, and the side files that jobs were given."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "amr_trial_runs",
        sa.Column("job_id", sa.Text(), sa.ForeignKey("amr_jobs.id"), primary_key=True),
        sa.Column("attempt", sa.Text(), primary_key=True),
        sa.Column("place", sa.Integer(), primary_key=True),
        sa.Column("side", sa.Text(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("result", sa.Text(), nullable=False),
        sa.Column("receipt", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("receipt_entry", sa.BigInteger()),
    )
    op.add_column("amr_job_inputs", sa.Column("is_input", sa.Boolean(), nullable=False, server_default=sa.true()))
    op.add_column("amr_job_inputs", sa.Column("is_side_file", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("amr_attempts", sa.Column("counters", sa.LargeBinary()))
    _note_side_files_by_name()


def _note_side_files_by_name() -> None:
    """Earlier jobs kept only the names that their side files had in the working directory."""
    jobs = sa.table("amr_jobs", sa.column("id"), sa.column("plan", sa.LargeBinary()))
    inputs = sa.table("amr_job_inputs", *map(sa.column, ("job_id", "url", "dataset", "is_input", "is_side_file")))
    db = op.get_bind()
    for job_id in db.scalars(sa.select(jobs.c.id)).all():
        plan = json.loads(db.scalar(sa.select(jobs.c.plan).where(jobs.c.id == job_id)) or b"{}")
        for name in plan.get("side_files", ()):
            db.execute(inputs.insert().values(job_id=job_id, url=name, dataset="", is_input=False, is_side_file=True))
