"""The runs of trials, and the side files that jobs were given."""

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
