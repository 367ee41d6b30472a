"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "accounts",
        sa.Column("id", _ID, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("role", sa.String(), nullable=False),
        sa.Column("token_hash", sa.String(), nullable=False),
        sa.CheckConstraint("role IN ('admin', 'researcher')", name=op.f("ck_accounts_role")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_accounts")),
        sa.UniqueConstraint("name", name=op.f("uq_accounts_name")),
        sa.UniqueConstraint("token_hash", name=op.f("uq_accounts_token_hash")),
    )
    op.create_table(
        "invites",
        sa.Column("id", _ID, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("code_hash", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_invites")),
        sa.UniqueConstraint("code_hash", name=op.f("uq_invites_code_hash")),
        sa.UniqueConstraint("name", name=op.f("uq_invites_name")),
    )
    op.create_table(
        "hosts",
        sa.Column("id", _ID, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("token_hash", sa.String(), nullable=False),
        sa.Column("invite_id", _ID, nullable=False),
        sa.Column("pipelines", sa.BigInteger(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["invite_id"], ["invites.id"], name=op.f("fk_hosts_invite_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_hosts")),
        sa.UniqueConstraint("token_hash", name=op.f("uq_hosts_token_hash")),
    )
    op.create_index(op.f("ix_hosts_seen_at"), "hosts", ["seen_at"])
    op.create_table(
        "sweeps",
        sa.Column("id", _ID, nullable=False),
        sa.Column("owner_id", _ID, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("spec", sa.JSON(), nullable=False),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.Column("dataset", sa.String(), nullable=False),
        sa.Column("test_dataset", sa.String()),
        sa.Column("test_contents", sa.String()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["owner_id"], ["accounts.id"], name=op.f("fk_sweeps_owner_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_sweeps")),
        sa.UniqueConstraint("owner_id", "name", name=op.f("uq_sweeps_owner_id_name")),
    )
    op.create_table(
        "shapes",
        sa.Column("id", _ID, nullable=False),
        sa.Column("sweep_id", _ID, nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("spec", sa.JSON(), nullable=False),
        sa.Column("needs", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name=op.f("fk_shapes_sweep_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_shapes")),
        sa.UniqueConstraint("sweep_id", "key", name=op.f("uq_shapes_sweep_id_key")),
    )
    op.create_index(op.f("ix_shapes_key"), "shapes", ["key"])
    op.create_table(
        "leases",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("host_id", _ID, nullable=False),
        sa.Column("shape_id", _ID, nullable=False),
        sa.Column("stage", sa.String(), nullable=False),
        sa.Column("start_step", sa.BigInteger(), nullable=False),
        sa.Column("target_step", sa.BigInteger(), nullable=False),
        sa.Column("steps_done", sa.BigInteger(), nullable=False),
        sa.Column("deadline", sa.Double(), nullable=False),
        sa.Column("accepted", sa.BigInteger(), nullable=False),
        sa.Column("fault", sa.String()),
        sa.ForeignKeyConstraint(["host_id"], ["hosts.id"], name=op.f("fk_leases_host_id")),
        sa.ForeignKeyConstraint(["shape_id"], ["shapes.id"], name=op.f("fk_leases_shape_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_leases")),
    )
    op.create_index(op.f("ix_leases_host_id_stage"), "leases", ["host_id", "stage"])
    op.create_index(op.f("ix_leases_stage_deadline"), "leases", ["stage", "deadline"])
    op.create_table(
        "runs",
        sa.Column("id", _ID, nullable=False),
        sa.Column("sweep_id", _ID, nullable=False),
        sa.Column("shape_id", _ID, nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("seed", sa.BigInteger(), nullable=False),
        sa.Column("lr", sa.Double(), nullable=False),
        sa.Column("weight_decay", sa.Double(), nullable=False),
        sa.Column("parameters", sa.JSON(), nullable=False),
        sa.Column("stage", sa.String(), nullable=False),
        sa.Column("target_step", sa.BigInteger(), nullable=False),
        sa.Column("head_step", sa.BigInteger(), nullable=False),
        sa.Column("head_states", sa.String()),
        sa.Column("lease_id", sa.String()),
        sa.Column("failures", sa.BigInteger(), nullable=False),
        sa.Column("error", sa.String()),
        sa.Column("train_loss", sa.Double()),
        sa.Column("val_loss", sa.Double()),
        sa.Column("test_loss", sa.Double()),
        sa.Column("val_accuracy", sa.Double()),
        sa.Column("test_accuracy", sa.Double()),
        sa.CheckConstraint(
            "(stage = 'running') = (lease_id IS NOT NULL)", name=op.f("ck_runs_leased_if_running")
        ),
        sa.CheckConstraint(
            "(head_step = 0) = (head_states IS NULL)", name=op.f("ck_runs_head_has_a_state")
        ),
        sa.CheckConstraint(
            "head_step BETWEEN 0 AND target_step", name=op.f("ck_runs_head_within_target")
        ),
        sa.ForeignKeyConstraint(["lease_id"], ["leases.id"], name=op.f("fk_runs_lease_id")),
        sa.ForeignKeyConstraint(["shape_id"], ["shapes.id"], name=op.f("fk_runs_shape_id")),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name=op.f("fk_runs_sweep_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_runs")),
        sa.UniqueConstraint("sweep_id", "key", name=op.f("uq_runs_sweep_id_key")),
    )
    op.create_index(
        op.f("ix_runs_stage_shape_id_head_step_id"),
        "runs",
        ["stage", "shape_id", "head_step", "id"],
    )
    op.create_index(op.f("ix_runs_sweep_id_id"), "runs", ["sweep_id", "id"])
    op.create_index(op.f("ix_runs_sweep_id_stage"), "runs", ["sweep_id", "stage"])
    op.create_table(
        "manifests",
        sa.Column("lease_id", sa.String(), nullable=False),
        sa.Column("run_id", _ID, nullable=False),
        sa.Column("start_states", sa.String()),
        sa.ForeignKeyConstraint(["lease_id"], ["leases.id"], name=op.f("fk_manifests_lease_id")),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_manifests_run_id")),
        sa.PrimaryKeyConstraint("lease_id", "run_id", name=op.f("pk_manifests")),
    )
    op.create_table(
        "segments",
        sa.Column("run_id", _ID, nullable=False),
        sa.Column("start_step", sa.BigInteger(), nullable=False),
        sa.Column("end_step", sa.BigInteger(), nullable=False),
        sa.Column("lease_id", sa.String(), nullable=False),
        sa.Column("states", sa.String(), nullable=False),
        sa.CheckConstraint("end_step > start_step", name=op.f("ck_segments_moves_forward")),
        sa.ForeignKeyConstraint(["lease_id"], ["leases.id"], name=op.f("fk_segments_lease_id")),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_segments_run_id")),
        sa.PrimaryKeyConstraint("run_id", "start_step", name=op.f("pk_segments")),
    )
