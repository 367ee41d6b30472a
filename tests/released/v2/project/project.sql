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
INSERT INTO "accounts" VALUES(1,'admin','admin','4e07acdceb13c9f1fdb3a4c9b31ca46b4ef3cc02f9d1663a46241be957c64090',NULL,0.0,0.0);
INSERT INTO "accounts" VALUES(2,'lab','researcher','ee1c0118a58f44380effab325f1207a8521074f086b746b3ed21f172e9f05853',100000000000,27576.0,7680.0);
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('2');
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
CREATE TABLE credits (
	host_id INTEGER NOT NULL, 
	day BIGINT NOT NULL, 
	sweep_id BIGINT NOT NULL, 
	sweep_name VARCHAR NOT NULL, 
	flop DOUBLE NOT NULL, 
	CONSTRAINT pk_credits PRIMARY KEY (host_id, day, sweep_id, sweep_name), 
	CONSTRAINT fk_credits_host_id FOREIGN KEY(host_id) REFERENCES hosts (id)
);
INSERT INTO "credits" VALUES(1,0,1,'sample',7680.0);
INSERT INTO "credits" VALUES(2,0,2,'study',18432.0);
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
	setbacks JSON NOT NULL, card_bytes JSON DEFAULT '[]' NOT NULL, state VARCHAR DEFAULT 'idle' NOT NULL, reason VARCHAR DEFAULT '' NOT NULL, system VARCHAR DEFAULT '' NOT NULL, version VARCHAR DEFAULT '' NOT NULL, drained BOOLEAN DEFAULT 0 NOT NULL, forgotten BOOLEAN DEFAULT 0 NOT NULL, volunteer_id BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT pk_hosts PRIMARY KEY (id), 
	CONSTRAINT fk_hosts_invite_id FOREIGN KEY(invite_id) REFERENCES invites (id), 
	CONSTRAINT uq_hosts_page_hash UNIQUE (page_hash), 
	CONSTRAINT uq_hosts_token_hash UNIQUE (token_hash)
);
INSERT INTO "hosts" VALUES(1,'sample','c0cb448268f0acad52d128a029a9b48c0a9fb81afce1d8c417ecbc3249490e80','b2f7338f30473efdc4fb33e8fb8cbbeb41d9d7b4eec6d010bfa0d859a0c8bc58',2,'[]',1,NULL,1000.0,1,4611686018427387904,1000.0,'[]',NULL,7680.0,16,0.0,0,0.0,'{}','[]','idle','','','',0,0,1);
INSERT INTO "hosts" VALUES(2,'other','4df9b776c6074e85a6d60a79f9f4116a91498a44cd220ee9b235af507498868e','e55acae7f8e0091b60d76740bd4da10405da6e90b3110970a368203ec114f40b',1,'[]',1,NULL,1000.0,1,4611686018427387904,1000.0,'[]',NULL,18432.0,128,0.0,0,0.0,'{}','[]','stopped','','','',0,0,2);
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
INSERT INTO "invites" VALUES(1,'first','ddf64b75695e9c62a0217748bb2112cb740a73af56f18aba3bba1f4a6bf83d42',NULL,NULL,'[]',0);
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
	credited BOOLEAN NOT NULL, version BIGINT DEFAULT '1' NOT NULL, mixed BOOLEAN DEFAULT 0 NOT NULL, 
	CONSTRAINT pk_leases PRIMARY KEY (id), 
	CONSTRAINT fk_leases_host_id FOREIGN KEY(host_id) REFERENCES hosts (id), 
	CONSTRAINT fk_leases_shape_id FOREIGN KEY(shape_id) REFERENCES shapes (id), 
	CONSTRAINT fk_leases_sweep_id FOREIGN KEY(sweep_id) REFERENCES sweeps (id)
);
INSERT INTO "leases" VALUES('ef8781a715de98fddf02f6960dfbe6e6',1,1,1,'[[1, null]]','{}',0,8,0,'reported',1000.0,1600.0,0,0,'{"5705256c2c30d2dd8cf399fbd55e215cb32fa776d77d08699f5faa88869ec08b": 712}',1,NULL,'unaudited',7680.0,1,2,0);
INSERT INTO "leases" VALUES('21a7684a2fde2ce6690260a41e79b815',1,1,1,'[[2, null]]','{}',0,8,0,'open',1000.0,1600.0,0,0,'{}',0,NULL,NULL,0.0,0,2,0);
INSERT INTO "leases" VALUES('83516cb1b28e81ccda3106a4d046158b',1,1,1,'[[3, null]]','{}',0,8,0,'open',1000.0,1600.0,0,0,'{}',0,NULL,NULL,0.0,0,2,0);
INSERT INTO "leases" VALUES('6ba24a91a030ee789ca44720e800734c',2,2,2,'[[5, null]]','{}',0,4,0,'reported',1000.0,1600.0,0,0,'{"741d44d8136819cf5e334ac9d75f2a27fe44d056e84877286fa6f41e28a586fe": 920}',1,NULL,'unaudited',3456.0,1,2,0);
INSERT INTO "leases" VALUES('e176729a17dfa398f6859a191bcf3757',2,2,3,'[[6, null]]','{}',0,4,0,'reported',1000.0,1600.0,0,0,'{"4f881d725f7496f71af1187293e6c282517abc09c1e653f63cd27bc8c069ddbe": 920}',1,NULL,'unaudited',3456.0,1,2,0);
INSERT INTO "leases" VALUES('29ad03796be65ca92f101bbb70387f61',2,2,4,'[[7, null]]','{}',0,4,0,'reported',1000.0,1600.0,0,0,'{"3de465ac1070f4ea64d89136830f8fd500b1e7b9a17aae79448d6b299e0c504b": 1080}',1,NULL,'unaudited',5760.0,1,2,0);
INSERT INTO "leases" VALUES('90f2fb6fc0c64afff38e91391050ddd8',2,2,5,'[[8, null]]','{}',0,4,0,'reported',1000.0,1600.0,0,0,'{"462d62b850f3536d18b3b9650413606538734aa08526c127a9c8e85028e5c2f3": 1080}',1,NULL,'unaudited',5760.0,1,2,0);
CREATE TABLE project (
	id INTEGER NOT NULL, 
	pulse_at DOUBLE NOT NULL, 
	hosts BIGINT NOT NULL, 
	pipelines BIGINT NOT NULL, 
	served_flop DOUBLE NOT NULL, deleted_runs BIGINT DEFAULT '0' NOT NULL, info JSON DEFAULT '{}' NOT NULL, 
	CONSTRAINT pk_project PRIMARY KEY (id)
);
INSERT INTO "project" VALUES(1,1000.0,2,2,4536.0,0,'{"id": "6ef7f827cef5659e780b0d70dbb0061c"}');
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
	test_accuracy DOUBLE, figures JSON, cost DOUBLE, accuracy BLOB, fold BIGINT, 
	CONSTRAINT pk_runs PRIMARY KEY (id), 
	CONSTRAINT ck_runs_leased_if_running CHECK ((stage = 'running') = (lease_id IS NOT NULL)), 
	CONSTRAINT ck_runs_due_if_scoring CHECK ((stage = 'scoring') = (due_at IS NOT NULL)), 
	CONSTRAINT ck_runs_head_has_a_state CHECK ((head_step = 0) = (head_states IS NULL)), 
	CONSTRAINT ck_runs_head_within_target CHECK (head_step >= 0 AND head_step <= target_step), 
	CONSTRAINT ck_runs_twin_of_a_lease CHECK (twin_id IS NULL OR lease_id IS NOT NULL), 
	CONSTRAINT fk_runs_shape_id FOREIGN KEY(shape_id) REFERENCES shapes (id), 
	CONSTRAINT fk_runs_sweep_id FOREIGN KEY(sweep_id) REFERENCES sweeps (id)
);
INSERT INTO "runs" VALUES(1,1,1,'0df9e94b03b51d20',0,0.0248265,0.01,'{"lr": 0.0248265}','done',8,8,'5705256c2c30d2dd8cf399fbd55e215cb32fa776d77d08699f5faa88869ec08b',712,'finished',NULL,NULL,NULL,0,NULL,X'0000005024F6E93FA26C5338A72DE73F00000050D8EEE73FFA458EDB1EFDE53F',6.87148503131708610069e-01,0.902136137637638,0.25,0.25,NULL,6.87148503131708610069e-01,X'000000000000D63F000000000000D03F000000000000DC3F000000000000D03F',NULL);
INSERT INTO "runs" VALUES(2,1,1,'5c43545fab5d5d4a',1,0.0248265,0.01,'{"lr": 0.0248265}','running',8,0,NULL,NULL,NULL,'21a7684a2fde2ce6690260a41e79b815',NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "runs" VALUES(3,1,1,'49289654a3ad69c9',0,0.0954794,0.01,'{"lr": 0.0954794}','running',8,0,NULL,NULL,NULL,'83516cb1b28e81ccda3106a4d046158b',NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "runs" VALUES(4,1,1,'9f7bb381b1773d60',1,0.0954794,0.01,'{"lr": 0.0954794}','waiting',8,0,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "runs" VALUES(5,2,2,'8b91f69eaffd51fa',0,0.001,0.0,'{"depth": 1}','done',4,4,'741d44d8136819cf5e334ac9d75f2a27fe44d056e84877286fa6f41e28a586fe',920,'finished',NULL,NULL,NULL,0,NULL,X'00000080205CE53F433EAEF09EE0E23F55555595C555E53FDB92F55AC0D8E23F',5.88958909659221929722e-01,NULL,6.66666666666666629659e-01,NULL,'{"val_auc": 0.9166666666666666, "val_f1": 0.6}',-9.16666666666666629659e-01,X'ABAAAAAAAAAAE23F555555555555E53FABAAAAAAAAAAE23F555555555555E53F',0);
INSERT INTO "runs" VALUES(6,2,3,'34bd319d38a3b08b',0,0.001,0.0,'{"depth": 1}','done',4,4,'4f881d725f7496f71af1187293e6c282517abc09c1e653f63cd27bc8c069ddbe',920,'finished',NULL,NULL,NULL,0,NULL,X'555555C54D46E43F1420785773B7E53FAAAAAA4A9839E43F44C6620D86B4E53F',0.678286577362265,NULL,5.8333333333333337034e-01,NULL,'{"val_auc": 0.5694444444444444, "val_f1": 0.4444444444444444}',-5.69444444444444419772e-01,X'555555555555E53FABAAAAAAAAAAE23F555555555555E53FABAAAAAAAAAAE23F',1);
INSERT INTO "runs" VALUES(7,2,4,'fde1116e43b117d6',0,0.001,0.0,'{"depth": 2}','done',4,4,'3de465ac1070f4ea64d89136830f8fd500b1e7b9a17aae79448d6b299e0c504b',1080,'finished',NULL,NULL,NULL,0,NULL,X'555555158DDEE63F3069EF7D236EE73F000000C0CED8E63F63D9602B8C65E73F',7.31145939563060287547e-01,NULL,0.5,NULL,'{"val_auc": 0.08333333333333333, "val_f1": 0.6666666666666666}',-8.33333333333333287074e-02,X'000000000000E03F000000000000E03F000000000000E03F000000000000E03F',0);
INSERT INTO "runs" VALUES(8,2,5,'b3351b2d0109d431',0,0.001,0.0,'{"depth": 2}','done',4,4,'462d62b850f3536d18b3b9650413606538734aa08526c127a9c8e85028e5c2f3',1080,'finished',NULL,NULL,NULL,0,NULL,X'55555535C31DE73F8CB78602A6BBE63F555555F5FB15E73F74F7FCDE38B8E63F',7.09988055728656863863e-01,NULL,0.5,NULL,'{"val_auc": 0.375, "val_f1": 0.6666666666666666}',-0.375,X'000000000000E03F000000000000E03F000000000000E03F000000000000E03F',1);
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
INSERT INTO "segments" VALUES(1,0,8,'ef8781a715de98fddf02f6960dfbe6e6','5705256c2c30d2dd8cf399fbd55e215cb32fa776d77d08699f5faa88869ec08b',712);
INSERT INTO "segments" VALUES(5,0,4,'6ba24a91a030ee789ca44720e800734c','741d44d8136819cf5e334ac9d75f2a27fe44d056e84877286fa6f41e28a586fe',920);
INSERT INTO "segments" VALUES(6,0,4,'e176729a17dfa398f6859a191bcf3757','4f881d725f7496f71af1187293e6c282517abc09c1e653f63cd27bc8c069ddbe',920);
INSERT INTO "segments" VALUES(7,0,4,'29ad03796be65ca92f101bbb70387f61','3de465ac1070f4ea64d89136830f8fd500b1e7b9a17aae79448d6b299e0c504b',1080);
INSERT INTO "segments" VALUES(8,0,4,'90f2fb6fc0c64afff38e91391050ddd8','462d62b850f3536d18b3b9650413606538734aa08526c127a9c8e85028e5c2f3',1080);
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
	error VARCHAR, kin VARCHAR DEFAULT '' NOT NULL, recurrent_size BIGINT DEFAULT '0' NOT NULL, tensor_weights BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT pk_shapes PRIMARY KEY (id), 
	CONSTRAINT fk_shapes_sweep_id FOREIGN KEY(sweep_id) REFERENCES sweeps (id), 
	CONSTRAINT uq_shapes_sweep_id_key UNIQUE (sweep_id, "key")
);
INSERT INTO "shapes" VALUES(1,1,'037cff95ae079abe','{"data":"a6a0b016e2838b591a3bbc88f8cd09355438b4228427278e663e2857b285d709","rows":32,"task":"classification","network":{"input":[3],"layers":[{"kind":"linear","size":4},{"kind":"tanh"},{"kind":"dropout","rate":0.1},{"kind":"linear","size":2}]},"loss":"cross_entropy","optimizer":"adamw","batch_size":8,"epochs":2,"clip_norm":5.0,"schedule":{"kind":"cosine"}}','adamw classification cosine-schedule cross_entropy dropout linear tanh unit-1',3008,4472,1,'[]',NULL,'87883641a3fbde14',0,12);
INSERT INTO "shapes" VALUES(2,2,'666e2eebf781fc33','{"data":"216e1153abe72775aec45bd0e8d0151de92b4bc361c4cd63020055fff6ba4c1a","rows":12,"task":"classification","network":{"input":[4],"layers":[{"kind":"linear","size":4},{"kind":"relu"},{"kind":"linear","size":2}]},"loss":"cross_entropy","optimizer":"adam","batch_size":8,"epochs":2,"class_weights":[1.0,1.0],"label_smoothing":0.1,"view":{"split":"stratified","folds":2},"snapshots":[1]}','adam class_weights classification constant-schedule cross_entropy label_smoothing linear relu snapshots unit-1 view',2768,4640,0,'[]',NULL,'5eaa25a6a81cd149',0,16);
INSERT INTO "shapes" VALUES(3,2,'dae2a07eaaa488bb','{"data":"216e1153abe72775aec45bd0e8d0151de92b4bc361c4cd63020055fff6ba4c1a","rows":12,"task":"classification","network":{"input":[4],"layers":[{"kind":"linear","size":4},{"kind":"relu"},{"kind":"linear","size":2}]},"loss":"cross_entropy","optimizer":"adam","batch_size":8,"epochs":2,"class_weights":[1.0,1.0],"label_smoothing":0.1,"view":{"split":"stratified","folds":2,"fold":1},"snapshots":[1]}','adam class_weights classification constant-schedule cross_entropy label_smoothing linear relu snapshots unit-1 view',2768,4640,0,'[]',NULL,'5eaa25a6a81cd149',0,16);
INSERT INTO "shapes" VALUES(4,2,'6edcc46fbd652258','{"data":"216e1153abe72775aec45bd0e8d0151de92b4bc361c4cd63020055fff6ba4c1a","rows":12,"task":"classification","network":{"input":[4],"layers":[{"kind":"linear","size":4},{"kind":"relu"},{"kind":"linear","size":4},{"kind":"relu"},{"kind":"linear","size":2}]},"loss":"cross_entropy","optimizer":"adam","batch_size":8,"epochs":2,"class_weights":[1.0,1.0],"label_smoothing":0.1,"view":{"split":"stratified","folds":2},"snapshots":[1]}','adam class_weights classification constant-schedule cross_entropy label_smoothing linear relu snapshots unit-1 view',4336,4960,0,'[]',NULL,'5eaa25a6a81cd149',0,16);
INSERT INTO "shapes" VALUES(5,2,'5831321113c138a0','{"data":"216e1153abe72775aec45bd0e8d0151de92b4bc361c4cd63020055fff6ba4c1a","rows":12,"task":"classification","network":{"input":[4],"layers":[{"kind":"linear","size":4},{"kind":"relu"},{"kind":"linear","size":4},{"kind":"relu"},{"kind":"linear","size":2}]},"loss":"cross_entropy","optimizer":"adam","batch_size":8,"epochs":2,"class_weights":[1.0,1.0],"label_smoothing":0.1,"view":{"split":"stratified","folds":2,"fold":1},"snapshots":[1]}','adam class_weights classification constant-schedule cross_entropy label_smoothing linear relu snapshots unit-1 view',4336,4960,0,'[]',NULL,'5eaa25a6a81cd149',0,16);
CREATE TABLE sign_ins (
	cookie_hash VARCHAR NOT NULL, 
	token_hash VARCHAR NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	CONSTRAINT pk_sign_ins PRIMARY KEY (cookie_hash)
);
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
	steps_done BIGINT NOT NULL, folds BIGINT, ranked JSON DEFAULT '{}' NOT NULL, description VARCHAR DEFAULT '' NOT NULL, start_offset BIGINT, 
	CONSTRAINT pk_sweeps PRIMARY KEY (id), 
	CONSTRAINT fk_sweeps_owner_id FOREIGN KEY(owner_id) REFERENCES accounts (id), 
	CONSTRAINT uq_sweeps_owner_id_name UNIQUE (owner_id, name)
);
INSERT INTO "sweeps" VALUES(1,2,'sample','{"name": "sample", "task": "classification", "model": [{"linear": 4}, "tanh", {"dropout": 0.1}, {"linear": "output"}], "training": {"optimizer": "adamw", "lr": "$lr", "batch_size": 8, "epochs": 2, "schedule": "cosine", "clip_norm": 5}, "parameters": {"lr": {"min": 0.01, "max": 0.1, "scale": "log"}}, "samples": 2, "seeds": 2}','{"task": "classification", "input": [3], "output": [2], "classes": ["no", "yes"], "rows": {"train": 32, "validation": 4}, "recipe": {"raw_input": [3], "order": [0], "inputs": {"axis": 0, "mean": [0.1171875, 0.078125, -0.0390625], "deviation": [1.185828387602, 1.178315634444, 1.234449167076]}, "targets": null, "padding": "behind", "columns": [], "fill": null}, "tokens": null, "unit_targets": true, "masked": false, "class_counts": {"train": [15, 17], "validation": [1, 3]}, "start": null, "contents": "a6a0b016e2838b591a3bbc88f8cd09355438b4228427278e663e2857b285d709"}','c123c99e5e7979b0c4c14f8e433dc84c7120b9e7fe39b0dfc123b3a1fcd4003f',10896,'d9460d0d22159d48d1a0a020a8b919a4beeb97e4123ebd6779827b9e242bdef9','f6e84830bd3d76ba584d6b1d150f54e795de82d7e2705832520643af3dab73be',1000.0,0,'[]',NULL,17056,0,NULL,1,2,0,0,1,0,0,0,32,8,NULL,'{}','',NULL);
INSERT INTO "sweeps" VALUES(2,2,'study','{"name": "study", "description": "A table with text and gaps, in folds.", "task": "classification", "model": [{"repeat": {"times": "$depth", "layers": [{"linear": 4}, "relu"]}}, {"linear": "output"}], "training": {"class_weight": "balanced", "label_smoothing": 0.1, "batch_size": 8, "epochs": 2}, "parameters": {"depth": {"values": [1, 2]}}, "metrics": ["auc", "f1"], "best_by": "val_auc", "snapshots": [1], "priority": 1, "views": {"split": "stratified", "split_seed": 0, "folds": 2}}','{"task": "classification", "input": [4], "output": [2], "classes": ["no", "yes"], "rows": {"train": 24}, "recipe": {"raw_input": [4], "order": [0], "inputs": {"axis": 0, "mean": [0.0, 0.0, 0.0, 0.0], "deviation": [1.0, 1.0, 1.0, 1.0]}, "targets": null, "padding": "behind", "columns": [{"name": "size", "width": 1, "categories": []}, {"name": "colour", "width": 3, "categories": ["blue", "green", "red"]}], "fill": {"axis": 0, "values": [1.6, 0.3333333333333, 0.3333333333333, 0.3333333333333]}}, "tokens": null, "unit_targets": true, "masked": false, "class_counts": {"train": [12, 12]}, "start": null, "contents": "216e1153abe72775aec45bd0e8d0151de92b4bc361c4cd63020055fff6ba4c1a"}','c0ca4d23efe7bb1b5fcb6ff0a35eaef2fd85324a696dd3d046374f1bffbb703e',10896,NULL,NULL,1000.0,1,'[]',NULL,17920,0,NULL,0,0,0,0,4,0,0,0,16,16,2,'{"by": "val_auc", "metrics": ["auc", "f1"]}','A table with text and gaps, in folds.',NULL);
CREATE TABLE uploads (
	owner_id INTEGER NOT NULL, 
	sha256 VARCHAR NOT NULL, 
	size BIGINT NOT NULL, 
	uploaded_at DOUBLE NOT NULL, 
	CONSTRAINT pk_uploads PRIMARY KEY (owner_id, sha256), 
	CONSTRAINT fk_uploads_owner_id FOREIGN KEY(owner_id) REFERENCES accounts (id)
);
INSERT INTO "uploads" VALUES(2,'c123c99e5e7979b0c4c14f8e433dc84c7120b9e7fe39b0dfc123b3a1fcd4003f',10896,1000.0);
INSERT INTO "uploads" VALUES(2,'d9460d0d22159d48d1a0a020a8b919a4beeb97e4123ebd6779827b9e242bdef9',10896,1000.0);
INSERT INTO "uploads" VALUES(2,'c0ca4d23efe7bb1b5fcb6ff0a35eaef2fd85324a696dd3d046374f1bffbb703e',10896,1000.0);
CREATE TABLE views (
	id INTEGER NOT NULL, 
	sweep_id INTEGER NOT NULL, 
	"key" VARCHAR NOT NULL, 
	recipe JSON NOT NULL, 
	fold BIGINT, 
	split_seed BIGINT, 
	held_out BLOB, 
	CONSTRAINT pk_views PRIMARY KEY (id), 
	CONSTRAINT fk_views_sweep_id FOREIGN KEY(sweep_id) REFERENCES sweeps (id), 
	CONSTRAINT uq_views_sweep_id_key UNIQUE (sweep_id, "key")
);
INSERT INTO "views" VALUES(1,1,'','{"raw_input": [3], "order": [0], "inputs": {"axis": 0, "mean": [0.1171875, 0.078125, -0.0390625], "deviation": [1.185828387602, 1.178315634444, 1.234449167076]}, "targets": null, "padding": "behind", "columns": [], "fill": null}',NULL,NULL,X'2200402000');
INSERT INTO "views" VALUES(2,2,'{"split":"stratified","folds":2}','{"raw_input": [4], "order": [0], "inputs": {"axis": 0, "mean": [1.56666667925, 0.0, 0.0, 0.0], "deviation": [0.6544717990492, 1.0, 1.0, 1.0]}, "targets": null, "padding": "behind", "columns": [{"name": "size", "width": 1, "categories": []}, {"name": "colour", "width": 3, "categories": ["blue", "green", "red"]}], "fill": {"axis": 0, "values": [1.56666667925, 0.5, 0.08333333333333, 0.4166666666667]}}',0,0,X'99B592');
INSERT INTO "views" VALUES(3,2,'{"split":"stratified","folds":2,"fold":1}','{"raw_input": [4], "order": [0], "inputs": {"axis": 0, "mean": [1.627272710204, 0.0, 0.0, 0.0], "deviation": [0.9592452740768, 1.0, 1.0, 1.0]}, "targets": null, "padding": "behind", "columns": [{"name": "size", "width": 1, "categories": []}, {"name": "colour", "width": 3, "categories": ["blue", "green", "red"]}], "fill": {"axis": 0, "values": [1.627272710204, 0.1666666666667, 0.5833333333333, 0.25]}}',1,0,X'664A6D');
CREATE TABLE volunteers (
	id INTEGER NOT NULL, 
	name VARCHAR NOT NULL, 
	secret_hash VARCHAR, 
	page_key VARCHAR NOT NULL, 
	team VARCHAR NOT NULL, 
	team_key VARCHAR NOT NULL, 
	CONSTRAINT pk_volunteers PRIMARY KEY (id), 
	CONSTRAINT uq_volunteers_secret_hash UNIQUE (secret_hash), 
	CONSTRAINT uq_volunteers_page_key UNIQUE (page_key)
);
INSERT INTO "volunteers" VALUES(1,'sample','74cbd50a7e367e21af72079e4f3347f8e537d23c7e432993dab3f56a59bfd806','6e49f3bbbd7920621020381f2b59732a','team','team');
INSERT INTO "volunteers" VALUES(2,'other',NULL,'ae441f227e6b4bb015962da774459578','','');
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
CREATE INDEX ix_audits_lease_id ON audits (lease_id);
CREATE INDEX ix_audits_stage_due_at ON audits (stage, due_at);
CREATE INDEX ix_rungs_sweep_id_epoch_loss ON rungs (sweep_id, epoch, loss);
CREATE INDEX ix_runs_sweep_id_cost ON runs (sweep_id, cost) WHERE cost IS NOT NULL;
CREATE INDEX ix_hosts_volunteer_id ON hosts (volunteer_id);
COMMIT;
