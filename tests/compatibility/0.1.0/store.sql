BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0003');
CREATE TABLE approvals (
	serial INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	owner VARCHAR NOT NULL, 
	request_id VARCHAR NOT NULL, 
	kind VARCHAR NOT NULL, 
	sandbox_id VARCHAR, 
	task_id VARCHAR, 
	request JSON NOT NULL, 
	rules JSON NOT NULL, 
	reason VARCHAR NOT NULL, 
	status VARCHAR NOT NULL, 
	created_at DOUBLE NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	decided_by VARCHAR, 
	note VARCHAR, 
	PRIMARY KEY (serial), 
	UNIQUE (id)
);
INSERT INTO "approvals" VALUES(1,'apr_0ea5d646893da9cc68669914','default','ada','approved','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','approved',1.79828028243449854848e+09,1.79836668258718585964e+09,'root','this once');
INSERT INTO "approvals" VALUES(2,'apr_4a48015e6e6d9151d009343e','default','ada','denied','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','denied',1798280282.45853,1.79836668259989738462e+09,'root','too long');
INSERT INTO "approvals" VALUES(3,'apr_a67406afdd2e6e9894d0a2b3','default','ada','waiting','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','pending',1.79828028251670789718e+09,1.7983666825167078972e+09,NULL,NULL);
CREATE TABLE datasets (
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	name VARCHAR, 
	token VARCHAR, 
	place JSON NOT NULL, 
	last_version INTEGER NOT NULL, 
	untidy BOOLEAN NOT NULL, 
	node VARCHAR NOT NULL, 
	created_at DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "datasets" VALUES('ds_e7369c0c4315b193','default','sales',NULL,'{}',2,0,'a8742ef3b0dbd660',1.79828028361768221853e+09);
CREATE TABLE events (
	serial INTEGER NOT NULL, 
	sandbox_id VARCHAR, 
	tenant VARCHAR NOT NULL, 
	owner VARCHAR, 
	task_id VARCHAR, 
	time DOUBLE NOT NULL, 
	type VARCHAR NOT NULL, 
	state VARCHAR, 
	cleanup VARCHAR, 
	failure_category VARCHAR, 
	message VARCHAR NOT NULL, 
	request_id VARCHAR, 
	policy_decision VARCHAR, 
	policy_rule VARCHAR, 
	process_id VARCHAR, 
	PRIMARY KEY (serial), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
);
INSERT INTO "events" VALUES(1,NULL,'default','ada',NULL,1.79828028243902397157e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_0ea5d646893da9cc68669914`, repeat it with request ID approved','approved','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(2,NULL,'default','ada',NULL,1.79828028246007943155e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_4a48015e6e6d9151d009343e`, repeat it with request ID denied','denied','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(3,NULL,'default','ada',NULL,1.79828028251837110512e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_a67406afdd2e6e9894d0a2b3`, repeat it with request ID waiting','waiting','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(4,NULL,'default','ada',NULL,1.79828028259022498127e+09,'admission',NULL,NULL,NULL,'create: root approved apr_0ea5d646893da9cc68669914 (this once)','approved','approval_granted','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(5,NULL,'default','ada',NULL,1.7982802826006574631e+09,'admission',NULL,NULL,NULL,'create: root denied apr_4a48015e6e6d9151d009343e (too long)','denied','approval_denied','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(6,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028261570262904e+09,'state','requested','not_started',NULL,'requested by root','create-1','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(7,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028261762142177e+09,'state','provisioning','not_started',NULL,'given to backend plain','create-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(8,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028263281679156e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:33:02+00:00','create-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(9,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028267394256591e+09,'command_started','running','not_started',NULL,'','exec-1',NULL,NULL,'proc_2b5a7a4e1907f305');
INSERT INTO "events" VALUES(10,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028268276214596e+09,'command_ended','running','not_started',NULL,'','exec-1',NULL,NULL,'proc_2b5a7a4e1907f305');
INSERT INTO "events" VALUES(11,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028269654703139e+09,'command_started','running','not_started',NULL,'','req_14dd7914595024ca8e28c670',NULL,NULL,'proc_59737e39f1b89a29');
INSERT INTO "events" VALUES(12,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028270366930968e+09,'command_ended','running','not_started',NULL,'','req_14dd7914595024ca8e28c670',NULL,NULL,'proc_59737e39f1b89a29');
INSERT INTO "events" VALUES(13,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028270879745485e+09,'command_started','running','not_started',NULL,'','req_67d1c4e7d7d96889ff9b1099',NULL,NULL,'proc_98a1f38805cc4841');
INSERT INTO "events" VALUES(14,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028271745371819e+09,'command_ended','running','not_started',NULL,'','req_67d1c4e7d7d96889ff9b1099',NULL,NULL,'proc_98a1f38805cc4841');
INSERT INTO "events" VALUES(15,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028272303390498e+09,'command_started','running','not_started',NULL,'','req_8fa5e9e05b96d25ef999ebe5',NULL,NULL,'proc_26dcce6adadb5273');
INSERT INTO "events" VALUES(16,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028272882771499e+09,'command_ended','running','not_started',NULL,'','req_8fa5e9e05b96d25ef999ebe5',NULL,NULL,'proc_26dcce6adadb5273');
INSERT INTO "events" VALUES(17,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028273331165312e+09,'command_started','running','not_started',NULL,'','req_2c72f9cf1519d2ca66166880',NULL,NULL,'proc_832d47a4b79b5878');
INSERT INTO "events" VALUES(18,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028284430694577e+09,'command_ended','running','not_started',NULL,'','req_2c72f9cf1519d2ca66166880',NULL,NULL,'proc_832d47a4b79b5878');
INSERT INTO "events" VALUES(19,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028285393166536e+09,'pending','ready','not_started',NULL,'to stop: asked by root','stop-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(20,'sbx-98957eb27925e91c','default',NULL,NULL,1.79828028289323854443e+09,'state','stopped','not_started',NULL,'stopped; its files are kept until 2027-01-02T10:18:02+00:00','stop-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(21,'sbx-d7ca1162f1c9c96e','default',NULL,NULL,1.79828028290151476862e+09,'state','requested','not_started',NULL,'requested by root','req_088ccc438ff2fc6dd75a4e41','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(22,'sbx-d7ca1162f1c9c96e','default',NULL,NULL,1.79828028290206050872e+09,'state','provisioning','not_started',NULL,'given to backend plain','req_088ccc438ff2fc6dd75a4e41',NULL,NULL,NULL);
INSERT INTO "events" VALUES(23,'sbx-d7ca1162f1c9c96e','default',NULL,NULL,1.7982802829094223976e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:33:02+00:00','req_088ccc438ff2fc6dd75a4e41',NULL,NULL,NULL);
INSERT INTO "events" VALUES(24,'sbx-d7ca1162f1c9c96e','default',NULL,NULL,1.79828028291447019572e+09,'command_started','running','not_started',NULL,'','req_094ff46e9dec8c758985b43c',NULL,NULL,'proc_7bbeb911e8283adf');
INSERT INTO "events" VALUES(25,'sbx-d7ca1162f1c9c96e','default',NULL,NULL,1.79828028292152905468e+09,'command_ended','running','not_started',NULL,'','req_094ff46e9dec8c758985b43c',NULL,NULL,'proc_7bbeb911e8283adf');
INSERT INTO "events" VALUES(26,'sbx-d7ca1162f1c9c96e','default',NULL,NULL,1.79828028293064856525e+09,'state','deleted','pending',NULL,'ended by root','req_d9384bf43d1f0aeb5ce048f3',NULL,NULL,NULL);
INSERT INTO "events" VALUES(27,'sbx-d7ca1162f1c9c96e','default',NULL,NULL,1.79828028293837070472e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(28,'sbx-4cbe349ff09c9d6a','default',NULL,NULL,1.79828028294691634175e+09,'state','requested','not_started',NULL,'requested by root','req_f4c700e794509fdf65219c6b','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(29,'sbx-4cbe349ff09c9d6a','default',NULL,NULL,1.79828028294755792619e+09,'state','provisioning','not_started',NULL,'given to backend plain','req_f4c700e794509fdf65219c6b',NULL,NULL,NULL);
INSERT INTO "events" VALUES(30,'sbx-4cbe349ff09c9d6a','default',NULL,NULL,1.79828028295506477359e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:33:02+00:00','req_f4c700e794509fdf65219c6b',NULL,NULL,NULL);
INSERT INTO "events" VALUES(31,'sbx-4cbe349ff09c9d6a','default',NULL,NULL,1.79828028296138596529e+09,'state','cancelled','pending',NULL,'ended by root','req_2cad8f334e0dfbbaf9d6060c',NULL,NULL,NULL);
INSERT INTO "events" VALUES(32,'sbx-4cbe349ff09c9d6a','default',NULL,NULL,1.79828028296808743475e+09,'cleanup','cancelled','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(33,'sbx-7eadaf64bc63a26b','default',NULL,NULL,1.79828028381104016299e+09,'state','requested','not_started',NULL,'requested by root','req_08d9b079c90bd23eb023f960','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(34,'sbx-7eadaf64bc63a26b','default',NULL,NULL,1.7982802838161861896e+09,'state','provisioning','not_started',NULL,'given to backend local','req_08d9b079c90bd23eb023f960',NULL,NULL,NULL);
INSERT INTO "events" VALUES(35,'sbx-7eadaf64bc63a26b','default',NULL,NULL,1.79828028396931362156e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:33:03+00:00','req_08d9b079c90bd23eb023f960',NULL,NULL,NULL);
INSERT INTO "events" VALUES(36,'sbx-7eadaf64bc63a26b','default',NULL,NULL,1.79828028439872813224e+09,'dataset','ready','not_started',NULL,'the work in dataset sales is committing',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(37,'sbx-7eadaf64bc63a26b','default',NULL,NULL,1.79828028440124964714e+09,'state','deleted','pending',NULL,'ended by root','req_8fb52bd7ee2809f791b48c31',NULL,NULL,NULL);
INSERT INTO "events" VALUES(38,'sbx-7eadaf64bc63a26b','default',NULL,NULL,1.79828028441613841053e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(39,'sbx-7eadaf64bc63a26b','default',NULL,NULL,1.7982802845539209843e+09,'dataset','deleted','confirmed',NULL,'the work in dataset sales is committed as version 2',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(40,'sbx-742f75ed73f65839','default',NULL,NULL,1798280284.76393,'state','requested','not_started',NULL,'requested by root','req_1a19bd249c94e218','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(41,'sbx-742f75ed73f65839','default',NULL,NULL,1.79828028476585292817e+09,'state','provisioning','not_started',NULL,'given to backend local','req_1a19bd249c94e218',NULL,NULL,NULL);
INSERT INTO "events" VALUES(42,'sbx-742f75ed73f65839','default',NULL,NULL,1.79828028478116536134e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:33:04+00:00','req_1a19bd249c94e218',NULL,NULL,NULL);
INSERT INTO "events" VALUES(43,'sbx-742f75ed73f65839','default',NULL,NULL,1.79828028479230594633e+09,'state','succeeded','pending',NULL,'ended by root','req_5f3060150f00e4f3',NULL,NULL,NULL);
INSERT INTO "events" VALUES(44,'sbx-742f75ed73f65839','default',NULL,NULL,1.7982802848013267517e+09,'cleanup','succeeded','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(45,'sbx-96d1e83ce63374bc','default',NULL,NULL,1.79828028482076287273e+09,'state','requested','not_started',NULL,'requested by root','req_e8bc99654d79a42306ce5d90','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(46,'sbx-96d1e83ce63374bc','default',NULL,NULL,1.79828028482118082043e+09,'state','provisioning','not_started',NULL,'given to backend local','req_e8bc99654d79a42306ce5d90',NULL,NULL,NULL);
INSERT INTO "events" VALUES(47,'sbx-96d1e83ce63374bc','default',NULL,NULL,1.79828028483556342119e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:33:04+00:00','req_e8bc99654d79a42306ce5d90',NULL,NULL,NULL);
INSERT INTO "events" VALUES(48,'sbx-96d1e83ce63374bc','default',NULL,NULL,1.79828028484632730481e+09,'pending','ready','not_started',NULL,'to stop: asked by root','req_8581201de86e7bc850171a73',NULL,NULL,NULL);
INSERT INTO "events" VALUES(49,'sbx-96d1e83ce63374bc','default',NULL,NULL,1.79828028485716342925e+09,'state','stopped','not_started',NULL,'stopped; its files are kept until 2027-01-02T10:18:04+00:00','req_8581201de86e7bc850171a73',NULL,NULL,NULL);
INSERT INTO "events" VALUES(50,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028490579509739e+09,'state','requested','not_started',NULL,'requested by root','req_f8d37a7556017aefcc746ef6','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(51,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028490648174288e+09,'state','provisioning','not_started',NULL,'given to backend local','req_f8d37a7556017aefcc746ef6',NULL,NULL,NULL);
INSERT INTO "events" VALUES(52,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028492146134377e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:28:04+00:00','req_f8d37a7556017aefcc746ef6',NULL,NULL,NULL);
INSERT INTO "events" VALUES(53,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028495833182331e+09,'command_started','running','not_started',NULL,'','req_f8d37a7556017aefcc746ef6:5879.1',NULL,NULL,'proc_fc79709ce2960f87');
INSERT INTO "events" VALUES(54,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028496415829665e+09,'command_ended','running','not_started',NULL,'','req_f8d37a7556017aefcc746ef6:5879.1',NULL,NULL,'proc_fc79709ce2960f87');
INSERT INTO "events" VALUES(55,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028500422906874e+09,'command_started','running','not_started',NULL,'','req_f8d37a7556017aefcc746ef6:5879.3',NULL,NULL,'proc_d4afba5964c0a645');
INSERT INTO "events" VALUES(56,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028502212929722e+09,'command_ended','running','not_started',NULL,'','req_f8d37a7556017aefcc746ef6:5879.3',NULL,NULL,'proc_d4afba5964c0a645');
INSERT INTO "events" VALUES(57,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028503239202495e+09,'command_started','running','not_started',NULL,'','req_f8d37a7556017aefcc746ef6:5879.4',NULL,NULL,'proc_a7e88aacab733b79');
INSERT INTO "events" VALUES(58,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028504309272769e+09,'command_ended','running','not_started',NULL,'','req_f8d37a7556017aefcc746ef6:5879.4',NULL,NULL,'proc_a7e88aacab733b79');
INSERT INTO "events" VALUES(59,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028505431485178e+09,'command_started','running','not_started',NULL,'','req_f8d37a7556017aefcc746ef6:5879.5',NULL,NULL,'proc_37be88ab8834800d');
INSERT INTO "events" VALUES(60,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028506011652941e+09,'command_ended','running','not_started',NULL,'','req_f8d37a7556017aefcc746ef6:5879.5',NULL,NULL,'proc_37be88ab8834800d');
INSERT INTO "events" VALUES(61,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028509203696251e+09,'command_started','running','not_started',NULL,'','req_f8d37a7556017aefcc746ef6:5879.6',NULL,NULL,'proc_6825f1f791fa24f8');
INSERT INTO "events" VALUES(62,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028509731197362e+09,'command_ended','running','not_started',NULL,'','req_f8d37a7556017aefcc746ef6:5879.6',NULL,NULL,'proc_6825f1f791fa24f8');
INSERT INTO "events" VALUES(63,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028513059449194e+09,'state','succeeded','pending',NULL,'ended by root','req_f8d37a7556017aefcc746ef6:5879.7',NULL,NULL,NULL);
INSERT INTO "events" VALUES(64,'sbx-e12d973c7e5ba348','default',NULL,NULL,1.79828028514086365706e+09,'cleanup','succeeded','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(65,'sbx-098603f2b5c5fc41','default',NULL,NULL,1.7982802851852283478e+09,'state','requested','not_started',NULL,'requested by root','req_00c0ab91bc46db5a025b5279','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(66,'sbx-098603f2b5c5fc41','default',NULL,NULL,1.7982802851861510277e+09,'state','provisioning','not_started',NULL,'given to backend local','req_00c0ab91bc46db5a025b5279',NULL,NULL,NULL);
INSERT INTO "events" VALUES(67,'sbx-098603f2b5c5fc41','default',NULL,NULL,1.79828028520005369188e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:28:05+00:00','req_00c0ab91bc46db5a025b5279',NULL,NULL,NULL);
INSERT INTO "events" VALUES(68,'sbx-098603f2b5c5fc41','default',NULL,NULL,1.79828028523088097575e+09,'command_started','running','not_started',NULL,'','req_00c0ab91bc46db5a025b5279:540a.1',NULL,NULL,'proc_ac6702b160f9ce10');
INSERT INTO "events" VALUES(69,'sbx-098603f2b5c5fc41','default',NULL,NULL,1.79828028523652267453e+09,'command_ended','running','not_started',NULL,'','req_00c0ab91bc46db5a025b5279:540a.1',NULL,NULL,'proc_ac6702b160f9ce10');
INSERT INTO "events" VALUES(70,'sbx-098603f2b5c5fc41','default',NULL,NULL,1.79828028526191329959e+09,'command_started','running','not_started',NULL,'','req_00c0ab91bc46db5a025b5279:540a.3',NULL,NULL,'proc_279dcca605659296');
INSERT INTO "events" VALUES(71,'sbx-098603f2b5c5fc41','default',NULL,NULL,1.79828028526771116252e+09,'command_ended','running','not_started',NULL,'','req_00c0ab91bc46db5a025b5279:540a.3',NULL,NULL,'proc_279dcca605659296');
INSERT INTO "events" VALUES(72,'sbx-098603f2b5c5fc41','default',NULL,NULL,1.79828028528301239012e+09,'command_started','running','not_started',NULL,'','req_00c0ab91bc46db5a025b5279:540a.4',NULL,NULL,'proc_bdd60bed4c0cc166');
INSERT INTO "events" VALUES(73,'sbx-098603f2b5c5fc41','default',NULL,NULL,1.79828028529279494284e+09,'command_ended','running','not_started',NULL,'','req_00c0ab91bc46db5a025b5279:540a.4',NULL,NULL,'proc_bdd60bed4c0cc166');
INSERT INTO "events" VALUES(74,'sbx-098603f2b5c5fc41','default',NULL,NULL,1.79828028530831766128e+09,'state','deleted','pending',NULL,'ended by root','req_42af231134f3ac9e2c29d88b',NULL,NULL,NULL);
INSERT INTO "events" VALUES(75,'sbx-098603f2b5c5fc41','default',NULL,NULL,1798280285.31694,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
CREATE TABLE folders (
	"key" VARCHAR NOT NULL, 
	driver VARCHAR NOT NULL, 
	options VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	used_at DOUBLE NOT NULL, 
	PRIMARY KEY ("key", driver, options, node)
);
INSERT INTO "folders" VALUES('vol_7e01b3f423c5bf45','local','{}','a8742ef3b0dbd660',0.0);
INSERT INTO "folders" VALUES('ds_e7369c0c4315b193-2','local','{}','a8742ef3b0dbd660',0.0);
CREATE TABLE images (
	tenant VARCHAR NOT NULL, 
	name VARCHAR NOT NULL, 
	arch VARCHAR NOT NULL, 
	digest VARCHAR NOT NULL, 
	source VARCHAR NOT NULL, 
	image JSON NOT NULL, 
	added_at DOUBLE NOT NULL, 
	used_at DOUBLE NOT NULL, 
	PRIMARY KEY (tenant, name, arch)
);
INSERT INTO "images" VALUES('default','tiny:1','x86_64','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','imported','{"digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "config_digest": "sha256:d962c48829556d9dfc4e3b5ab838eb882aac07fe1e8da87c31687fe0d57c05b3", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.79828028342715930936e+09,1.79828028483475160599e+09);
INSERT INTO "images" VALUES('default','snap_2cbf4f8b631abb84','x86_64','sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c','snapshot','{"digest": "sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c", "config_digest": "sha256:d1da268a984d9f410a026fdbab6e449a83c4cff62aa8a0ab7af4bb0d5cc8d3f8", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}, {"digest": "sha256:c81a3f90f92b2083bb5141375485ca2b07ab29f64123da9024e1f02dca050f39", "diff_id": "sha256:c81a3f90f92b2083bb5141375485ca2b07ab29f64123da9024e1f02dca050f39", "size": 7680, "unpacked_size": 7680}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.79828028437829899781e+09,1.79828028478005266192e+09);
INSERT INTO "images" VALUES('default','template/default/ready/1','x86_64','sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c','template','{"digest": "sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c", "config_digest": "sha256:d1da268a984d9f410a026fdbab6e449a83c4cff62aa8a0ab7af4bb0d5cc8d3f8", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}, {"digest": "sha256:c81a3f90f92b2083bb5141375485ca2b07ab29f64123da9024e1f02dca050f39", "diff_id": "sha256:c81a3f90f92b2083bb5141375485ca2b07ab29f64123da9024e1f02dca050f39", "size": 7680, "unpacked_size": 7680}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.79828028480279159548e+09,1.79828028480279231071e+09);
CREATE TABLE intervals (
	serial INTEGER NOT NULL, 
	sandbox_id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	backend VARCHAR NOT NULL, 
	start DOUBLE NOT NULL, 
	"end" DOUBLE NOT NULL, 
	billable BOOLEAN NOT NULL, 
	amount VARCHAR, 
	unit VARCHAR, 
	settled BOOLEAN NOT NULL, 
	PRIMARY KEY (serial), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
);
INSERT INTO "intervals" VALUES(1,'sbx-98957eb27925e91c','default','plain',1798280282.627,1.79828028285235214231e+09,1,'0.000225000','USD',1);
INSERT INTO "intervals" VALUES(2,'sbx-d7ca1162f1c9c96e','default','plain',1798280282.907,1.79828028292822027201e+09,1,'0.000021000','USD',1);
INSERT INTO "intervals" VALUES(3,'sbx-4cbe349ff09c9d6a','default','plain',1798280282.952,1.79828028296020865444e+09,1,'0.000008000','USD',1);
INSERT INTO "intervals" VALUES(4,'sbx-7eadaf64bc63a26b','default','local',1798280283.964,1.79828028439906549454e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(5,'sbx-742f75ed73f65839','default','local',1798280284.777,1.79828028479121541979e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(6,'sbx-96d1e83ce63374bc','default','local',1798280284.833,1.79828028484601879118e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(7,'sbx-e12d973c7e5ba348','default','local',1798280284.919,1.79828028512930631634e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(8,'sbx-098603f2b5c5fc41','default','local',1798280285.197,1.79828028530723309512e+09,0,NULL,NULL,1);
CREATE TABLE keys (
	id VARCHAR NOT NULL, 
	hash VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	owner VARCHAR NOT NULL, 
	role VARCHAR NOT NULL, 
	permissions JSON NOT NULL, 
	all_tenants BOOLEAN NOT NULL, 
	sandbox_id VARCHAR, 
	created_by VARCHAR NOT NULL, 
	created_at DOUBLE NOT NULL, 
	expires_at DOUBLE, 
	revoked_at DOUBLE, 
	PRIMARY KEY (id), 
	UNIQUE (hash)
);
INSERT INTO "keys" VALUES('key_fe5d8d52d6a723d5','a6bf2dd30c1a8a6d6b65d9134d47508c351069be8051b863a9a3d7628cac0c4d','default','ada','agent','["readiness", "read", "create", "exec", "images", "data", "secrets"]',0,NULL,'root',1.7982802820825116634e+09,NULL,NULL);
INSERT INTO "keys" VALUES('key_5ffa8c3e23c93d10','ffcf83a247645ca9d7dfa712366aa17289c3070ead65fce5b64406fcf8ee27da','default','ada','viewer','["readiness", "read"]',0,NULL,'root',1.79828028210585069658e+09,NULL,NULL);
INSERT INTO "keys" VALUES('key_bf0e79b00aac81e6','727d72f5725bad98a3da0cad9f835c61eb06cbccca66e14b2e61a0746a65f286','acme','key_bf0e79b00aac81e6','admin','["readiness", "read", "create", "exec", "images", "data", "secrets", "admin"]',0,NULL,'root',1.79828028211746811866e+09,1.80087228211746811865e+09,1.79828028213061714177e+09);
CREATE TABLE labels (
	sandbox_id VARCHAR NOT NULL, 
	"key" VARCHAR NOT NULL, 
	value VARCHAR NOT NULL, 
	PRIMARY KEY (sandbox_id, "key"), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
);
INSERT INTO "labels" VALUES('sbx-98957eb27925e91c','team','evals');
INSERT INTO "labels" VALUES('sbx-742f75ed73f65839','sandyard.template','req_a9e881f4107c41f5cad2e619');
INSERT INTO "labels" VALUES('sbx-e12d973c7e5ba348','sandyard.task','587925f6b11d7210');
INSERT INTO "labels" VALUES('sbx-098603f2b5c5fc41','sandyard.task','540ac3f69489174f');
CREATE TABLE nodes (
	id VARCHAR NOT NULL, 
	name VARCHAR NOT NULL, 
	url VARCHAR, 
	certificate VARCHAR, 
	version VARCHAR NOT NULL, 
	holder VARCHAR NOT NULL, 
	lease DOUBLE NOT NULL, 
	seen_at DOUBLE NOT NULL, 
	since DOUBLE NOT NULL, 
	present BOOLEAN NOT NULL, 
	last_commit VARCHAR, 
	PRIMARY KEY (id)
);
CREATE TABLE operations (
	tenant VARCHAR NOT NULL, 
	request_id VARCHAR NOT NULL, 
	kind VARCHAR NOT NULL, 
	body_hash VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	sandbox_id VARCHAR, 
	process_id VARCHAR, 
	status VARCHAR NOT NULL, 
	result JSON, 
	created_at DOUBLE NOT NULL, 
	PRIMARY KEY (tenant, request_id), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
)
 WITHOUT ROWID

;
INSERT INTO "operations" VALUES('default','create-1','create','b8081f7382890152d184fff90ad652f852577324f29d440b77a77d1699175560','a8742ef3b0dbd660','sbx-98957eb27925e91c',NULL,'done','null',1.79828028261588048937e+09);
INSERT INTO "operations" VALUES('default','exec-1','exec','0ad5182a30b7495db7c2d3a441bf7ed80bb5ecacbfd4b0569e8977f7f0efb40c','a8742ef3b0dbd660','sbx-98957eb27925e91c','proc_2b5a7a4e1907f305','done','null',1.79828028267402887339e+09);
INSERT INTO "operations" VALUES('default','req_00c0ab91bc46db5a025b5279','create','1f5475fbaaffd7b6ae5c1abaca9da73cb8b0c058ace4d4e852b81fd30fd64a36','a8742ef3b0dbd660','sbx-098603f2b5c5fc41',NULL,'done','null',1.79828028518543314934e+09);
INSERT INTO "operations" VALUES('default','req_00c0ab91bc46db5a025b5279:540a.1','exec','5e257fb452654ae56dbe66f0fd85c55f8fa1308274d4b35c780cf1d7936196a1','a8742ef3b0dbd660','sbx-098603f2b5c5fc41','proc_ac6702b160f9ce10','done','null',1.79828028523095321657e+09);
INSERT INTO "operations" VALUES('default','req_00c0ab91bc46db5a025b5279:540a.1:remove','remove','ac3e5d42d98a1d65c51c14ff5eceb63a8976fe1ceaf631bf9a51de9953ac9f69','a8742ef3b0dbd660','sbx-098603f2b5c5fc41',NULL,'done','null',1.79828028522545814516e+09);
INSERT INTO "operations" VALUES('default','req_00c0ab91bc46db5a025b5279:540a.1:write','upload','ac3e5d42d98a1d65c51c14ff5eceb63a8976fe1ceaf631bf9a51de9953ac9f69','a8742ef3b0dbd660','sbx-098603f2b5c5fc41',NULL,'done','"cb392ddcea7456be2ef7b3fb69478d5a003bae9235e4a6229158cd95a0143c34"',1.7982802852134337425e+09);
INSERT INTO "operations" VALUES('default','req_00c0ab91bc46db5a025b5279:540a.2:0','upload','6c705393d06f0fb115e6ab34743c4829fffbd3b6a7d78f866febf2ec0bc534cd','a8742ef3b0dbd660','sbx-098603f2b5c5fc41',NULL,'done','"4bbc39310a3c145229f660f371c4a47326618a664768faee968ebae5f73f6d41"',1.79828028525008440019e+09);
INSERT INTO "operations" VALUES('default','req_00c0ab91bc46db5a025b5279:540a.3','exec','e0cce5d984b8ef76ab219e3ae9b052ead650b0618aa946e20ad3c820e11d8391','a8742ef3b0dbd660','sbx-098603f2b5c5fc41','proc_279dcca605659296','done','null',1.79828028526198959347e+09);
INSERT INTO "operations" VALUES('default','req_00c0ab91bc46db5a025b5279:540a.4','exec','2c176ccddd760511fa8e5b9e093ae8dd7248589fb73f4a488c8037adfef1153a','a8742ef3b0dbd660','sbx-098603f2b5c5fc41','proc_bdd60bed4c0cc166','done','null',1.79828028528308773038e+09);
INSERT INTO "operations" VALUES('default','req_088ccc438ff2fc6dd75a4e41','create','51b2f3af6989db9aa90a98d6b4b2fd06ff6052ea1dff9b704709f7ffc51f9c33','a8742ef3b0dbd660','sbx-d7ca1162f1c9c96e',NULL,'done','null',1.79828028290167093276e+09);
INSERT INTO "operations" VALUES('default','req_089e2e5cdac69c7289391fb9','secret set','a79520319dd91fbb91ddd8389a27b26cbaf819932993ec2045bcc369989f79f1','a8742ef3b0dbd660',NULL,NULL,'done','{"name": "BROKERED", "host": "api.example.invalid", "header": "Authorization: Bearer {}", "url": "http://brokered.secret.internal", "set_by": "root", "set_at": "2026-12-26T10:18:02.204270Z", "replayed": false}',1.79828028221279120446e+09);
INSERT INTO "operations" VALUES('default','req_08d9b079c90bd23eb023f960','create','f810244227bf760eb610b7cdfcd389f1ccd715b039a8cea6d8f73b7503eede97','a8742ef3b0dbd660','sbx-7eadaf64bc63a26b',NULL,'done','null',1.79828028381482934953e+09);
INSERT INTO "operations" VALUES('default','req_094ff46e9dec8c758985b43c','exec','5dd755478850c2e0ecb64e549b6bdf3e5cbc1966ca681f26295778cf1123ed19','a8742ef3b0dbd660','sbx-d7ca1162f1c9c96e','proc_7bbeb911e8283adf','done','null',1.79828028291455698016e+09);
INSERT INTO "operations" VALUES('default','req_0b21d9c9ef1c1b2d6f5c2852','approval approved','a2944c657b52911f12e7c4fe04993b6a505f7751f840a19502765e947d69ab9c','a8742ef3b0dbd660',NULL,NULL,'done','null',1.79828028259005880356e+09);
INSERT INTO "operations" VALUES('default','req_0e6fdcdd25ee6e49f4a6f203','upload','c8beb498b2952e1aa5c7540ac17ab84ff2e633d6dcff5e6ff4cfe53779e6c479','a8742ef3b0dbd660','sbx-7eadaf64bc63a26b',NULL,'done','"1459176666793918155004d7adee991b75e094e19c1e9184759126510c9a4b0f"',1.7982802839753885269e+09);
INSERT INTO "operations" VALUES('default','req_14dd7914595024ca8e28c670','exec','936743539f2a659b50ac1581749ce2b491e060914aae8aac80ae739c27bedff4','a8742ef3b0dbd660','sbx-98957eb27925e91c','proc_59737e39f1b89a29','done','null',1.79828028269664311408e+09);
INSERT INTO "operations" VALUES('default','req_1a19bd249c94e218','create','25bc415a60e64596e7e436a353f1c64e5db3965958d87242982fdacc03ca584d','a8742ef3b0dbd660','sbx-742f75ed73f65839',NULL,'done','null',1.79828028476428747176e+09);
INSERT INTO "operations" VALUES('default','req_28eb549073bf4637f00d2c68','upload','136339fc00b505c06e4a382c4a6ca2c306bab9b1961b4cfb0deb5e49ec2c2141','a8742ef3b0dbd660','sbx-7eadaf64bc63a26b',NULL,'done','"1b391ef533a26dd8b8588ab37e2b8928165b7db9e5f955c86444eb2aeebf2443"',1.79828028398303890224e+09);
INSERT INTO "operations" VALUES('default','req_2c72f9cf1519d2ca66166880','exec','896e34451e04de786828b977566d3c17e4c80f28874225f299449fba04ecd989','a8742ef3b0dbd660','sbx-98957eb27925e91c','proc_832d47a4b79b5878','done','null',1.7982802827334082126e+09);
INSERT INTO "operations" VALUES('default','req_2cad8f334e0dfbbaf9d6060c','delete','1b0929b97a958bf400b680508fbb3b36f5cf5a4d709d36636a85c69b071e7916','a8742ef3b0dbd660','sbx-4cbe349ff09c9d6a',NULL,'done','null',1.79828028296147966391e+09);
INSERT INTO "operations" VALUES('default','req_2e2961f6fcf5afe84c62d352','snapshot','36ebb96e5f63c4a51a778df82d0682e906fa624ae9614fe18ffa4b197daa45b2','a8742ef3b0dbd660',NULL,NULL,'done','{"snapshot_id": "snap_2cbf4f8b631abb84", "name": "prepared", "sandbox_id": "sbx-7eadaf64bc63a26b", "size": 7680, "arch": "x86_64", "only_on": null, "created_by": "root", "created_at": "2026-12-26T10:18:04.378299Z", "replayed": false}',1.79828028438724946969e+09);
INSERT INTO "operations" VALUES('default','req_42af231134f3ac9e2c29d88b','delete','543b683823a0558ff6955348a48b88c1a943c2a47a02831aa3422b3b8f0e3ae1','a8742ef3b0dbd660','sbx-098603f2b5c5fc41',NULL,'done','null',1.79828028530843615534e+09);
INSERT INTO "operations" VALUES('default','req_58a4d8cb199e64582086c48e','upload','06a62c0a1921bccfc18dffded4e764ad8646a1d903103d36ce41d3fcd2106130','a8742ef3b0dbd660','sbx-7eadaf64bc63a26b',NULL,'done','"678fec46edb9b47cb67b132e4ccadd64b77fd803a314b5eea995c95d64acac34"',1.79828028398919773098e+09);
INSERT INTO "operations" VALUES('default','req_5f3060150f00e4f3','delete','140171e1c689aca0813567bc6cea5a768e4f057e7b2d5ae8fc7bf864fba1d158','a8742ef3b0dbd660','sbx-742f75ed73f65839',NULL,'done','null',1.79828028479242634776e+09);
INSERT INTO "operations" VALUES('default','req_67d1c4e7d7d96889ff9b1099','exec','cb921147fe5e1617b0d9420513613d2d1164fa888b8bcff2d8c139b09c0ba018','a8742ef3b0dbd660','sbx-98957eb27925e91c','proc_98a1f38805cc4841','done','null',1.79828028270888638489e+09);
INSERT INTO "operations" VALUES('default','req_72ba4c09d9fd5f0c2c794e42','key create','55cb5730d935bccef191778b591f2a3dfb9f4ee045bffc51d27d2d8b1346e47c','a8742ef3b0dbd660',NULL,NULL,'done','"key_5ffa8c3e23c93d10"',1.79828028210801458362e+09);
INSERT INTO "operations" VALUES('default','req_770b20eb6fb21c18daa86be5','image import','21ed27c6f0278a845f63ef82dcca3b7bb78b0c7262dd46cfe7651d88f0e80f0e','a8742ef3b0dbd660',NULL,NULL,'done','{"name": "tiny:1", "digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "arch": "x86_64", "source": "imported", "size": 20480, "layers": 1, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "added_at": "2026-12-26T10:18:03.427159Z", "used_at": "2026-12-26T10:18:03.427161Z", "replayed": false}',1.79828028345130848885e+09);
INSERT INTO "operations" VALUES('default','req_833016f3d23600d706b973fe','dataset create','6f5bae0667101c4ccc6bbe6403e5f7b524de2a4c4333ff87174ceb33ea59a006','a8742ef3b0dbd660',NULL,NULL,'done','{"name": "sales", "current": {"dataset": "sales", "version": 1, "digest": "sha256:7c9680fa0216a765a810bbddcd135fd28ee34c9d325f5ae49f661cf23a76bf6e", "files": 1, "size": 8, "stored": 142, "created_by": "root", "created_at": "2026-12-26T10:18:03.649376Z", "sandbox_id": null}, "needs_token": false, "writer": null, "store": "folder", "created_at": "2026-12-26T10:18:03.617682Z", "replayed": false}',1.79828028365561962131e+09);
INSERT INTO "operations" VALUES('default','req_8581201de86e7bc850171a73','stop','a8097971335c25feb76817826b74c86f3ff61cee30aff6f99c1af376e39d0278','a8742ef3b0dbd660','sbx-96d1e83ce63374bc',NULL,'done','null',1.79828028484642267231e+09);
INSERT INTO "operations" VALUES('default','req_8fa5e9e05b96d25ef999ebe5','exec','3a507dcd997e0395a328e968a78571d84132c689e53e43d7d0bb50b2480e6239','a8742ef3b0dbd660','sbx-98957eb27925e91c','proc_26dcce6adadb5273','done','null',1.79828028272311711316e+09);
INSERT INTO "operations" VALUES('default','req_8fb52bd7ee2809f791b48c31','delete','b8325a452d26b5ade09f1c3e7db7a3b0250e565a111b3caf384ecec2863f7ba4','a8742ef3b0dbd660','sbx-7eadaf64bc63a26b',NULL,'done','null',1.79828028440141749377e+09);
INSERT INTO "operations" VALUES('default','req_a9e881f4107c41f5cad2e619','template create','d166add62d03ecb8b4d1233dc77640369a02a6c4f1f75efc577dacf63665cba5','a8742ef3b0dbd660',NULL,NULL,'done','{"name": "ready", "revision": 1, "status": "preparing", "image": null, "snapshot": "snap_2cbf4f8b631abb84", "image_digest": "sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c", "defaults": {"env": ["FROM"]}, "backend": null, "applied": {}, "uncertain": [], "error": null, "log": [], "created_by": "root", "created_at": "2026-12-26T10:18:04.748548Z", "replayed": false}',1.79828028475262331961e+09);
INSERT INTO "operations" VALUES('default','req_afe4c5d2e9de83cf7f77db8e','key create','861d04c36f941060da2f93f132608644e97ccc41954d17f11783794857162aeb','a8742ef3b0dbd660',NULL,NULL,'done','"key_bf0e79b00aac81e6"',1.7982802821195809841e+09);
INSERT INTO "operations" VALUES('default','req_cb650cec509fa48b32b74294','approval denied','cd473ec5c1b8f4e31cec50167af35b56865cab638ee35323bc5b9162e45fef2b','a8742ef3b0dbd660',NULL,NULL,'done','null',1.7982802826005387306e+09);
INSERT INTO "operations" VALUES('default','req_ce2dd69e9901af0439fdbaf5','key revoke','a19d4f5d2e3b52b4a20429d115d47fa479c2d6760c3a050e9e73828589a6e2f0','a8742ef3b0dbd660',NULL,NULL,'done','null',1.79828028212820887569e+09);
INSERT INTO "operations" VALUES('default','req_d11efd06f5594a4824939134','key create','48ecbd03e0ef693dcff8d363b82a36ce54a953409f29241c13d3f7cd5ab906ea','a8742ef3b0dbd660',NULL,NULL,'done','"key_fe5d8d52d6a723d5"',1.79828028208697462088e+09);
INSERT INTO "operations" VALUES('default','req_d649ece6b6b9960230adc89f','volume create','b52f84f597f84a19474782582d4bdf3f898a7a697df6385d5260526d9badefaa','a8742ef3b0dbd660',NULL,NULL,'done','{"name": "cache", "backend": "local", "used_by": [], "created_by": "root", "created_at": "2026-12-26T10:18:03.466132Z", "replayed": false}',1.79828028360533690452e+09);
INSERT INTO "operations" VALUES('default','req_d9384bf43d1f0aeb5ce048f3','delete','2304f7efa8b94aa80b9c1db92409caf2dbd6001cd11e9c21a9eb6c2708a2a672','a8742ef3b0dbd660','sbx-d7ca1162f1c9c96e',NULL,'done','null',1.79828028293077898025e+09);
INSERT INTO "operations" VALUES('default','req_e8bc99654d79a42306ce5d90','create','c710d65dfb10026f2865aeab3808b917d1f608c510d9b55ed0e0512da897a249','a8742ef3b0dbd660','sbx-96d1e83ce63374bc',NULL,'done','null',1.79828028482085585599e+09);
INSERT INTO "operations" VALUES('default','req_f0843dc15a06f2a524612b60','upload','97ce349d68760bf512bc143887409449da9bdab01abd51739762f897fa70d594','a8742ef3b0dbd660','sbx-96d1e83ce63374bc',NULL,'done','"36ffe40b787637b5d8226518d1102f6dd4cac8ca2cae52a982ff901203982559"',1.79828028484069752691e+09);
INSERT INTO "operations" VALUES('default','req_f11c5dc0a37168925b8c700d','secret set','3705bd13cfba620bbc241eb777dddb3505011eb620ef309e7d3b93c8ab8db0af','a8742ef3b0dbd660',NULL,NULL,'done','{"name": "PASSWORD", "host": null, "header": null, "url": null, "set_by": "root", "set_at": "2026-12-26T10:18:02.180547Z", "replayed": false}',1.79828028219103932378e+09);
INSERT INTO "operations" VALUES('default','req_f4c700e794509fdf65219c6b','create','1c845e7e4f0655906990a9cc0b766805c4be9338e8f7ec7a5c277acb46e02108','a8742ef3b0dbd660','sbx-4cbe349ff09c9d6a',NULL,'done','null',1.79828028294704055783e+09);
INSERT INTO "operations" VALUES('default','req_f8d37a7556017aefcc746ef6','create','3a154c258160deb7c739a180288a1c92090dc37be3a73e99836aa7fc7611cdb4','a8742ef3b0dbd660','sbx-e12d973c7e5ba348',NULL,'done','null',1.79828028490588927267e+09);
INSERT INTO "operations" VALUES('default','req_f8d37a7556017aefcc746ef6:5879.1','exec','ae1338d70ae75663fca76d6597ab4f66ecb0f500ea3de1b71859e8a8d9cf2aac','a8742ef3b0dbd660','sbx-e12d973c7e5ba348','proc_fc79709ce2960f87','done','null',1.79828028495843243598e+09);
INSERT INTO "operations" VALUES('default','req_f8d37a7556017aefcc746ef6:5879.1:remove','remove','bb016e7cc3128cbdf6bfd7c036cf9e95f5adb9f90e692f5fa175baea74f8645c','a8742ef3b0dbd660','sbx-e12d973c7e5ba348',NULL,'done','null',1.79828028495048451423e+09);
INSERT INTO "operations" VALUES('default','req_f8d37a7556017aefcc746ef6:5879.1:write','upload','bb016e7cc3128cbdf6bfd7c036cf9e95f5adb9f90e692f5fa175baea74f8645c','a8742ef3b0dbd660','sbx-e12d973c7e5ba348',NULL,'done','"caafe6ad3656f21f368348e4eceb22bf60db11e4f0ff438c591c7cfd211eab7f"',1.79828028493530178068e+09);
INSERT INTO "operations" VALUES('default','req_f8d37a7556017aefcc746ef6:5879.2:0','upload','e987a4e2c82da75fbdf19ef9db9f488844c2e26d6a73124a5bd1827fc0c138b4','a8742ef3b0dbd660','sbx-e12d973c7e5ba348',NULL,'done','"4bbc39310a3c145229f660f371c4a47326618a664768faee968ebae5f73f6d41"',1.79828028498263144487e+09);
INSERT INTO "operations" VALUES('default','req_f8d37a7556017aefcc746ef6:5879.3','exec','dfcd7a5f54db73af3ccef29ae20f3e4105902f15da2e474444139dff03541512','a8742ef3b0dbd660','sbx-e12d973c7e5ba348','proc_d4afba5964c0a645','done','null',1.79828028500434041023e+09);
INSERT INTO "operations" VALUES('default','req_f8d37a7556017aefcc746ef6:5879.4','exec','8dc691d1fccfb8030550c9b0d49d8da73ad88d1e45ed5dc27626ad9007e48258','a8742ef3b0dbd660','sbx-e12d973c7e5ba348','proc_a7e88aacab733b79','done','null',1.79828028503247237205e+09);
INSERT INTO "operations" VALUES('default','req_f8d37a7556017aefcc746ef6:5879.5','exec','523c44bcf4e0df0f47904c2c7c7a7f19e44ce5a37643e907fa0457e68c692b32','a8742ef3b0dbd660','sbx-e12d973c7e5ba348','proc_37be88ab8834800d','done','null',1.79828028505443644519e+09);
INSERT INTO "operations" VALUES('default','req_f8d37a7556017aefcc746ef6:5879.6','exec','d4947714e4af139b95f3b54b14a13ea2871ccf402477fccbc43eb291148a0e74','a8742ef3b0dbd660','sbx-e12d973c7e5ba348','proc_6825f1f791fa24f8','done','null',1.79828028509211111066e+09);
INSERT INTO "operations" VALUES('default','req_f8d37a7556017aefcc746ef6:5879.7','delete','f72e35f7e0f3957449af49dd72cadd80902ae8671ac8feab35360eadb10a5434','a8742ef3b0dbd660','sbx-e12d973c7e5ba348',NULL,'done','null',1.79828028513069486621e+09);
INSERT INTO "operations" VALUES('default','stop-1','stop','970a0a3120fc4e35b1a7d010367152f0726f2a6031c479e3a7fbdaef3f27e1c2','a8742ef3b0dbd660','sbx-98957eb27925e91c',NULL,'done','null',1.79828028285404658312e+09);
INSERT INTO "operations" VALUES('default','write-1','upload','a7445af5686bb8b7686dbcfe270b35190ed7be132367e098716fdd8747a24484','a8742ef3b0dbd660','sbx-98957eb27925e91c',NULL,'done','"320b8bfe08f803052a3a6e79d6f953892f4f7f1d77965fe74374212866d81502"',1.79828028265449738499e+09);
CREATE TABLE output (
	serial INTEGER NOT NULL, 
	sandbox_id VARCHAR NOT NULL, 
	process_id VARCHAR NOT NULL, 
	start BIGINT NOT NULL, 
	"end" BIGINT NOT NULL, 
	data BLOB NOT NULL, 
	PRIMARY KEY (serial), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
);
INSERT INTO "output" VALUES(1,'sbx-98957eb27925e91c','proc_2b5a7a4e1907f305',0,15,X'000700000068C3A96C6C6F0A01080000007761726E696E670A');
INSERT INTO "output" VALUES(2,'sbx-98957eb27925e91c','proc_59737e39f1b89a29',0,3,X'0003000000FF00FE');
INSERT INTO "output" VALUES(3,'sbx-98957eb27925e91c','proc_98a1f38805cc4841',0,512,X'0000020000310A320A330A340A350A360A370A380A390A31300A31310A31320A31330A31340A31350A31360A31370A31380A31390A32300A32310A32320A32330A32340A32350A32360A32370A32380A32390A33300A33310A33320A33330A33340A33350A33360A33370A33380A33390A34300A34310A34320A34330A34340A34350A34360A34370A34380A34390A35300A35310A35320A35330A35340A35350A35360A35370A35380A35390A36300A36310A36320A36330A36340A36350A36360A36370A36380A36390A37300A37310A37320A37330A37340A37350A37360A37370A37380A37390A38300A38310A38320A38330A38340A38350A38360A38370A38380A38390A39300A39310A39320A39330A39340A39350A39360A39370A39380A39390A3130300A3130310A3130320A3130330A3130340A3130350A3130360A3130370A3130380A3130390A3131300A3131310A3131320A3131330A3131340A3131350A3131360A3131370A3131380A3131390A3132300A3132310A3132320A3132330A3132340A3132350A3132360A3132370A3132380A3132390A3133300A3133310A3133320A3133330A3133340A3133350A3133360A3133370A3133380A3133390A3134300A3134310A3134320A3134330A3134340A3134350A3134360A3134370A3134380A3134390A3135300A3135310A3135320A3135330A3135340A3135350A');
INSERT INTO "output" VALUES(4,'sbx-98957eb27925e91c','proc_98a1f38805cc4841',13381,13893,X'00BB010000380A323839390A323930300A323930310A323930320A323930330A323930340A323930350A323930360A323930370A323930380A323930390A323931300A323931310A323931320A323931330A323931340A323931350A323931360A323931370A323931380A323931390A323932300A323932310A323932320A323932330A323932340A323932350A323932360A323932370A323932380A323932390A323933300A323933310A323933320A323933330A323933340A323933350A323933360A323933370A323933380A323933390A323934300A323934310A323934320A323934330A323934340A323934350A323934360A323934370A323934380A323934390A323935300A323935310A323935320A323935330A323935340A323935350A323935360A323935370A323935380A323935390A323936300A323936310A323936320A323936330A323936340A323936350A323936360A323936370A323936380A323936390A323937300A323937310A323937320A323937330A323937340A323937350A323937360A323937370A323937380A323937390A323938300A323938310A323938320A323938330A323938340A323938350A323938360A3200450000003938370A323938380A323938390A323939300A323939310A323939320A323939330A323939340A323939350A323939360A323939370A323939380A323939390A333030300A');
INSERT INTO "output" VALUES(5,'sbx-d7ca1162f1c9c96e','proc_7bbeb911e8283adf',0,8,X'0008000000676F6F646279650A');
INSERT INTO "output" VALUES(6,'sbx-e12d973c7e5ba348','proc_fc79709ce2960f87',0,17,X'0011000000636637373839366461643831386361310A');
INSERT INTO "output" VALUES(7,'sbx-e12d973c7e5ba348','proc_d4afba5964c0a645',0,10,X'000A000000616E6E6F756E6365640A');
INSERT INTO "output" VALUES(8,'sbx-098603f2b5c5fc41','proc_ac6702b160f9ce10',0,17,X'0011000000643366366161373461633764626263370A');
INSERT INTO "output" VALUES(9,'sbx-098603f2b5c5fc41','proc_279dcca605659296',0,10,X'000A000000616E6E6F756E6365640A');
CREATE TABLE passes (
	sandbox_id VARCHAR NOT NULL, 
	key_id VARCHAR NOT NULL, 
	PRIMARY KEY (sandbox_id, key_id), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
);
CREATE TABLE previews (
	sandbox_id VARCHAR NOT NULL, 
	port INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	outer_port INTEGER NOT NULL, 
	public BOOLEAN NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	PRIMARY KEY (sandbox_id, port), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
);
CREATE TABLE processes (
	serial INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	sandbox_id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	task_id VARCHAR, 
	boot_id VARCHAR NOT NULL, 
	request_id VARCHAR NOT NULL, 
	command JSON NOT NULL, 
	user VARCHAR NOT NULL, 
	secrets JSON NOT NULL, 
	terminal BOOLEAN NOT NULL, 
	timeout DOUBLE, 
	max_output BIGINT NOT NULL, 
	status VARCHAR NOT NULL, 
	start_confirmed BOOLEAN NOT NULL, 
	result JSON, 
	created_at DOUBLE NOT NULL, 
	ended_at DOUBLE, 
	pid INTEGER, 
	PRIMARY KEY (serial), 
	UNIQUE (id), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
);
INSERT INTO "processes" VALUES(1,'proc_2b5a7a4e1907f305','sbx-98957eb27925e91c','default',NULL,'df2e405df144ac17eee4a727e0f080cb','exec-1','"echo once >> count; echo $GREETING; echo warning >&2; exit 3"','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 3, "stdout_size": 7, "stderr_size": 8}',1.79828028267174553876e+09,1798280282.678,6965);
INSERT INTO "processes" VALUES(2,'proc_59737e39f1b89a29','sbx-98957eb27925e91c','default',NULL,'df2e405df144ac17eee4a727e0f080cb','req_14dd7914595024ca8e28c670','"printf ''\\377\\000\\376''"','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 3, "stderr_size": 0}',1.79828028269621658331e+09,1798280282.701,6967);
INSERT INTO "processes" VALUES(3,'proc_98a1f38805cc4841','sbx-98957eb27925e91c','default',NULL,'df2e405df144ac17eee4a727e0f080cb','req_67d1c4e7d7d96889ff9b1099','"seq 3000"','0:0','[]',0,NULL,1024,'exited',1,'{"known": true, "exit_code": 0, "truncated": true, "stdout_size": 13893, "stderr_size": 0}',1.79828028270855140688e+09,1798280282.715,6969);
INSERT INTO "processes" VALUES(4,'proc_26dcce6adadb5273','sbx-98957eb27925e91c','default',NULL,'df2e405df144ac17eee4a727e0f080cb','req_8fa5e9e05b96d25ef999ebe5','"kill -TERM $$"','0:0','[]',0,NULL,16777216,'signalled',1,'{"known": true, "message": "the command was ended by signal 15", "signal": 15, "stdout_size": 0, "stderr_size": 0}',1.79828028272280216219e+09,1798280282.727,6971);
INSERT INTO "processes" VALUES(5,'proc_832d47a4b79b5878','sbx-98957eb27925e91c','default',NULL,'df2e405df144ac17eee4a727e0f080cb','req_2c72f9cf1519d2ca66166880','["sleep", "60"]','0:0','[]',0,0.1,16777216,'timed_out',1,'{"known": true, "message": "the command was killed at its timeout of 0.1s", "signal": 9, "stdout_size": 0, "stderr_size": 0}',1.79828028273310208317e+09,1798280282.842,6973);
INSERT INTO "processes" VALUES(6,'proc_7bbeb911e8283adf','sbx-d7ca1162f1c9c96e','default','nightly','a54e01f001e79066a1ea757233c916e9','req_094ff46e9dec8c758985b43c','["echo", "goodbye"]','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 8, "stderr_size": 0}',1.79828028291422533984e+09,1798280282.919,6978);
INSERT INTO "processes" VALUES(7,'proc_fc79709ce2960f87','sbx-e12d973c7e5ba348','default','t','b09b42f5df760981cb4c1c53bc86a870','req_f8d37a7556017aefcc746ef6:5879.1','["echo", "cf77896dad818ca1"]','0','[]',0,60.0,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 17, "stderr_size": 0}',1.79828028495808529851e+09,1798280284.962,6);
INSERT INTO "processes" VALUES(8,'proc_d4afba5964c0a645','sbx-e12d973c7e5ba348','default','t','b09b42f5df760981cb4c1c53bc86a870','req_f8d37a7556017aefcc746ef6:5879.3','"echo announced"','0','[]',0,539.896,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 10, "stderr_size": 0}',1.7982802850040011406e+09,1798280285.014,9);
INSERT INTO "processes" VALUES(9,'proc_a7e88aacab733b79','sbx-e12d973c7e5ba348','default','t','b09b42f5df760981cb4c1c53bc86a870','req_f8d37a7556017aefcc746ef6:5879.4','"cat in > out"','0','[]',0,539.859,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79828028503215336803e+09,1798280285.04,11);
INSERT INTO "processes" VALUES(10,'proc_37be88ab8834800d','sbx-e12d973c7e5ba348','default','t','b09b42f5df760981cb4c1c53bc86a870','req_f8d37a7556017aefcc746ef6:5879.5','"echo finished >> out"','0','[]',0,539.837,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79828028505406618117e+09,1798280285.058,14);
INSERT INTO "processes" VALUES(11,'proc_6825f1f791fa24f8','sbx-e12d973c7e5ba348','default','t','b09b42f5df760981cb4c1c53bc86a870','req_f8d37a7556017aefcc746ef6:5879.6','"test -s out"','0','[]',0,594.8,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79828028509183621402e+09,1798280285.096,18);
INSERT INTO "processes" VALUES(12,'proc_ac6702b160f9ce10','sbx-098603f2b5c5fc41','default','t','addc1779cfec5f20676765ebd6fde837','req_00c0ab91bc46db5a025b5279:540a.1','["echo", "d3f6aa74ac7dbbc7"]','0','[]',0,60.0,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 17, "stderr_size": 0}',1.79828028523067903515e+09,1798280285.234,6);
INSERT INTO "processes" VALUES(13,'proc_279dcca605659296','sbx-098603f2b5c5fc41','default','t','addc1779cfec5f20676765ebd6fde837','req_00c0ab91bc46db5a025b5279:540a.3','"echo announced"','0','[]',0,539.913,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 10, "stderr_size": 0}',1798280285.2617,1798280285.266,9);
INSERT INTO "processes" VALUES(14,'proc_bdd60bed4c0cc166','sbx-098603f2b5c5fc41','default','t','addc1779cfec5f20676765ebd6fde837','req_00c0ab91bc46db5a025b5279:540a.4','"cat in > out"','0','[]',0,539.891,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79828028528280615809e+09,1798280285.29,11);
CREATE TABLE sandboxes (
	serial INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	owner VARCHAR NOT NULL, 
	name VARCHAR, 
	live_name VARCHAR, 
	task_id VARCHAR, 
	request_id VARCHAR NOT NULL, 
	asked JSON NOT NULL, 
	request JSON NOT NULL, 
	origin JSON NOT NULL, 
	placement JSON, 
	backend VARCHAR, 
	waiting_for JSON NOT NULL, 
	creation VARCHAR NOT NULL, 
	image_digest VARCHAR, 
	state VARCHAR NOT NULL, 
	cleanup VARCHAR NOT NULL, 
	failure JSON, 
	instance JSON, 
	created_at DOUBLE NOT NULL, 
	ready_at DOUBLE, 
	expires_at DOUBLE, 
	goal JSON, 
	up_since DOUBLE, 
	used DOUBLE NOT NULL, 
	ttl_left DOUBLE, 
	retained_until DOUBLE, 
	expired_by VARCHAR, 
	ended_at DOUBLE, 
	grant JSON NOT NULL, 
	mounts JSON NOT NULL, 
	charges JSON NOT NULL, 
	promised_until DOUBLE, 
	bill_at DOUBLE, 
	held_for VARCHAR, 
	slots INTEGER NOT NULL, 
	cpus DOUBLE, 
	memory DOUBLE, 
	disk DOUBLE, 
	reserved DOUBLE, 
	rate VARCHAR, 
	unit VARCHAR, 
	forget_at DOUBLE, 
	node VARCHAR NOT NULL, 
	pinned BOOLEAN NOT NULL, 
	holder VARCHAR NOT NULL, 
	epoch BIGINT NOT NULL, 
	PRIMARY KEY (serial), 
	UNIQUE (id)
);
INSERT INTO "sandboxes" VALUES(1,'sbx-98957eb27925e91c','default','root','kept','kept',NULL,'create-1','{"isolation": "none", "network": "open", "name": "kept", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"GREETING": "h\u00e9llo"}, "labels": {"team": "evals"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "kept", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"GREETING": "h\u00e9llo"}, "labels": {"team": "evals"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798280282.6056492}',NULL,'[]','answered',NULL,'stopped','not_started','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-98957eb27925e91c"}, "expires_at": 1798281182.627, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-98957eb27925e91c/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-98957eb27925e91c/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-98957eb27925e91c/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.79828028261095523832e+09,1798280282.627,NULL,'null',NULL,2.25352048873901367187e-01,8.99774647951126098615e+02,1.79888508288451552394e+09,NULL,NULL,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000225000"}}',NULL,NULL,'default',0,NULL,NULL,NULL,NULL,'3.60','USD',NULL,'a8742ef3b0dbd660',1,'34fdaa91e11044a1',0);
INSERT INTO "sandboxes" VALUES(2,'sbx-d7ca1162f1c9c96e','default','root','deleted',NULL,'nightly','req_088ccc438ff2fc6dd75a4e41','{"isolation": "none", "network": "open", "name": "deleted", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "task_id": "nightly", "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "deleted", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "task_id": "nightly", "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798280282.898929}',NULL,'[]','answered',NULL,'deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-d7ca1162f1c9c96e"}, "expires_at": 1798281182.907, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-d7ca1162f1c9c96e/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-d7ca1162f1c9c96e/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-d7ca1162f1c9c96e/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.79828028290090656277e+09,1798280282.907,1798281182.907,'null',NULL,2.122020721435546875e-02,NULL,NULL,NULL,1.79828028292822027201e+09,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000021000"}}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'3.60','USD',1.7988850829282202721e+09,'a8742ef3b0dbd660',1,'34fdaa91e11044a1',0);
INSERT INTO "sandboxes" VALUES(3,'sbx-4cbe349ff09c9d6a','default','root','cancelled',NULL,NULL,'req_f4c700e794509fdf65219c6b','{"isolation": "none", "network": "open", "name": "cancelled", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "cancelled", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798280282.943724}',NULL,'[]','answered',NULL,'cancelled','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-4cbe349ff09c9d6a"}, "expires_at": 1798281182.952, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-4cbe349ff09c9d6a/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-4cbe349ff09c9d6a/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-4cbe349ff09c9d6a/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.7982802829461672306e+09,1798280282.952,1798281182.952,'null',NULL,8.208751678466796875e-03,NULL,NULL,NULL,1.79828028296020865444e+09,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000008000"}}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'3.60','USD',1.79888508296020865439e+09,'a8742ef3b0dbd660',1,'34fdaa91e11044a1',0);
INSERT INTO "sandboxes" VALUES(4,'sbx-7eadaf64bc63a26b','default','root',NULL,NULL,NULL,'req_08d9b079c90bd23eb023f960','{"image": "tiny:1", "deny": [], "datasets": [{"name": "sales", "path": "/data", "mode": "write", "version": "current"}], "volumes": [{"name": "cache", "path": "/cache", "mode": "write"}], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"image": "tiny:1", "isolation": "container", "network": "none", "deny": [], "datasets": [{"name": "sales", "path": "/data", "mode": "write", "version": "current"}], "volumes": [{"name": "cache", "path": "/cache", "mode": "write"}], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798280283.8094616}',NULL,'[]','answered','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-7eadaf64bc63a26b", "ids": "private", "on_base": false}, "expires_at": 1798281183.964, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "host": "@machine@", "own_image": null, "other_users": true}',1.79828028381030392652e+09,1798280283.964,1798281183.964,'null',NULL,4.35065507888793945312e-01,NULL,NULL,NULL,1.79828028439906549454e+09,'{"admin": true, "supplies": {"backend": "local", "mounts": [{"kind": "dataset", "name": "sales", "source_id": "ds_e7369c0c4315b193", "path": "/data", "mode": "write", "version": 1, "work": "open"}, {"kind": "volume", "name": "cache", "source_id": "vol_7e01b3f423c5bf45", "path": "/cache", "mode": "write"}], "recovery": 86400.0}}','[{"kind": "dataset", "name": "sales", "source_id": "ds_e7369c0c4315b193", "path": "/data", "mode": "write", "version": 1, "work": "committed", "pending": null, "recover_until": null, "produced_version": 2, "problem": null}, {"kind": "volume", "name": "cache", "source_id": "vol_7e01b3f423c5bf45", "path": "/cache", "mode": "write", "version": null, "work": null, "pending": null, "recover_until": null, "produced_version": null, "problem": null}]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888508439906549449e+09,'a8742ef3b0dbd660',1,'34fdaa91e11044a1',0);
INSERT INTO "sandboxes" VALUES(5,'sbx-742f75ed73f65839','default','root',NULL,NULL,NULL,'req_1a19bd249c94e218','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"FROM": "template"}, "labels": {"sandyard.template": "req_a9e881f4107c41f5cad2e619"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"FROM": "template"}, "labels": {"sandyard.template": "req_a9e881f4107c41f5cad2e619"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798280284.7619336}',NULL,'[]','answered','sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c','succeeded','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-742f75ed73f65839", "ids": "private", "on_base": false}, "expires_at": 1798281184.777, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c", "host": "@machine@", "own_image": null, "other_users": true}',1.79828028476278686527e+09,1798280284.777,1798281184.777,'null',NULL,1.42154693603515625e-02,NULL,NULL,NULL,1.79828028479121541979e+09,'{"admin": true, "supplies": {"image_digest": "sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c", "origin": "tiny:1", "arch": "x86_64", "serves": "template"}}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888508479121541974e+09,'a8742ef3b0dbd660',1,'34fdaa91e11044a1',0);
INSERT INTO "sandboxes" VALUES(6,'sbx-96d1e83ce63374bc','default','root','shelved','shelved',NULL,'req_e8bc99654d79a42306ce5d90','{"image": "tiny:1", "name": "shelved", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"image": "tiny:1", "isolation": "container", "network": "none", "name": "shelved", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798280284.8181942}',NULL,'[]','answered','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','stopped','not_started','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-96d1e83ce63374bc", "ids": "private", "on_base": false}, "expires_at": 1798281184.833, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "host": "@machine@", "own_image": null, "other_users": true}',1.79828028482016944889e+09,1798280284.833,NULL,'null',NULL,1.30188465118408203125e-02,8.99986981153488159197e+02,1.79888508485418343544e+09,NULL,NULL,'{"admin": true}','[]','{}',NULL,NULL,'default',0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'a8742ef3b0dbd660',1,'34fdaa91e11044a1',0);
INSERT INTO "sandboxes" VALUES(7,'sbx-e12d973c7e5ba348','default','root',NULL,NULL,'t','req_f8d37a7556017aefcc746ef6','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "587925f6b11d7210"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "587925f6b11d7210"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": null, "pool": null, "at": 1798280284.9040346}',NULL,'[]','answered',NULL,'succeeded','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-e12d973c7e5ba348", "ids": "private", "on_base": true}, "expires_at": 1798280884.919, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"PATH": "/opt/sandyard/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}, "user": "0", "workdir": "/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": true}',1.7982802849047393799e+09,1798280284.919,1798280884.919,'null',NULL,2.10306406021118164062e-01,NULL,NULL,NULL,1.79828028512930631634e+09,'{"admin": true}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888508512930631643e+09,'a8742ef3b0dbd660',1,'34fdaa91e11044a1',0);
INSERT INTO "sandboxes" VALUES(8,'sbx-098603f2b5c5fc41','default','root',NULL,NULL,'t','req_00c0ab91bc46db5a025b5279','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "540ac3f69489174f"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "540ac3f69489174f"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": null, "pool": null, "at": 1798280285.1830547}',NULL,'[]','answered',NULL,'deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-098603f2b5c5fc41", "ids": "private", "on_base": true}, "expires_at": 1798280885.197, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"PATH": "/opt/sandyard/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}, "user": "0", "workdir": "/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": true}',1.798280285183886528e+09,1798280285.197,1798280885.197,'null',NULL,1.10233068466186523437e-01,NULL,NULL,NULL,1.79828028530723309512e+09,'{"admin": true}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888508530723309521e+09,'a8742ef3b0dbd660',1,'34fdaa91e11044a1',0);
CREATE TABLE secrets (
	tenant VARCHAR NOT NULL, 
	name VARCHAR NOT NULL, 
	retired_at DOUBLE NOT NULL, 
	sealed BLOB NOT NULL, 
	host VARCHAR, 
	header VARCHAR, 
	set_by VARCHAR NOT NULL, 
	set_at DOUBLE NOT NULL, 
	PRIMARY KEY (tenant, name, retired_at)
);
INSERT INTO "secrets" VALUES('default','PASSWORD',0.0,X'947BFEE0E83257C0A3CBDF1424A71179944704C595F38EB2121CC050F82E31A76DEE3D5AA27770030015A25F',NULL,NULL,'root',1.79828028218054699902e+09);
INSERT INTO "secrets" VALUES('default','BROKERED',0.0,X'6414F8505E9DEABE2FF0ADCBFC9B4AAB159AC7A3D128173B02BA332FA97385CDC2F3EC9A4115EBF1F45377C4','api.example.invalid','Authorization: Bearer {}','root',1798280282.20427);
CREATE TABLE sessions (
	id VARCHAR NOT NULL, 
	key_id VARCHAR, 
	tenant VARCHAR NOT NULL, 
	is_ticket BOOLEAN NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE settings (
	"key" VARCHAR NOT NULL, 
	value VARCHAR NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "settings" VALUES('mark','a8742ef3b0dbd660');
CREATE TABLE snapshots (
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	name VARCHAR, 
	digest VARCHAR NOT NULL, 
	info JSON NOT NULL, 
	env JSON NOT NULL, 
	origin VARCHAR, 
	for_fork BOOLEAN NOT NULL, 
	node VARCHAR NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "snapshots" VALUES('snap_2cbf4f8b631abb84','default','prepared','sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c','{"snapshot_id": "snap_2cbf4f8b631abb84", "name": "prepared", "sandbox_id": "sbx-7eadaf64bc63a26b", "size": 7680, "arch": "x86_64", "only_on": null, "created_by": "root", "created_at": "2026-12-26T10:18:04.378299Z", "replayed": false}','{}','tiny:1',0,'a8742ef3b0dbd660');
CREATE TABLE spares (
	id VARCHAR NOT NULL, 
	pool VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	pinned BOOLEAN NOT NULL, 
	backend VARCHAR NOT NULL, 
	driver VARCHAR NOT NULL, 
	options JSON NOT NULL, 
	shape VARCHAR, 
	created_at DOUBLE NOT NULL, 
	may_appear_until DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE tallies (
	tenant VARCHAR NOT NULL, 
	day BIGINT NOT NULL, 
	unit VARCHAR NOT NULL, 
	seconds DOUBLE NOT NULL, 
	amount VARCHAR NOT NULL, 
	PRIMARY KEY (tenant, day, unit)
)
 WITHOUT ROWID

;
INSERT INTO "tallies" VALUES('default',20813,'',0.782839298248291,'0');
INSERT INTO "tallies" VALUES('default',20813,'USD',2.54781007766723632812e-01,'0.000254000');
CREATE TABLE templates (
	tenant VARCHAR NOT NULL, 
	name VARCHAR NOT NULL, 
	revision INTEGER NOT NULL, 
	status VARCHAR NOT NULL, 
	info JSON NOT NULL, 
	defaults JSON NOT NULL, 
	origin VARCHAR, 
	node VARCHAR NOT NULL, 
	PRIMARY KEY (tenant, name, revision)
);
INSERT INTO "templates" VALUES('default','ready',1,'ready','{"name": "ready", "revision": 1, "status": "ready", "image": null, "snapshot": "snap_2cbf4f8b631abb84", "image_digest": "sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c", "defaults": {"env": ["FROM"]}, "backend": "local", "applied": {}, "uncertain": [], "error": null, "log": ["pinned sha256:b061caea279135047ffc82cf954abba87715b8f4b4a883a5bdc2bd99694ca34c", "started on local, as sbx-742f75ed73f65839"], "created_by": "root", "created_at": "2026-12-26T10:18:04.748548Z", "replayed": false}','{"env": {"FROM": "template"}}','tiny:1','a8742ef3b0dbd660');
CREATE TABLE uses (
	"key" VARCHAR NOT NULL, 
	sandbox_id VARCHAR NOT NULL, 
	writes VARCHAR, 
	unsettled BOOLEAN NOT NULL, 
	PRIMARY KEY ("key", sandbox_id), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE, 
	UNIQUE (writes)
);
INSERT INTO "uses" VALUES('vol_7e01b3f423c5bf45','sbx-7eadaf64bc63a26b',NULL,0);
INSERT INTO "uses" VALUES('ds_e7369c0c4315b193/1','sbx-7eadaf64bc63a26b',NULL,0);
INSERT INTO "uses" VALUES('helpers','sbx-742f75ed73f65839',NULL,0);
CREATE TABLE versions (
	dataset_id VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	listing JSON NOT NULL, 
	info JSON NOT NULL, 
	PRIMARY KEY (dataset_id, number), 
	FOREIGN KEY(dataset_id) REFERENCES datasets (id) ON DELETE CASCADE
);
INSERT INTO "versions" VALUES('ds_e7369c0c4315b193',1,'["70aa7d643a14101b49ab0fee9fb00dca65ea2cee13b3eb80946e58b706c0aa39"]','{"dataset": "sales", "version": 1, "digest": "sha256:7c9680fa0216a765a810bbddcd135fd28ee34c9d325f5ae49f661cf23a76bf6e", "files": 1, "size": 8, "stored": 142, "created_by": "root", "created_at": "2026-12-26T10:18:03.649376Z", "sandbox_id": null}');
INSERT INTO "versions" VALUES('ds_e7369c0c4315b193',2,'["453baf3c676fbaa94f66c87d009ab77b2ef6eb7cdc82da997f9a8dd35ebfc651"]','{"dataset": "sales", "version": 2, "digest": "sha256:4de23b1ad5b83edf8ce483b248d63110843a6824a70054757953fcd7bdaf23ea", "files": 2, "size": 16, "stored": 250, "created_by": "root", "created_at": "2026-12-26T10:18:04.551037Z", "sandbox_id": "sbx-7eadaf64bc63a26b"}');
CREATE TABLE volumes (
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	name VARCHAR NOT NULL, 
	backend VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	created_by VARCHAR NOT NULL, 
	created_at DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "volumes" VALUES('vol_7e01b3f423c5bf45','default','cache','local','a8742ef3b0dbd660','root',1.7982802834661319256e+09);
CREATE INDEX sandboxes_by_forget_at ON sandboxes (forget_at);
CREATE INDEX sandboxes_by_backend ON sandboxes (backend);
CREATE UNIQUE INDEX sandboxes_by_live_name ON sandboxes (tenant, live_name);
CREATE INDEX sandboxes_by_name ON sandboxes (tenant, name);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant, serial);
CREATE INDEX sandboxes_by_held_for ON sandboxes (held_for, serial);
CREATE INDEX sandboxes_by_task ON sandboxes (tenant, task_id);
CREATE INDEX sandboxes_held ON sandboxes (held_for, rate, unit, id, slots, cpus, memory, disk, reserved);
CREATE INDEX sandboxes_by_cleanup ON sandboxes (cleanup, ended_at);
CREATE INDEX sandboxes_by_bill_at ON sandboxes (bill_at);
CREATE INDEX keys_by_tenant ON keys (tenant);
CREATE INDEX keys_by_sandbox ON keys (sandbox_id);
CREATE INDEX approvals_by_status ON approvals (tenant, status);
CREATE INDEX approvals_by_expiry ON approvals (expires_at);
CREATE UNIQUE INDEX snapshots_by_name ON snapshots (tenant, name);
CREATE UNIQUE INDEX datasets_by_name ON datasets (tenant, name);
CREATE UNIQUE INDEX volumes_by_name ON volumes (tenant, name);
CREATE INDEX spares_by_shape ON spares (node, shape, created_at);
CREATE INDEX labels_by_value ON labels ("key", value);
CREATE INDEX events_by_sandbox ON events (sandbox_id, serial);
CREATE INDEX events_by_tenant ON events (tenant, serial);
CREATE INDEX processes_by_status ON processes (sandbox_id, status);
CREATE INDEX output_by_process ON output (sandbox_id, process_id, start);
CREATE INDEX operations_by_sandbox ON operations (sandbox_id, status);
CREATE INDEX intervals_by_tenant ON intervals (tenant, serial);
CREATE INDEX intervals_by_sandbox ON intervals (sandbox_id);
CREATE INDEX uses_by_sandbox ON uses (sandbox_id);
CREATE INDEX uses_unsettled ON uses (unsettled);
COMMIT;
