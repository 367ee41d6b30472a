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
        sa.Column("token_hash", sa.String(), nullable=True),
        sa.Column("quota_bytes", sa.BigInteger(), nullable=True),
        sa.Column("served_flop", sa.Double(), nullable=False),
        sa.Column("last_unit_flop", sa.Double(), nullable=False),
        sa.CheckConstraint("role IN ('admin', 'researcher')", name=op.f("ck_accounts_role")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_accounts")),
        sa.UniqueConstraint("name", name=op.f("uq_accounts_name")),
        sa.UniqueConstraint("token_hash", name=op.f("uq_accounts_token_hash")),
    )
    op.create_table(
        "invites",
        sa.Column("id", _ID, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("code_hash", sa.String(), nullable=True),
        sa.Column("uses_left", sa.BigInteger(), nullable=True),
        sa.Column("expires_at", sa.Double(), nullable=True),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("trusted", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_invites")),
        sa.UniqueConstraint("code_hash", name=op.f("uq_invites_code_hash")),
        sa.UniqueConstraint("name", name=op.f("uq_invites_name")),
    )
    op.create_table(
        "project",
        sa.Column("id", _ID, nullable=False),
        sa.Column("pulse_at", sa.Double(), nullable=False),
        sa.Column("hosts", sa.BigInteger(), nullable=False),
        sa.Column("pipelines", sa.BigInteger(), nullable=False),
        sa.Column("served_flop", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_project")),
    )
    op.create_table(
        "hosts",
        sa.Column("id", _ID, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("token_hash", sa.String(), nullable=False),
        sa.Column("page_hash", sa.String(), nullable=False),
        sa.Column("invite_id", _ID, nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("trusted", sa.Boolean(), nullable=False),
        sa.Column("blocked", sa.String(), nullable=True),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("pipelines", sa.BigInteger(), nullable=False),
        sa.Column("memory_bytes", sa.BigInteger(), nullable=False),
        sa.Column("memory_at", sa.Double(), nullable=False),
        sa.Column("devices", sa.JSON(), nullable=False),
        sa.Column("utilization_factor", sa.Double(), nullable=True),
        sa.Column("credit_flop", sa.Double(), nullable=False),
        sa.Column("quota", sa.BigInteger(), nullable=False),
        sa.Column("quota_cut_at", sa.Double(), nullable=False),
        sa.Column("audits_passed", sa.BigInteger(), nullable=False),
        sa.Column("strikes", sa.Double(), nullable=False),
        sa.Column("setbacks", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["invite_id"], ["invites.id"], name=op.f("fk_hosts_invite_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_hosts")),
        sa.UniqueConstraint("page_hash", name=op.f("uq_hosts_page_hash")),
        sa.UniqueConstraint("token_hash", name=op.f("uq_hosts_token_hash")),
    )
    op.create_table(
        "sweeps",
        sa.Column("id", _ID, nullable=False),
        sa.Column("owner_id", _ID, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("spec", sa.JSON(), nullable=False),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.Column("dataset", sa.String(), nullable=False),
        sa.Column("dataset_bytes", sa.BigInteger(), nullable=False),
        sa.Column("test_dataset", sa.String(), nullable=True),
        sa.Column("test_contents", sa.String(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("priority", sa.BigInteger(), nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("halving", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("result_bytes", sa.BigInteger(), nullable=False),
        sa.Column("cancelled", sa.Boolean(), nullable=False),
        sa.Column("error", sa.String(), nullable=True),
        sa.Column("waiting", sa.BigInteger(), nullable=False),
        sa.Column("running", sa.BigInteger(), nullable=False),
        sa.Column("auditing", sa.BigInteger(), nullable=False),
        sa.Column("scoring", sa.BigInteger(), nullable=False),
        sa.Column("done", sa.BigInteger(), nullable=False),
        sa.Column("diverged", sa.BigInteger(), nullable=False),
        sa.Column("stopped", sa.BigInteger(), nullable=False),
        sa.Column("failed", sa.BigInteger(), nullable=False),
        sa.Column("steps", sa.BigInteger(), nullable=False),
        sa.Column("steps_done", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["owner_id"], ["accounts.id"], name=op.f("fk_sweeps_owner_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_sweeps")),
        sa.UniqueConstraint("owner_id", "name", name=op.f("uq_sweeps_owner_id_name")),
    )
    op.create_index(
        "ix_sweeps_waiting",
        "sweeps",
        ["id"],
        unique=False,
        sqlite_where=sa.text("waiting > 0"),
        postgresql_where=sa.text("waiting > 0"),
    )
    op.create_table(
        "uploads",
        sa.Column("owner_id", _ID, nullable=False),
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("uploaded_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["owner_id"], ["accounts.id"], name=op.f("fk_uploads_owner_id")),
        sa.PrimaryKeyConstraint("owner_id", "sha256", name=op.f("pk_uploads")),
    )
    op.create_table(
        "shapes",
        sa.Column("id", _ID, nullable=False),
        sa.Column("sweep_id", _ID, nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("spec", sa.String(), nullable=False),
        sa.Column("needs", sa.String(), nullable=False),
        sa.Column("run_bytes", sa.BigInteger(), nullable=False),
        sa.Column("state_bytes", sa.BigInteger(), nullable=False),
        sa.Column("waiting", sa.BigInteger(), nullable=False),
        sa.Column("failed_on", sa.JSON(), nullable=False),
        sa.Column("error", sa.String(), nullable=True),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name=op.f("fk_shapes_sweep_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_shapes")),
        sa.UniqueConstraint("sweep_id", "key", name=op.f("uq_shapes_sweep_id_key")),
    )
    op.create_index(
        "ix_shapes_waiting",
        "shapes",
        ["sweep_id", "id"],
        unique=False,
        sqlite_where=sa.text("waiting > 0"),
        postgresql_where=sa.text("waiting > 0"),
    )
    op.create_table(
        "leases",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("host_id", _ID, nullable=False),
        sa.Column("sweep_id", _ID, nullable=False),
        sa.Column("shape_id", _ID, nullable=False),
        sa.Column("manifest", sa.JSON(), nullable=False),
        sa.Column("starts", sa.JSON(), nullable=False),
        sa.Column("start_step", sa.BigInteger(), nullable=False),
        sa.Column("target_step", sa.BigInteger(), nullable=False),
        sa.Column("marked", sa.Boolean(), nullable=False),
        sa.Column("stage", sa.String(), nullable=False),
        sa.Column("granted_at", sa.Double(), nullable=False),
        sa.Column("deadline", sa.Double(), nullable=False),
        sa.Column("steps_done", sa.BigInteger(), nullable=False),
        sa.Column("twinned", sa.Boolean(), nullable=False),
        sa.Column("uploads", sa.JSON(), nullable=False),
        sa.Column("accepted", sa.BigInteger(), nullable=False),
        sa.Column("fault", sa.String(), nullable=True),
        sa.Column("verdict", sa.String(), nullable=True),
        sa.Column("credit_flop", sa.Double(), nullable=False),
        sa.Column("credited", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["host_id"], ["hosts.id"], name=op.f("fk_leases_host_id")),
        sa.ForeignKeyConstraint(["shape_id"], ["shapes.id"], name=op.f("fk_leases_shape_id")),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name=op.f("fk_leases_sweep_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_leases")),
    )
    op.create_index(op.f("ix_leases_host_id_stage"), "leases", ["host_id", "stage"], unique=False)
    op.create_index(op.f("ix_leases_stage_deadline"), "leases", ["stage", "deadline"], unique=False)
    op.create_index(
        op.f("ix_leases_stage_twinned_granted_at"),
        "leases",
        ["stage", "twinned", "granted_at"],
        unique=False,
    )
    op.create_index(op.f("ix_leases_sweep_id_stage"), "leases", ["sweep_id", "stage"], unique=False)
    op.create_index(
        op.f("ix_leases_verdict_host_id"), "leases", ["verdict", "host_id"], unique=False
    )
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
        sa.Column("stage", sa.String(), server_default="waiting", nullable=False),
        sa.Column("target_step", sa.BigInteger(), nullable=False),
        sa.Column("head_step", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("head_states", sa.String(), nullable=True),
        sa.Column("head_bytes", sa.BigInteger(), nullable=True),
        sa.Column("ending", sa.String(), nullable=True),
        sa.Column("lease_id", sa.String(), nullable=True),
        sa.Column("twin_id", sa.String(), nullable=True),
        sa.Column("due_at", sa.Double(), nullable=True),
        sa.Column("attempts", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("error", sa.String(), nullable=True),
        sa.Column("curve", sa.LargeBinary(), nullable=True),
        sa.Column("val_loss", sa.Double(), nullable=True),
        sa.Column("test_loss", sa.Double(), nullable=True),
        sa.Column("val_accuracy", sa.Double(), nullable=True),
        sa.Column("test_accuracy", sa.Double(), nullable=True),
        sa.CheckConstraint(
            "(stage = 'running') = (lease_id IS NOT NULL)", name=op.f("ck_runs_leased_if_running")
        ),
        sa.CheckConstraint(
            "(stage = 'scoring') = (due_at IS NOT NULL)", name=op.f("ck_runs_due_if_scoring")
        ),
        sa.CheckConstraint(
            "(head_step = 0) = (head_states IS NULL)", name=op.f("ck_runs_head_has_a_state")
        ),
        sa.CheckConstraint(
            "head_step >= 0 AND head_step <= target_step", name=op.f("ck_runs_head_within_target")
        ),
        sa.CheckConstraint(
            "twin_id IS NULL OR lease_id IS NOT NULL", name=op.f("ck_runs_twin_of_a_lease")
        ),
        sa.ForeignKeyConstraint(["shape_id"], ["shapes.id"], name=op.f("fk_runs_shape_id")),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name=op.f("fk_runs_sweep_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_runs")),
    )
    op.create_index(
        op.f("ix_runs_due_at"),
        "runs",
        ["due_at"],
        unique=False,
        sqlite_where=sa.text("due_at IS NOT NULL"),
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_index(
        op.f("ix_runs_shape_id_stage_head_step_id"),
        "runs",
        ["shape_id", "stage", "head_step", "id"],
        unique=False,
    )
    op.create_index(op.f("ix_runs_sweep_id_id"), "runs", ["sweep_id", "id"], unique=False)
    op.create_index(
        op.f("ix_runs_sweep_id_val_loss"),
        "runs",
        ["sweep_id", "val_loss"],
        unique=False,
        sqlite_where=sa.text("val_loss IS NOT NULL"),
        postgresql_where=sa.text("val_loss IS NOT NULL"),
    )
    op.create_table(
        "audits",
        sa.Column("id", _ID, nullable=False),
        sa.Column("lease_id", sa.String(), nullable=False),
        sa.Column("run_id", sa.BigInteger(), nullable=False),
        sa.Column("run_key", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("start_step", sa.BigInteger(), nullable=False),
        sa.Column("end_step", sa.BigInteger(), nullable=False),
        sa.Column("states", sa.String(), nullable=False),
        sa.Column("proof", sa.String(), nullable=True),
        sa.Column("stage", sa.String(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("attempts", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["lease_id"], ["leases.id"], name=op.f("fk_audits_lease_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_audits")),
    )
    op.create_index(op.f("ix_audits_lease_id"), "audits", ["lease_id"], unique=False)
    op.create_index(op.f("ix_audits_stage_due_at"), "audits", ["stage", "due_at"], unique=False)
    op.create_table(
        "rungs",
        sa.Column("run_id", _ID, nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("sweep_id", sa.BigInteger(), nullable=False),
        sa.Column("loss", sa.Double(), nullable=False),
        sa.Column("promoted", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_rungs_run_id")),
        sa.PrimaryKeyConstraint("run_id", "epoch", name=op.f("pk_rungs")),
    )
    op.create_index(
        op.f("ix_rungs_sweep_id_epoch_loss"), "rungs", ["sweep_id", "epoch", "loss"], unique=False
    )
    op.create_table(
        "segments",
        sa.Column("run_id", _ID, nullable=False),
        sa.Column("start_step", sa.BigInteger(), nullable=False),
        sa.Column("end_step", sa.BigInteger(), nullable=False),
        sa.Column("lease_id", sa.String(), nullable=False),
        sa.Column("states", sa.String(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=True),
        sa.CheckConstraint("end_step > start_step", name=op.f("ck_segments_moves_forward")),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=op.f("fk_segments_run_id")),
        sa.PrimaryKeyConstraint("run_id", "start_step", name=op.f("pk_segments")),
    )
