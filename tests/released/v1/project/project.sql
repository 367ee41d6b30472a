BEGIN TRANSACTION;
CREATE TABLE accounts (
	id INTEGER NOT NULL, 
	name VARCHAR NOT NULL, 
	role VARCHAR NOT NULL, 
	token_hash VARCHAR, 
	quota_bytes BIGINT, 
	served_flop DOUBLE NOT NULL, 
	last_unit_flop DOUBLE NOT NULL, 
	CONSTRAINT pk_accounts PRIMARY KEY (id), 
	CONSTRAINT ck_accounts_role CHECK (role IN ('admin', 'researcher')), 
	CONSTRAINT uq_accounts_name UNIQUE (name), 
	CONSTRAINT uq_accounts_token_hash UNIQUE (token_hash)
);
INSERT INTO "accounts" VALUES(1,'admin','admin','8453b5bf6b29248f1639499f82cb62bed339fb464ab5ffdd27ae4daf85016258',NULL,0.0,0.0);
INSERT INTO "accounts" VALUES(2,'lab','researcher','ee1c0118a58f44380effab325f1207a8521074f086b746b3ed21f172e9f05853',100000000000,3.00000000000000045471e+03,1.00000000000000011373e+03);
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('1');
CREATE TABLE audits (
	id INTEGER NOT NULL, 
	lease_id VARCHAR NOT NULL, 
	run_id BIGINT NOT NULL, 
	run_key VARCHAR NOT NULL, 
	kind VARCHAR NOT NULL, 
	start_step BIGINT NOT NULL, 
	end_step BIGINT NOT NULL, 
	states VARCHAR NOT NULL, 
	proof VARCHAR, 
	stage VARCHAR NOT NULL, 
	due_at DOUBLE NOT NULL, 
	attempts BIGINT NOT NULL, 
	CONSTRAINT pk_audits PRIMARY KEY (id), 
	CONSTRAINT fk_audits_lease_id FOREIGN KEY(lease_id) REFERENCES leases (id)
);
CREATE TABLE hosts (
	id INTEGER NOT NULL, 
	name VARCHAR NOT NULL, 
	token_hash VARCHAR NOT NULL, 
	page_hash VARCHAR NOT NULL, 
	invite_id INTEGER NOT NULL, 
	tags JSON NOT NULL, 
	trusted BOOLEAN NOT NULL, 
	blocked VARCHAR, 
	seen_at DOUBLE NOT NULL, 
	pipelines BIGINT NOT NULL, 
	memory_bytes BIGINT NOT NULL, 
	memory_at DOUBLE NOT NULL, 
	devices JSON NOT NULL, 
	utilization_factor DOUBLE, 
	credit_flop DOUBLE NOT NULL, 
	quota BIGINT NOT NULL, 
	quota_cut_at DOUBLE NOT NULL, 
	audits_passed BIGINT NOT NULL, 
	strikes DOUBLE NOT NULL, 
	setbacks JSON NOT NULL, 
	CONSTRAINT pk_hosts PRIMARY KEY (id), 
	CONSTRAINT fk_hosts_invite_id FOREIGN KEY(invite_id) REFERENCES invites (id), 
	CONSTRAINT uq_hosts_page_hash UNIQUE (page_hash), 
	CONSTRAINT uq_hosts_token_hash UNIQUE (token_hash)
);
INSERT INTO "hosts" VALUES(1,'sample','b2949a32cbe8fc88c985a5ac3ffaf37de91e6a4ccde74575f7929f18e101fd83','1e345ced2e7344d6a62f3195fbaaf3a22a0f69a97ba51d49ddb996bcce88752f',2,'[]',1,NULL,1000.0,1,4611686018427387904,1000.0,'[]',NULL,7680.0,16,0.0,0,0.0,'{}');
CREATE TABLE invites (
	id INTEGER NOT NULL, 
	name VARCHAR NOT NULL, 
	code_hash VARCHAR, 
	uses_left BIGINT, 
	expires_at DOUBLE, 
	tags JSON NOT NULL, 
	trusted BOOLEAN NOT NULL, 
	CONSTRAINT pk_invites PRIMARY KEY (id), 
	CONSTRAINT uq_invites_code_hash UNIQUE (code_hash), 
	CONSTRAINT uq_invites_name UNIQUE (name)
);
INSERT INTO "invites" VALUES(1,'first','52877199daae0a7c7a5d0da817c79351c6bfb20f3b2819a915d866d2095b923b',NULL,NULL,'[]',0);
INSERT INTO "invites" VALUES(2,'lab','06b2312f10a8742948ef74a77afa0fa0ef26417657ec26946b53dd83f94717d6',NULL,NULL,'[]',1);
CREATE TABLE leases (
	id VARCHAR NOT NULL, 
	host_id INTEGER NOT NULL, 
	sweep_id INTEGER NOT NULL, 
	shape_id INTEGER NOT NULL, 
	manifest JSON NOT NULL, 
	starts JSON NOT NULL, 
	start_step BIGINT NOT NULL, 
	target_step BIGINT NOT NULL, 
	marked BOOLEAN NOT NULL, 
	stage VARCHAR NOT NULL, 
	granted_at DOUBLE NOT NULL, 
	deadline DOUBLE NOT NULL, 
	steps_done BIGINT NOT NULL, 
	twinned BOOLEAN NOT NULL, 
	uploads JSON NOT NULL, 
	accepted BIGINT NOT NULL, 
	fault VARCHAR, 
	verdict VARCHAR, 
	credit_flop DOUBLE NOT NULL, 
	credited BOOLEAN NOT NULL, 
	CONSTRAINT pk_leases PRIMARY KEY (id), 
	CONSTRAINT fk_leases_host_id FOREIGN KEY(host_id) REFERENCES hosts (id), 
	CONSTRAINT fk_leases_shape_id FOREIGN KEY(shape_id) REFERENCES shapes (id), 
	CONSTRAINT fk_leases_sweep_id FOREIGN KEY(sweep_id) REFERENCES sweeps (id)
);
INSERT INTO "leases" VALUES('eec989e2d36b208f4acd6600a9e7fc93',1,1,1,'[[1, null]]','{}',0,8,0,'reported',1000.0,1600.0,0,0,'{"0cb8a2cf24bf862855eac75ac2f74a4742940dc7776aea7abe6ba772a1f6b9f8": 696}',1,NULL,'unaudited',7680.0,1);
INSERT INTO "leases" VALUES('dc425228d7f3178679e714aabf153318',1,1,1,'[[2, null]]','{}',0,8,0,'open',1000.0,1600.0,0,0,'{}',0,NULL,NULL,0.0,0);
INSERT INTO "leases" VALUES('4f205e09f7c05888ca71f9dc91294821',1,1,1,'[[3, null]]','{}',0,8,0,'open',1000.0,1600.0,0,0,'{}',0,NULL,NULL,0.0,0);
CREATE TABLE project (
	id INTEGER NOT NULL, 
	pulse_at DOUBLE NOT NULL, 
	hosts BIGINT NOT NULL, 
	pipelines BIGINT NOT NULL, 
	served_flop DOUBLE NOT NULL, 
	CONSTRAINT pk_project PRIMARY KEY (id)
);
INSERT INTO "project" VALUES(1,1000.0,1,1,0.0);
CREATE TABLE rungs (
	run_id INTEGER NOT NULL, 
	epoch BIGINT NOT NULL, 
	sweep_id BIGINT NOT NULL, 
	loss DOUBLE NOT NULL, 
	promoted BOOLEAN NOT NULL, 
	CONSTRAINT pk_rungs PRIMARY KEY (run_id, epoch), 
	CONSTRAINT fk_rungs_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
CREATE TABLE runs (
	id INTEGER NOT NULL, 
	sweep_id INTEGER NOT NULL, 
	shape_id INTEGER NOT NULL, 
	"key" VARCHAR NOT NULL, 
	seed BIGINT NOT NULL, 
	lr DOUBLE NOT NULL, 
	weight_decay DOUBLE NOT NULL, 
	parameters JSON NOT NULL, 
	stage VARCHAR DEFAULT 'waiting' NOT NULL, 
	target_step BIGINT NOT NULL, 
	head_step BIGINT DEFAULT '0' NOT NULL, 
	head_states VARCHAR, 
	head_bytes BIGINT, 
	ending VARCHAR, 
	lease_id VARCHAR, 
	twin_id VARCHAR, 
	due_at DOUBLE, 
	attempts BIGINT DEFAULT '0' NOT NULL, 
	error VARCHAR, 
	curve BLOB, 
	val_loss DOUBLE, 
	test_loss DOUBLE, 
	val_accuracy DOUBLE, 
	test_accuracy DOUBLE, 
	CONSTRAINT pk_runs PRIMARY KEY (id), 
	CONSTRAINT ck_runs_leased_if_running CHECK ((stage = 'running') = (lease_id IS NOT NULL)), 
	CONSTRAINT ck_runs_due_if_scoring CHECK ((stage = 'scoring') = (due_at IS NOT NULL)), 
	CONSTRAINT ck_runs_head_has_a_state CHECK ((head_step = 0) = (head_states IS NULL)), 
	CONSTRAINT ck_runs_head_within_target CHECK (head_step >= 0 AND head_step <= target_step), 
	CONSTRAINT ck_runs_twin_of_a_lease CHECK (twin_id IS NULL OR lease_id IS NOT NULL), 
	CONSTRAINT fk_runs_shape_id FOREIGN KEY(shape_id) REFERENCES shapes (id), 
	CONSTRAINT fk_runs_sweep_id FOREIGN KEY(sweep_id) REFERENCES sweeps (id)
);
INSERT INTO "runs" VALUES(1,1,1,'0df9e94b03b51d20',0,0.0248265,0.01,'{"lr": 0.0248265}','done',8,8,'0cb8a2cf24bf862855eac75ac2f74a4742940dc7776aea7abe6ba772a1f6b9f8',696,'finished',NULL,NULL,NULL,0,NULL,X'0000005024F6E93FA26C5338A72DE73F00000048D8EEE73F54C68ADA1EFDE53F',6.87148501243607601196e-01,9.02136136398159704796e-01,0.25,0.25);
INSERT INTO "runs" VALUES(2,1,1,'5c43545fab5d5d4a',1,0.0248265,0.01,'{"lr": 0.0248265}','running',8,0,NULL,NULL,NULL,'dc425228d7f3178679e714aabf153318',NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "runs" VALUES(3,1,1,'49289654a3ad69c9',0,0.0954794,0.01,'{"lr": 0.0954794}','running',8,0,NULL,NULL,NULL,'4f205e09f7c05888ca71f9dc91294821',NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "runs" VALUES(4,1,1,'9f7bb381b1773d60',1,0.0954794,0.01,'{"lr": 0.0954794}','waiting',8,0,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE segments (
	run_id INTEGER NOT NULL, 
	start_step BIGINT NOT NULL, 
	end_step BIGINT NOT NULL, 
	lease_id VARCHAR NOT NULL, 
	states VARCHAR NOT NULL, 
	size BIGINT, 
	CONSTRAINT pk_segments PRIMARY KEY (run_id, start_step), 
	CONSTRAINT ck_segments_moves_forward CHECK (end_step > start_step), 
	CONSTRAINT fk_segments_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "segments" VALUES(1,0,8,'eec989e2d36b208f4acd6600a9e7fc93','0cb8a2cf24bf862855eac75ac2f74a4742940dc7776aea7abe6ba772a1f6b9f8',696);
CREATE TABLE shapes (
	id INTEGER NOT NULL, 
	sweep_id INTEGER NOT NULL, 
	"key" VARCHAR NOT NULL, 
	spec VARCHAR NOT NULL, 
	needs VARCHAR NOT NULL, 
	run_bytes BIGINT NOT NULL, 
	state_bytes BIGINT NOT NULL, 
	waiting BIGINT NOT NULL, 
	failed_on JSON NOT NULL, 
	error VARCHAR, 
	CONSTRAINT pk_shapes PRIMARY KEY (id), 
	CONSTRAINT fk_shapes_sweep_id FOREIGN KEY(sweep_id) REFERENCES sweeps (id), 
	CONSTRAINT uq_shapes_sweep_id_key UNIQUE (sweep_id, "key")
);
INSERT INTO "shapes" VALUES(1,1,'037cff95ae079abe','{"data":"a6a0b016e2838b591a3bbc88f8cd09355438b4228427278e663e2857b285d709","rows":32,"task":"classification","network":{"input":[3],"layers":[{"kind":"linear","size":4},{"kind":"tanh"},{"kind":"dropout","rate":0.1},{"kind":"linear","size":2}]},"loss":"cross_entropy","optimizer":"adamw","batch_size":8,"epochs":2,"clip_norm":5.0,"schedule":{"kind":"cosine"}}','adamw classification cosine-schedule cross_entropy dropout linear tanh unit-1',3008,4472,1,'[]',NULL);
CREATE TABLE sweeps (
	id INTEGER NOT NULL, 
	owner_id INTEGER NOT NULL, 
	name VARCHAR NOT NULL, 
	spec JSON NOT NULL, 
	data JSON NOT NULL, 
	dataset VARCHAR NOT NULL, 
	dataset_bytes BIGINT NOT NULL, 
	test_dataset VARCHAR, 
	test_contents VARCHAR, 
	created_at DOUBLE NOT NULL, 
	priority BIGINT NOT NULL, 
	tags JSON NOT NULL, 
	halving JSON, 
	result_bytes BIGINT NOT NULL, 
	cancelled BOOLEAN NOT NULL, 
	error VARCHAR, 
	waiting BIGINT NOT NULL, 
	running BIGINT NOT NULL, 
	auditing BIGINT NOT NULL, 
	scoring BIGINT NOT NULL, 
	done BIGINT NOT NULL, 
	diverged BIGINT NOT NULL, 
	stopped BIGINT NOT NULL, 
	failed BIGINT NOT NULL, 
	steps BIGINT NOT NULL, 
	steps_done BIGINT NOT NULL, 
	CONSTRAINT pk_sweeps PRIMARY KEY (id), 
	CONSTRAINT fk_sweeps_owner_id FOREIGN KEY(owner_id) REFERENCES accounts (id), 
	CONSTRAINT uq_sweeps_owner_id_name UNIQUE (owner_id, name)
);
INSERT INTO "sweeps" VALUES(1,2,'sample','{"name": "sample", "task": "classification", "model": [{"linear": 4}, "tanh", {"dropout": 0.1}, {"linear": "output"}], "training": {"optimizer": "adamw", "lr": "$lr", "batch_size": 8, "epochs": 2, "schedule": "cosine", "clip_norm": 5}, "parameters": {"lr": {"min": 0.01, "max": 0.1, "scale": "log"}}, "samples": 2, "seeds": 2}','{"task": "classification", "input": [3], "output": [2], "classes": ["no", "yes"], "rows": {"train": 32, "validation": 4}, "recipe": {"raw_input": [3], "order": [0], "inputs": {"axis": 0, "mean": [0.1171875, 0.078125, -0.0390625], "deviation": [1.185828387602, 1.178315634444, 1.234449167076]}, "targets": null}, "tokens": null, "unit_targets": true, "contents": "a6a0b016e2838b591a3bbc88f8cd09355438b4228427278e663e2857b285d709"}','5c49a746dfb4c002c550ebfbc483b521360f9be493af29a680a14c1fd5d9d018',10896,'0c46bcc3e706fbc60c582948b50b9639e4f6f806b243fbaca50bbd6d658886e0','f6e84830bd3d76ba584d6b1d150f54e795de82d7e2705832520643af3dab73be',1000.0,0,'[]',NULL,17056,0,NULL,1,2,0,0,1,0,0,0,32,8);
CREATE TABLE uploads (
	owner_id INTEGER NOT NULL, 
	sha256 VARCHAR NOT NULL, 
	size BIGINT NOT NULL, 
	uploaded_at DOUBLE NOT NULL, 
	CONSTRAINT pk_uploads PRIMARY KEY (owner_id, sha256), 
	CONSTRAINT fk_uploads_owner_id FOREIGN KEY(owner_id) REFERENCES accounts (id)
);
INSERT INTO "uploads" VALUES(2,'5c49a746dfb4c002c550ebfbc483b521360f9be493af29a680a14c1fd5d9d018',10896,1000.0);
INSERT INTO "uploads" VALUES(2,'0c46bcc3e706fbc60c582948b50b9639e4f6f806b243fbaca50bbd6d658886e0',10896,1000.0);
CREATE INDEX ix_sweeps_waiting ON sweeps (id) WHERE waiting > 0;
CREATE INDEX ix_shapes_waiting ON shapes (sweep_id, id) WHERE waiting > 0;
CREATE INDEX ix_leases_host_id_stage ON leases (host_id, stage);
CREATE INDEX ix_leases_stage_deadline ON leases (stage, deadline);
CREATE INDEX ix_leases_stage_twinned_granted_at ON leases (stage, twinned, granted_at);
CREATE INDEX ix_leases_sweep_id_stage ON leases (sweep_id, stage);
CREATE INDEX ix_leases_verdict_host_id ON leases (verdict, host_id);
CREATE INDEX ix_runs_due_at ON runs (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX ix_runs_shape_id_stage_head_step_id ON runs (shape_id, stage, head_step, id);
CREATE INDEX ix_runs_sweep_id_id ON runs (sweep_id, id);
CREATE INDEX ix_runs_sweep_id_val_loss ON runs (sweep_id, val_loss) WHERE val_loss IS NOT NULL;
CREATE INDEX ix_audits_lease_id ON audits (lease_id);
CREATE INDEX ix_audits_stage_due_at ON audits (stage, due_at);
CREATE INDEX ix_rungs_sweep_id_epoch_loss ON rungs (sweep_id, epoch, loss);
COMMIT;
