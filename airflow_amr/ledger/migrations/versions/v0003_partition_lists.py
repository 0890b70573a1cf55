"""The list of a map's segments, which its receipt no longer holds."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    comment = "A map's list of segments, kept only until its job has ended."
    op.add_column("amr_attempts", sa.Column("partitions", sa.LargeBinary(), comment=comment))
