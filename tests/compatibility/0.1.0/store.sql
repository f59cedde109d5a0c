BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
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
INSERT INTO "approvals" VALUES(1,'apr_0ea5d646893da9cc68669914','default','ada','approved','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','approved',1.79827955704970741273e+09,1.79836595715938806537e+09,'root','this once');
INSERT INTO "approvals" VALUES(2,'apr_4a48015e6e6d9151d009343e','default','ada','denied','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','denied',1.79827955707142615312e+09,1.79836595717838454251e+09,'root','too long');
INSERT INTO "approvals" VALUES(3,'apr_a67406afdd2e6e9894d0a2b3','default','ada','waiting','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','pending',1.79827955708331918712e+09,1.79836595708331918718e+09,NULL,NULL);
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
INSERT INTO "datasets" VALUES('ds_cc7f6972de122b7a','default','sales',NULL,'{}',2,0,'e7932127217cbe73',1.79827955822813224787e+09);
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
INSERT INTO "events" VALUES(1,NULL,'default','ada',NULL,1.79827955705371093746e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_0ea5d646893da9cc68669914`, repeat it with request ID approved','approved','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(2,NULL,'default','ada',NULL,1.7982795570726635456e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_4a48015e6e6d9151d009343e`, repeat it with request ID denied','denied','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(3,NULL,'default','ada',NULL,1798279557.08456,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_a67406afdd2e6e9894d0a2b3`, repeat it with request ID waiting','waiting','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(4,NULL,'default','ada',NULL,1.79827955716177129751e+09,'admission',NULL,NULL,NULL,'create: root approved apr_0ea5d646893da9cc68669914 (this once)','approved','approval_granted','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(5,NULL,'default','ada',NULL,1.79827955717909955977e+09,'admission',NULL,NULL,NULL,'create: root denied apr_4a48015e6e6d9151d009343e (too long)','denied','approval_denied','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(6,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955720088386538e+09,'state','requested','not_started',NULL,'requested by root','create-1','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(7,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955720580458642e+09,'state','provisioning','not_started',NULL,'given to backend plain','create-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(8,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955723733258247e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:20:57+00:00','create-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(9,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955729183840754e+09,'command_started','running','not_started',NULL,'','exec-1',NULL,NULL,'proc_b9077d3bac77185a');
INSERT INTO "events" VALUES(10,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955730458712577e+09,'command_ended','running','not_started',NULL,'','exec-1',NULL,NULL,'proc_b9077d3bac77185a');
INSERT INTO "events" VALUES(11,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955731922388077e+09,'command_started','running','not_started',NULL,'','req_22be499ff5d24a7e9b3e8f12',NULL,NULL,'proc_4dfac1783f12cb82');
INSERT INTO "events" VALUES(12,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955732709598548e+09,'command_ended','running','not_started',NULL,'','req_22be499ff5d24a7e9b3e8f12',NULL,NULL,'proc_4dfac1783f12cb82');
INSERT INTO "events" VALUES(13,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955733310484889e+09,'command_started','running','not_started',NULL,'','req_c6f1ab03b7d0c6afa7f88c45',NULL,NULL,'proc_20035b6a80e34bd3');
INSERT INTO "events" VALUES(14,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955734310626981e+09,'command_ended','running','not_started',NULL,'','req_c6f1ab03b7d0c6afa7f88c45',NULL,NULL,'proc_20035b6a80e34bd3');
INSERT INTO "events" VALUES(15,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955734995198252e+09,'command_started','running','not_started',NULL,'','req_d3681182651b76ef1b8a8f84',NULL,NULL,'proc_a828170546e4ce8b');
INSERT INTO "events" VALUES(16,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955735665178296e+09,'command_ended','running','not_started',NULL,'','req_d3681182651b76ef1b8a8f84',NULL,NULL,'proc_a828170546e4ce8b');
INSERT INTO "events" VALUES(17,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955736206984522e+09,'command_started','running','not_started',NULL,'','req_83edb749b441f27aa2d45552',NULL,NULL,'proc_dec49b8ac421430c');
INSERT INTO "events" VALUES(18,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955747368311884e+09,'command_ended','running','not_started',NULL,'','req_83edb749b441f27aa2d45552',NULL,NULL,'proc_dec49b8ac421430c');
INSERT INTO "events" VALUES(19,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955748224353792e+09,'pending','ready','not_started',NULL,'to stop: asked by root','stop-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(20,'sbx-28bdfae8ad61952a','default',NULL,NULL,1.79827955754689478877e+09,'state','stopped','not_started',NULL,'stopped; its files are kept until 2027-01-02T10:05:57+00:00','stop-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(21,'sbx-da6f5fd4e30c5118','default',NULL,NULL,1.7982795575586874485e+09,'state','requested','not_started',NULL,'requested by root','req_6ed159e6173a758845756f1e','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(22,'sbx-da6f5fd4e30c5118','default',NULL,NULL,1.79827955755927467338e+09,'state','provisioning','not_started',NULL,'given to backend plain','req_6ed159e6173a758845756f1e',NULL,NULL,NULL);
INSERT INTO "events" VALUES(23,'sbx-da6f5fd4e30c5118','default',NULL,NULL,1.79827955757382035254e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:20:57+00:00','req_6ed159e6173a758845756f1e',NULL,NULL,NULL);
INSERT INTO "events" VALUES(24,'sbx-da6f5fd4e30c5118','default',NULL,NULL,1.79827955758468508717e+09,'command_started','running','not_started',NULL,'','req_6c0bc9ef7c811310325fe301',NULL,NULL,'proc_1edfa5759867bf3c');
INSERT INTO "events" VALUES(25,'sbx-da6f5fd4e30c5118','default',NULL,NULL,1.79827955759126472475e+09,'command_ended','running','not_started',NULL,'','req_6c0bc9ef7c811310325fe301',NULL,NULL,'proc_1edfa5759867bf3c');
INSERT INTO "events" VALUES(26,'sbx-da6f5fd4e30c5118','default',NULL,NULL,1.79827955760146951675e+09,'state','deleted','pending',NULL,'ended by root','req_e303b460f7cf561ee581e988',NULL,NULL,NULL);
INSERT INTO "events" VALUES(27,'sbx-da6f5fd4e30c5118','default',NULL,NULL,1.79827955761057186124e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(28,'sbx-c258d11a744cf1f8','default',NULL,NULL,1.79827955761933302881e+09,'state','requested','not_started',NULL,'requested by root','req_3f2a3995c5fc3fea453a071a','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(29,'sbx-c258d11a744cf1f8','default',NULL,NULL,1.79827955761984252924e+09,'state','provisioning','not_started',NULL,'given to backend plain','req_3f2a3995c5fc3fea453a071a',NULL,NULL,NULL);
INSERT INTO "events" VALUES(30,'sbx-c258d11a744cf1f8','default',NULL,NULL,1.79827955762993383411e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:20:57+00:00','req_3f2a3995c5fc3fea453a071a',NULL,NULL,NULL);
INSERT INTO "events" VALUES(31,'sbx-c258d11a744cf1f8','default',NULL,NULL,1.798279557641928196e+09,'state','cancelled','pending',NULL,'ended by root','req_119eb1b793059e5a0cf87b9f',NULL,NULL,NULL);
INSERT INTO "events" VALUES(32,'sbx-c258d11a744cf1f8','default',NULL,NULL,1.79827955765074443822e+09,'cleanup','cancelled','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(33,'sbx-32b4ccea18c536be','default',NULL,NULL,1.79827955842624211306e+09,'state','requested','not_started',NULL,'requested by root','req_01915130668d914cffb7132d','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(34,'sbx-32b4ccea18c536be','default',NULL,NULL,1.79827955843100166315e+09,'state','provisioning','not_started',NULL,'given to backend local','req_01915130668d914cffb7132d',NULL,NULL,NULL);
INSERT INTO "events" VALUES(35,'sbx-32b4ccea18c536be','default',NULL,NULL,1.79827955859382724763e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:20:58+00:00','req_01915130668d914cffb7132d',NULL,NULL,NULL);
INSERT INTO "events" VALUES(36,'sbx-32b4ccea18c536be','default',NULL,NULL,1.79827955900470137602e+09,'dataset','ready','not_started',NULL,'the work in dataset sales is committing',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(37,'sbx-32b4ccea18c536be','default',NULL,NULL,1.79827955900801301006e+09,'state','deleted','pending',NULL,'ended by root','req_a1cdc08dd3302d2078fada47',NULL,NULL,NULL);
INSERT INTO "events" VALUES(38,'sbx-32b4ccea18c536be','default',NULL,NULL,1.79827955902132511139e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(39,'sbx-32b4ccea18c536be','default',NULL,NULL,1.79827955922678613663e+09,'dataset','deleted','confirmed',NULL,'the work in dataset sales is committed as version 2',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(40,'sbx-43976b7dbf1cf02a','default',NULL,NULL,1.7982795594573512077e+09,'state','requested','not_started',NULL,'requested by root','req_c730180f5ab19533','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(41,'sbx-43976b7dbf1cf02a','default',NULL,NULL,1.79827955945822954174e+09,'state','provisioning','not_started',NULL,'given to backend local','req_c730180f5ab19533',NULL,NULL,NULL);
INSERT INTO "events" VALUES(42,'sbx-43976b7dbf1cf02a','default',NULL,NULL,1.79827955947640514373e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:20:59+00:00','req_c730180f5ab19533',NULL,NULL,NULL);
INSERT INTO "events" VALUES(43,'sbx-43976b7dbf1cf02a','default',NULL,NULL,1.79827955949876046185e+09,'state','succeeded','pending',NULL,'ended by root','req_3cb65d5cb9b015db',NULL,NULL,NULL);
INSERT INTO "events" VALUES(44,'sbx-43976b7dbf1cf02a','default',NULL,NULL,1.79827955950986623765e+09,'cleanup','succeeded','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(45,'sbx-baa7c36120216aca','default',NULL,NULL,1.79827955953117012977e+09,'state','requested','not_started',NULL,'requested by root','req_07ebed25a02be996a837dbcc','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(46,'sbx-baa7c36120216aca','default',NULL,NULL,1.7982795595317993164e+09,'state','provisioning','not_started',NULL,'given to backend local','req_07ebed25a02be996a837dbcc',NULL,NULL,NULL);
INSERT INTO "events" VALUES(47,'sbx-baa7c36120216aca','default',NULL,NULL,1798279559.55997,'state','ready','not_started',NULL,'ready until 2026-12-26T10:20:59+00:00','req_07ebed25a02be996a837dbcc',NULL,NULL,NULL);
INSERT INTO "events" VALUES(48,'sbx-baa7c36120216aca','default',NULL,NULL,1.79827955958653283117e+09,'pending','ready','not_started',NULL,'to stop: asked by root','req_278dca3f6d169953a1a400f7',NULL,NULL,NULL);
INSERT INTO "events" VALUES(49,'sbx-baa7c36120216aca','default',NULL,NULL,1.79827955960942125323e+09,'state','stopped','not_started',NULL,'stopped; its files are kept until 2027-01-02T10:05:59+00:00','req_278dca3f6d169953a1a400f7',NULL,NULL,NULL);
INSERT INTO "events" VALUES(50,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955967075490953e+09,'state','requested','not_started',NULL,'requested by root','req_bd01b2dce3e294e363bb6281','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(51,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955967142057418e+09,'state','provisioning','not_started',NULL,'given to backend local','req_bd01b2dce3e294e363bb6281',NULL,NULL,NULL);
INSERT INTO "events" VALUES(52,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955969829225537e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:15:59+00:00','req_bd01b2dce3e294e363bb6281',NULL,NULL,NULL);
INSERT INTO "events" VALUES(53,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955975191903113e+09,'command_started','running','not_started',NULL,'','req_bd01b2dce3e294e363bb6281:2e35.1',NULL,NULL,'proc_69588c2e55f45890');
INSERT INTO "events" VALUES(54,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955975837397569e+09,'command_ended','running','not_started',NULL,'','req_bd01b2dce3e294e363bb6281:2e35.1',NULL,NULL,'proc_69588c2e55f45890');
INSERT INTO "events" VALUES(55,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955979708886151e+09,'command_started','running','not_started',NULL,'','req_bd01b2dce3e294e363bb6281:2e35.3',NULL,NULL,'proc_dcfe595f58b00511');
INSERT INTO "events" VALUES(56,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955980461931225e+09,'command_ended','running','not_started',NULL,'','req_bd01b2dce3e294e363bb6281:2e35.3',NULL,NULL,'proc_dcfe595f58b00511');
INSERT INTO "events" VALUES(57,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955982332921025e+09,'command_started','running','not_started',NULL,'','req_bd01b2dce3e294e363bb6281:2e35.4',NULL,NULL,'proc_b177e46a03c3e66d');
INSERT INTO "events" VALUES(58,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955983380413053e+09,'command_ended','running','not_started',NULL,'','req_bd01b2dce3e294e363bb6281:2e35.4',NULL,NULL,'proc_b177e46a03c3e66d');
INSERT INTO "events" VALUES(59,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955984832954408e+09,'command_started','running','not_started',NULL,'','req_bd01b2dce3e294e363bb6281:2e35.5',NULL,NULL,'proc_4a2d497b6ea79b9c');
INSERT INTO "events" VALUES(60,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955985474371904e+09,'command_ended','running','not_started',NULL,'','req_bd01b2dce3e294e363bb6281:2e35.5',NULL,NULL,'proc_4a2d497b6ea79b9c');
INSERT INTO "events" VALUES(61,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955988864254949e+09,'command_started','running','not_started',NULL,'','req_bd01b2dce3e294e363bb6281:2e35.6',NULL,NULL,'proc_976ac9dbbcc81b77');
INSERT INTO "events" VALUES(62,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955989490413666e+09,'command_ended','running','not_started',NULL,'','req_bd01b2dce3e294e363bb6281:2e35.6',NULL,NULL,'proc_976ac9dbbcc81b77');
INSERT INTO "events" VALUES(63,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955993737745288e+09,'state','succeeded','pending',NULL,'ended by root','req_bd01b2dce3e294e363bb6281:2e35.7',NULL,NULL,NULL);
INSERT INTO "events" VALUES(64,'sbx-96fa40dffe6c5be4','default',NULL,NULL,1.79827955995026731493e+09,'cleanup','succeeded','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(65,'sbx-cae154c5d5575333','default',NULL,NULL,1.79827955999884939197e+09,'state','requested','not_started',NULL,'requested by root','req_30d71e0cb2b3dcf56bb3dd6f','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(66,'sbx-cae154c5d5575333','default',NULL,NULL,1.79827955999944782256e+09,'state','provisioning','not_started',NULL,'given to backend local','req_30d71e0cb2b3dcf56bb3dd6f',NULL,NULL,NULL);
INSERT INTO "events" VALUES(67,'sbx-cae154c5d5575333','default',NULL,NULL,1.7982795600193784237e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:16:00+00:00','req_30d71e0cb2b3dcf56bb3dd6f',NULL,NULL,NULL);
INSERT INTO "events" VALUES(68,'sbx-cae154c5d5575333','default',NULL,NULL,1.79827956006275248529e+09,'command_started','running','not_started',NULL,'','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.1',NULL,NULL,'proc_eb78456c70dd4b24');
INSERT INTO "events" VALUES(69,'sbx-cae154c5d5575333','default',NULL,NULL,1.79827956006872391697e+09,'command_ended','running','not_started',NULL,'','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.1',NULL,NULL,'proc_eb78456c70dd4b24');
INSERT INTO "events" VALUES(70,'sbx-cae154c5d5575333','default',NULL,NULL,1.79827956011315774915e+09,'command_started','running','not_started',NULL,'','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.3',NULL,NULL,'proc_e3a9d61dbe886672');
INSERT INTO "events" VALUES(71,'sbx-cae154c5d5575333','default',NULL,NULL,1.79827956012002277376e+09,'command_ended','running','not_started',NULL,'','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.3',NULL,NULL,'proc_e3a9d61dbe886672');
INSERT INTO "events" VALUES(72,'sbx-cae154c5d5575333','default',NULL,NULL,1.79827956013693594935e+09,'command_started','running','not_started',NULL,'','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.4',NULL,NULL,'proc_7fe907e7f3dd9343');
INSERT INTO "events" VALUES(73,'sbx-cae154c5d5575333','default',NULL,NULL,1.79827956014577937122e+09,'command_ended','running','not_started',NULL,'','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.4',NULL,NULL,'proc_7fe907e7f3dd9343');
INSERT INTO "events" VALUES(74,'sbx-cae154c5d5575333','default',NULL,NULL,1.79827956018134450908e+09,'state','deleted','pending',NULL,'ended by root','req_0f8d16c04c6d179aecf46fc0',NULL,NULL,NULL);
INSERT INTO "events" VALUES(75,'sbx-cae154c5d5575333','default',NULL,NULL,1.79827956019499349596e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
CREATE TABLE folders (
	"key" VARCHAR NOT NULL, 
	driver VARCHAR NOT NULL, 
	options VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	used_at DOUBLE NOT NULL, 
	PRIMARY KEY ("key", driver, options, node)
);
INSERT INTO "folders" VALUES('vol_242618ec1d1a97a1','local','{}','e7932127217cbe73',0.0);
INSERT INTO "folders" VALUES('ds_cc7f6972de122b7a-2','local','{}','e7932127217cbe73',0.0);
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
INSERT INTO "images" VALUES('default','tiny:1','x86_64','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','imported','{"digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "config_digest": "sha256:d962c48829556d9dfc4e3b5ab838eb882aac07fe1e8da87c31687fe0d57c05b3", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.79827955805988168713e+09,1.79827955955582046505e+09);
INSERT INTO "images" VALUES('default','snap_ec573dd7c9b28b69','x86_64','sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320','snapshot','{"digest": "sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320", "config_digest": "sha256:66c4a6797b695a82319c7028be87c81e4a9ad188ba1542d095b90489708d868c", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}, {"digest": "sha256:c0268f41f13a7958a419e33a597dd3b9614605423d093bbe92deb121426f7525", "diff_id": "sha256:c0268f41f13a7958a419e33a597dd3b9614605423d093bbe92deb121426f7525", "size": 7680, "unpacked_size": 7680}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.79827955898640823358e+09,1.79827955947508382793e+09);
INSERT INTO "images" VALUES('default','template/default/ready/1','x86_64','sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320','template','{"digest": "sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320", "config_digest": "sha256:66c4a6797b695a82319c7028be87c81e4a9ad188ba1542d095b90489708d868c", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}, {"digest": "sha256:c0268f41f13a7958a419e33a597dd3b9614605423d093bbe92deb121426f7525", "diff_id": "sha256:c0268f41f13a7958a419e33a597dd3b9614605423d093bbe92deb121426f7525", "size": 7680, "unpacked_size": 7680}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.79827955951197099686e+09,1.79827955951197147365e+09);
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
INSERT INTO "intervals" VALUES(1,'sbx-28bdfae8ad61952a','default','plain',1798279557.225,1.79827955748147177701e+09,1,'0.000256000','USD',1);
INSERT INTO "intervals" VALUES(2,'sbx-da6f5fd4e30c5118','default','plain',1798279557.57,1.79827955759961247445e+09,1,'0.000030000','USD',1);
INSERT INTO "intervals" VALUES(3,'sbx-c258d11a744cf1f8','default','plain',1798279557.626,1.79827955763689684869e+09,1,'0.000011000','USD',1);
INSERT INTO "intervals" VALUES(4,'sbx-32b4ccea18c536be','default','local',1798279558.587,1.79827955900610041619e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(5,'sbx-43976b7dbf1cf02a','default','local',1798279559.471,1.79827955949601650236e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(6,'sbx-baa7c36120216aca','default','local',1798279559.548,1.79827955958584403996e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(7,'sbx-96fa40dffe6c5be4','default','local',1798279559.692,1.79827955993496012686e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(8,'sbx-cae154c5d5575333','default','local',1798279560.015,1.79827956017937803274e+09,0,NULL,NULL,1);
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
INSERT INTO "keys" VALUES('key_723f06982e2aa0ea','5fa6ad6dfcb95f54be2316f7564c5be8a68b91adf73a7eab6e3b5ec8bfca9ed6','default','ada','agent','["readiness", "read", "create", "exec", "images", "data", "secrets"]',0,NULL,'root',1.7982795567413666248e+09,NULL,NULL);
INSERT INTO "keys" VALUES('key_a3f3f6b083ba0759','69fc1e1691d23df2288d9d10918b71638a578c917afebac3c69374097406eec4','default','ada','viewer','["readiness", "read"]',0,NULL,'root',1.79827955675515556337e+09,NULL,NULL);
INSERT INTO "keys" VALUES('key_75704c3b4c87d17d','58937d1ab67185f48cf7e4f1fc0cacd00c52f0771986488459c6eaff5d9f2f7d','acme','key_75704c3b4c87d17d','admin','["readiness", "read", "create", "exec", "images", "data", "secrets", "admin"]',0,NULL,'root',1.79827955676386499412e+09,1.80087155676386499398e+09,1.79827955677614593501e+09);
CREATE TABLE labels (
	sandbox_id VARCHAR NOT NULL, 
	"key" VARCHAR NOT NULL, 
	value VARCHAR NOT NULL, 
	PRIMARY KEY (sandbox_id, "key"), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
);
INSERT INTO "labels" VALUES('sbx-28bdfae8ad61952a','team','evals');
INSERT INTO "labels" VALUES('sbx-43976b7dbf1cf02a','sandyard.template','req_1af90d644d7f0e6182350cb0');
INSERT INTO "labels" VALUES('sbx-96fa40dffe6c5be4','sandyard.task','2e359ce6267067a4');
INSERT INTO "labels" VALUES('sbx-cae154c5d5575333','sandyard.task','2ec1101875087ccf');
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
INSERT INTO "operations" VALUES('default','create-1','create','b8081f7382890152d184fff90ad652f852577324f29d440b77a77d1699175560','e7932127217cbe73','sbx-28bdfae8ad61952a',NULL,'done','null',1.79827955720105099679e+09);
INSERT INTO "operations" VALUES('default','exec-1','exec','7f10eae6a95df08b7dc546f402738159a29c76db568d7ff297b666fe72fc353d','e7932127217cbe73','sbx-28bdfae8ad61952a','proc_b9077d3bac77185a','done','null',1.79827955729192781445e+09);
INSERT INTO "operations" VALUES('default','req_01915130668d914cffb7132d','create','f810244227bf760eb610b7cdfcd389f1ccd715b039a8cea6d8f73b7503eede97','e7932127217cbe73','sbx-32b4ccea18c536be',NULL,'done','null',1.79827955843005681032e+09);
INSERT INTO "operations" VALUES('default','req_029dd0e627f9263e67ee390b','approval approved','a2944c657b52911f12e7c4fe04993b6a505f7751f840a19502765e947d69ab9c','e7932127217cbe73',NULL,NULL,'done','null',1.79827955716153764726e+09);
INSERT INTO "operations" VALUES('default','req_07ebed25a02be996a837dbcc','create','c710d65dfb10026f2865aeab3808b917d1f608c510d9b55ed0e0512da897a249','e7932127217cbe73','sbx-baa7c36120216aca',NULL,'done','null',1.79827955953128242492e+09);
INSERT INTO "operations" VALUES('default','req_0f8d16c04c6d179aecf46fc0','delete','10a0ee289d16dd15dc6521ced1c44f73915fda108185ee9f0a42de1b74ce1f8d','e7932127217cbe73','sbx-cae154c5d5575333',NULL,'done','null',1.79827956018143415451e+09);
INSERT INTO "operations" VALUES('default','req_119eb1b793059e5a0cf87b9f','delete','b4de104854e09fd3c4d48ee35033eb59cb8b07f486214c6eeb7f88e96abea810','e7932127217cbe73','sbx-c258d11a744cf1f8',NULL,'done','null',1.79827955764201211931e+09);
INSERT INTO "operations" VALUES('default','req_1502640e321426d00a5b77dc','dataset create','6f5bae0667101c4ccc6bbe6403e5f7b524de2a4c4333ff87174ceb33ea59a006','e7932127217cbe73',NULL,NULL,'done','{"name": "sales", "current": {"dataset": "sales", "version": 1, "digest": "sha256:7c9680fa0216a765a810bbddcd135fd28ee34c9d325f5ae49f661cf23a76bf6e", "files": 1, "size": 8, "stored": 142, "created_by": "root", "created_at": "2026-12-26T10:05:58.255771Z", "sandbox_id": null}, "needs_token": false, "writer": null, "store": "folder", "created_at": "2026-12-26T10:05:58.228132Z", "replayed": false}',1798279558.26048);
INSERT INTO "operations" VALUES('default','req_1af90d644d7f0e6182350cb0','template create','d166add62d03ecb8b4d1233dc77640369a02a6c4f1f75efc577dacf63665cba5','e7932127217cbe73',NULL,NULL,'done','{"name": "ready", "revision": 1, "status": "preparing", "image": null, "snapshot": "snap_ec573dd7c9b28b69", "image_digest": "sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320", "defaults": {"env": ["FROM"]}, "backend": null, "applied": {}, "uncertain": [], "error": null, "log": [], "created_by": "root", "created_at": "2026-12-26T10:05:59.438513Z", "replayed": false}',1.79827955944639945027e+09);
INSERT INTO "operations" VALUES('default','req_1b88acab95c2b23191670f81','upload','59486b2eb346bd3a95c1628c8c95c8634f2500615d884ec857f79f0e6c8e7e8f','e7932127217cbe73','sbx-32b4ccea18c536be',NULL,'done','"678fec46edb9b47cb67b132e4ccadd64b77fd803a314b5eea995c95d64acac34"',1.79827955861731266971e+09);
INSERT INTO "operations" VALUES('default','req_22be499ff5d24a7e9b3e8f12','exec','8732313596e79a4591d3d621707a092f05d9f076a5fb1a1efc84f579914fd121','e7932127217cbe73','sbx-28bdfae8ad61952a','proc_4dfac1783f12cb82','done','null',1.79827955731930375104e+09);
INSERT INTO "operations" VALUES('default','req_24e37394b1f4b759c37f59fd','snapshot','99e60ae4876840c9586d8aa622c100f258d16fb857b4fe5ce43c59553a285d95','e7932127217cbe73',NULL,NULL,'done','{"snapshot_id": "snap_ec573dd7c9b28b69", "name": "prepared", "sandbox_id": "sbx-32b4ccea18c536be", "size": 7680, "arch": "x86_64", "only_on": null, "created_by": "root", "created_at": "2026-12-26T10:05:58.986408Z", "replayed": false}',1.79827955899343562128e+09);
INSERT INTO "operations" VALUES('default','req_24f6ef03ba04c50ca1fff1e2','secret set','4cbd24d4a2d642e4261f6ccf98d4e440c960684ac70e3a42821fcf7038059ac0','e7932127217cbe73',NULL,NULL,'done','{"name": "PASSWORD", "host": null, "header": null, "url": null, "set_by": "root", "set_at": "2026-12-26T10:05:56.823405Z", "replayed": false}',1.79827955683219170568e+09);
INSERT INTO "operations" VALUES('default','req_278dca3f6d169953a1a400f7','stop','eb11443857e1b79df4a02ea17785f9c8e7ef03559d036da577a5e9dd2db34736','e7932127217cbe73','sbx-baa7c36120216aca',NULL,'done','null',1.79827955958664774892e+09);
INSERT INTO "operations" VALUES('default','req_30d71e0cb2b3dcf56bb3dd6f','create','4f896b906e3ccb459c28f47fc190d1d7adaaf4b3cedc598ab58c7bc58013b957','e7932127217cbe73','sbx-cae154c5d5575333',NULL,'done','null',1.79827955999894833561e+09);
INSERT INTO "operations" VALUES('default','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.1','exec','18989d7e76aef22fc75ceac4789d5d67a2ccb3ad50afd6d382c6b60d3e1a485c','e7932127217cbe73','sbx-cae154c5d5575333','proc_eb78456c70dd4b24','done','null',1.79827956006282925604e+09);
INSERT INTO "operations" VALUES('default','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.1:remove','remove','df59c275c203aa67ed84b67843c610158f359a63834f6d7e019f61961c785ec3','e7932127217cbe73','sbx-cae154c5d5575333',NULL,'done','null',1.79827956005553364756e+09);
INSERT INTO "operations" VALUES('default','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.1:write','upload','df59c275c203aa67ed84b67843c610158f359a63834f6d7e019f61961c785ec3','e7932127217cbe73','sbx-cae154c5d5575333',NULL,'done','"4e0f3fe64fefe40756e2e0d7a3da9a87667b9e594d77b91c556d2f7505cd6f64"',1.79827956003654241558e+09);
INSERT INTO "operations" VALUES('default','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.2:0','upload','1d9774be37a22f401181d9e964c031ef65a72335b3aec9557c21565209e63a79','e7932127217cbe73','sbx-cae154c5d5575333',NULL,'done','"30404b088dacd52a5d9af209e447f88f8b18a300acc15237bb479f97bc8d4090"',1.79827956009900832173e+09);
INSERT INTO "operations" VALUES('default','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.3','exec','58ca2c0e67f4dc18934399c6b174e1e4aeee12d2517c5aa3be4271b3ccc26025','e7932127217cbe73','sbx-cae154c5d5575333','proc_e3a9d61dbe886672','done','null',1.79827956011322689054e+09);
INSERT INTO "operations" VALUES('default','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.4','exec','ea16bcd15e409ed8905d0768e3d8efbfef7214c7ccb98237c9d4e155ee0ab03d','e7932127217cbe73','sbx-cae154c5d5575333','proc_7fe907e7f3dd9343','done','null',1.79827956013700485226e+09);
INSERT INTO "operations" VALUES('default','req_32f6ab7ab3f03960a6a557c2','volume create','b52f84f597f84a19474782582d4bdf3f898a7a697df6385d5260526d9badefaa','e7932127217cbe73',NULL,NULL,'done','{"name": "cache", "backend": "local", "used_by": [], "created_by": "root", "created_at": "2026-12-26T10:05:58.086897Z", "replayed": false}',1.79827955821666455272e+09);
INSERT INTO "operations" VALUES('default','req_366ffc3851dfa098350583e2','secret set','1fd5b860a4bbf3f4d3995fc58ba653133a767e0816d80749a1e3ad9494bfd11d','e7932127217cbe73',NULL,NULL,'done','{"name": "BROKERED", "host": "api.example.invalid", "header": "Authorization: Bearer {}", "url": "http://brokered.secret.internal", "set_by": "root", "set_at": "2026-12-26T10:05:56.845376Z", "replayed": false}',1.7982795568548636437e+09);
INSERT INTO "operations" VALUES('default','req_3cb65d5cb9b015db','delete','71c5500f3f674af29340abd63907419c2708b459bdc5e3abfa6a847edf11d613','e7932127217cbe73','sbx-43976b7dbf1cf02a',NULL,'done','null',1.79827955949886703493e+09);
INSERT INTO "operations" VALUES('default','req_3f2a3995c5fc3fea453a071a','create','1c845e7e4f0655906990a9cc0b766805c4be9338e8f7ec7a5c277acb46e02108','e7932127217cbe73','sbx-c258d11a744cf1f8',NULL,'done','null',1.79827955761942315099e+09);
INSERT INTO "operations" VALUES('default','req_54d77c190c869a42b9634d3d','key create','861d04c36f941060da2f93f132608644e97ccc41954d17f11783794857162aeb','e7932127217cbe73',NULL,NULL,'done','"key_75704c3b4c87d17d"',1.79827955676540732384e+09);
INSERT INTO "operations" VALUES('default','req_5e5dc3a2f950e92dcb7bea42','image import','21ed27c6f0278a845f63ef82dcca3b7bb78b0c7262dd46cfe7651d88f0e80f0e','e7932127217cbe73',NULL,NULL,'done','{"name": "tiny:1", "digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "arch": "x86_64", "source": "imported", "size": 20480, "layers": 1, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "added_at": "2026-12-26T10:05:58.059882Z", "used_at": "2026-12-26T10:05:58.059884Z", "replayed": false}',1.79827955807580757143e+09);
INSERT INTO "operations" VALUES('default','req_69c565e555393f9b0a2d897c','key create','48ecbd03e0ef693dcff8d363b82a36ce54a953409f29241c13d3f7cd5ab906ea','e7932127217cbe73',NULL,NULL,'done','"key_723f06982e2aa0ea"',1.79827955674614739416e+09);
INSERT INTO "operations" VALUES('default','req_6c0bc9ef7c811310325fe301','exec','bbefdbf93a92efde9d9a4cfc05a93c8d77e3aa4da2a1e96c6e1a69aaf8b617be','e7932127217cbe73','sbx-da6f5fd4e30c5118','proc_1edfa5759867bf3c','done','null',1.79827955758475518228e+09);
INSERT INTO "operations" VALUES('default','req_6e8475b853667dfe3ab1ef35','upload','f232eb447c2bb4b27dc6c6e71ce42845d044c20dce2cb2d533d528f28be3ee11','e7932127217cbe73','sbx-32b4ccea18c536be',NULL,'done','"1459176666793918155004d7adee991b75e094e19c1e9184759126510c9a4b0f"',1.79827955860122895245e+09);
INSERT INTO "operations" VALUES('default','req_6ed159e6173a758845756f1e','create','51b2f3af6989db9aa90a98d6b4b2fd06ff6052ea1dff9b704709f7ffc51f9c33','e7932127217cbe73','sbx-da6f5fd4e30c5118',NULL,'done','null',1.79827955755879306787e+09);
INSERT INTO "operations" VALUES('default','req_7f7dd8b2f26aa62caec1a018','upload','08e3091bd58ee39ce96d5c2323c42c5424786710c3dc80766ccf296e990699ac','e7932127217cbe73','sbx-32b4ccea18c536be',NULL,'done','"1b391ef533a26dd8b8588ab37e2b8928165b7db9e5f955c86444eb2aeebf2443"',1.79827955860949277883e+09);
INSERT INTO "operations" VALUES('default','req_83edb749b441f27aa2d45552','exec','4ddffed2de0a04719adfe9529a455c5bec0cbf6d7bcc2263d1f453f84d39af83','e7932127217cbe73','sbx-28bdfae8ad61952a','proc_dec49b8ac421430c','done','null',1.79827955736214947701e+09);
INSERT INTO "operations" VALUES('default','req_a1cdc08dd3302d2078fada47','delete','caeed0416a448aa01d6265f4055b7310142aa5dcafd14fe936c902176a143a62','e7932127217cbe73','sbx-32b4ccea18c536be',NULL,'done','null',1.79827955900809693338e+09);
INSERT INTO "operations" VALUES('default','req_bd01b2dce3e294e363bb6281','create','6d9c9941334a7c58aecacaef8f22ff3facb629382a3c1da25ced704a3d4cd702','e7932127217cbe73','sbx-96fa40dffe6c5be4',NULL,'done','null',1.79827955967086839674e+09);
INSERT INTO "operations" VALUES('default','req_bd01b2dce3e294e363bb6281:2e35.1','exec','5f458cb008fc4c0f5f11ee6ac727ede6127e3776e705228d2a3ea351606f16e7','e7932127217cbe73','sbx-96fa40dffe6c5be4','proc_69588c2e55f45890','done','null',1.79827955975198268889e+09);
INSERT INTO "operations" VALUES('default','req_bd01b2dce3e294e363bb6281:2e35.1:remove','remove','3cc6eed1787f296871e19a194815f527410fa3344466859f9b2262f0f02d58cb','e7932127217cbe73','sbx-96fa40dffe6c5be4',NULL,'done','null',1.79827955974365592001e+09);
INSERT INTO "operations" VALUES('default','req_bd01b2dce3e294e363bb6281:2e35.1:write','upload','3cc6eed1787f296871e19a194815f527410fa3344466859f9b2262f0f02d58cb','e7932127217cbe73','sbx-96fa40dffe6c5be4',NULL,'done','"9c6b52724123bbb11b0f6e016cb8ee6748b2220dc8946b0f5af3d61bf2873049"',1.79827955972469115258e+09);
INSERT INTO "operations" VALUES('default','req_bd01b2dce3e294e363bb6281:2e35.2:0','upload','aaa71db60258fd1515432e46bde033c8c103230d33e11bd8ec20d8e747b41728','e7932127217cbe73','sbx-96fa40dffe6c5be4',NULL,'done','"30404b088dacd52a5d9af209e447f88f8b18a300acc15237bb479f97bc8d4090"',1.79827955978001666073e+09);
INSERT INTO "operations" VALUES('default','req_bd01b2dce3e294e363bb6281:2e35.3','exec','8ead60a642ccb192dc87f576d52988aa5fd586c2875ec6a831b9f8d76bb78f64','e7932127217cbe73','sbx-96fa40dffe6c5be4','proc_dcfe595f58b00511','done','null',1.79827955979716968539e+09);
INSERT INTO "operations" VALUES('default','req_bd01b2dce3e294e363bb6281:2e35.4','exec','d39cfaef4bc7b388d573c1499e38d48d984909bb2e791fd9a23e23417654a7c5','e7932127217cbe73','sbx-96fa40dffe6c5be4','proc_b177e46a03c3e66d','done','null',1.79827955982339334492e+09);
INSERT INTO "operations" VALUES('default','req_bd01b2dce3e294e363bb6281:2e35.5','exec','0f1fca516698d5f72146c6b4edfe7ecffd981062c23c20b36731ac1f00fef1c7','e7932127217cbe73','sbx-96fa40dffe6c5be4','proc_4a2d497b6ea79b9c','done','null',1.79827955984839200974e+09);
INSERT INTO "operations" VALUES('default','req_bd01b2dce3e294e363bb6281:2e35.6','exec','9cc2b3c8f719f9471a49aad85c9745f7bab0215d39562ba4257959b0b18abc59','e7932127217cbe73','sbx-96fa40dffe6c5be4','proc_976ac9dbbcc81b77','done','null',1.79827955988871788974e+09);
INSERT INTO "operations" VALUES('default','req_bd01b2dce3e294e363bb6281:2e35.7','delete','326abfd58d4d4e144fe58fe37b6c8db0ffb8988f0bc1b40deb4a74b06ca3eff5','e7932127217cbe73','sbx-96fa40dffe6c5be4',NULL,'done','null',1.7982795599374804497e+09);
INSERT INTO "operations" VALUES('default','req_c6f1ab03b7d0c6afa7f88c45','exec','c09beb2fc2f76c621c5b4342d8ebb82b001a395ebc19b868535264a1fa424112','e7932127217cbe73','sbx-28bdfae8ad61952a','proc_20035b6a80e34bd3','done','null',1.79827955733317518239e+09);
INSERT INTO "operations" VALUES('default','req_c70ffa188971e303c6dd42ad','approval denied','cd473ec5c1b8f4e31cec50167af35b56865cab638ee35323bc5b9162e45fef2b','e7932127217cbe73',NULL,NULL,'done','null',1.79827955717899084088e+09);
INSERT INTO "operations" VALUES('default','req_c730180f5ab19533','create','b1a4152585fd7b1aa6fd8cbce57a6754423bcace49ae5d8a3b46451fee6dc4aa','e7932127217cbe73','sbx-43976b7dbf1cf02a',NULL,'done','null',1.79827955945769834512e+09);
INSERT INTO "operations" VALUES('default','req_d0420f25ab777d3d45d29f4b','key create','55cb5730d935bccef191778b591f2a3dfb9f4ee045bffc51d27d2d8b1346e47c','e7932127217cbe73',NULL,NULL,'done','"key_a3f3f6b083ba0759"',1.79827955675705266e+09);
INSERT INTO "operations" VALUES('default','req_d3681182651b76ef1b8a8f84','exec','f08bb2f842b438f0e4ca957305cf63e12e8798b287fdd19fb1923d1a3d044152','e7932127217cbe73','sbx-28bdfae8ad61952a','proc_a828170546e4ce8b','done','null',1.79827955735007905956e+09);
INSERT INTO "operations" VALUES('default','req_e303b460f7cf561ee581e988','delete','8ef07338c1dc044f11164e5eedd2225b1b12cacd279d2d113f13a469d90cb573','e7932127217cbe73','sbx-da6f5fd4e30c5118',NULL,'done','null',1.79827955760173702239e+09);
INSERT INTO "operations" VALUES('default','req_e5bb763e18a7e0869723fcc0','key revoke','0589f45cdcedd8209d85d17f3c6dd8cbaff8987ecd2d4312ecf112ee951a77a6','e7932127217cbe73',NULL,NULL,'done','null',1.79827955677321743967e+09);
INSERT INTO "operations" VALUES('default','req_fc381764ee33d5dcde519c17','upload','74fa4e964ab346752933ac6f1a0496c72e5c6865f30ba17d4538d01bac493c23','e7932127217cbe73','sbx-baa7c36120216aca',NULL,'done','"36ffe40b787637b5d8226518d1102f6dd4cac8ca2cae52a982ff901203982559"',1.79827955957608842845e+09);
INSERT INTO "operations" VALUES('default','stop-1','stop','388ada77a498655355879030d94e99804d91862efcc9472de8bb579304ef7dea','e7932127217cbe73','sbx-28bdfae8ad61952a',NULL,'done','null',1.79827955748231434825e+09);
INSERT INTO "operations" VALUES('default','write-1','upload','77a1c3f410b44ea8c38c54771a6e675d119b1d04f2295004042379b6dea0d8b7','e7932127217cbe73','sbx-28bdfae8ad61952a',NULL,'done','"320b8bfe08f803052a3a6e79d6f953892f4f7f1d77965fe74374212866d81502"',1.79827955726275920868e+09);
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
INSERT INTO "output" VALUES(1,'sbx-28bdfae8ad61952a','proc_b9077d3bac77185a',0,15,X'000700000068C3A96C6C6F0A01080000007761726E696E670A');
INSERT INTO "output" VALUES(2,'sbx-28bdfae8ad61952a','proc_4dfac1783f12cb82',0,3,X'0003000000FF00FE');
INSERT INTO "output" VALUES(3,'sbx-28bdfae8ad61952a','proc_20035b6a80e34bd3',0,512,X'0000020000310A320A330A340A350A360A370A380A390A31300A31310A31320A31330A31340A31350A31360A31370A31380A31390A32300A32310A32320A32330A32340A32350A32360A32370A32380A32390A33300A33310A33320A33330A33340A33350A33360A33370A33380A33390A34300A34310A34320A34330A34340A34350A34360A34370A34380A34390A35300A35310A35320A35330A35340A35350A35360A35370A35380A35390A36300A36310A36320A36330A36340A36350A36360A36370A36380A36390A37300A37310A37320A37330A37340A37350A37360A37370A37380A37390A38300A38310A38320A38330A38340A38350A38360A38370A38380A38390A39300A39310A39320A39330A39340A39350A39360A39370A39380A39390A3130300A3130310A3130320A3130330A3130340A3130350A3130360A3130370A3130380A3130390A3131300A3131310A3131320A3131330A3131340A3131350A3131360A3131370A3131380A3131390A3132300A3132310A3132320A3132330A3132340A3132350A3132360A3132370A3132380A3132390A3133300A3133310A3133320A3133330A3133340A3133350A3133360A3133370A3133380A3133390A3134300A3134310A3134320A3134330A3134340A3134350A3134360A3134370A3134380A3134390A3135300A3135310A3135320A3135330A3135340A3135350A');
INSERT INTO "output" VALUES(4,'sbx-28bdfae8ad61952a','proc_20035b6a80e34bd3',13381,13893,X'00BB010000380A323839390A323930300A323930310A323930320A323930330A323930340A323930350A323930360A323930370A323930380A323930390A323931300A323931310A323931320A323931330A323931340A323931350A323931360A323931370A323931380A323931390A323932300A323932310A323932320A323932330A323932340A323932350A323932360A323932370A323932380A323932390A323933300A323933310A323933320A323933330A323933340A323933350A323933360A323933370A323933380A323933390A323934300A323934310A323934320A323934330A323934340A323934350A323934360A323934370A323934380A323934390A323935300A323935310A323935320A323935330A323935340A323935350A323935360A323935370A323935380A323935390A323936300A323936310A323936320A323936330A323936340A323936350A323936360A323936370A323936380A323936390A323937300A323937310A323937320A323937330A323937340A323937350A323937360A323937370A323937380A323937390A323938300A323938310A323938320A323938330A323938340A323938350A323938360A3200450000003938370A323938380A323938390A323939300A323939310A323939320A323939330A323939340A323939350A323939360A323939370A323939380A323939390A333030300A');
INSERT INTO "output" VALUES(5,'sbx-da6f5fd4e30c5118','proc_1edfa5759867bf3c',0,8,X'0008000000676F6F646279650A');
INSERT INTO "output" VALUES(6,'sbx-96fa40dffe6c5be4','proc_69588c2e55f45890',0,17,X'0011000000316139346565633465306234383230330A');
INSERT INTO "output" VALUES(7,'sbx-96fa40dffe6c5be4','proc_dcfe595f58b00511',0,10,X'000A000000616E6E6F756E6365640A');
INSERT INTO "output" VALUES(8,'sbx-cae154c5d5575333','proc_eb78456c70dd4b24',0,17,X'0011000000343762323366663834343633316333380A');
INSERT INTO "output" VALUES(9,'sbx-cae154c5d5575333','proc_e3a9d61dbe886672',0,10,X'000A000000616E6E6F756E6365640A');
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
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE, 
	UNIQUE (id)
);
INSERT INTO "processes" VALUES(1,'proc_b9077d3bac77185a','sbx-28bdfae8ad61952a','default',NULL,'3cf244f8b87b82519daeedfbafccb2f4','exec-1','"echo once >> count; echo $GREETING; echo warning >&2; exit 3"','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 3, "stdout_size": 7, "stderr_size": 8}',1.7982795572897002697e+09,1798279557.297,6623);
INSERT INTO "processes" VALUES(2,'proc_4dfac1783f12cb82','sbx-28bdfae8ad61952a','default',NULL,'3cf244f8b87b82519daeedfbafccb2f4','req_22be499ff5d24a7e9b3e8f12','"printf ''\\377\\000\\376''"','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 3, "stderr_size": 0}',1.79827955731900501245e+09,1798279557.325,6625);
INSERT INTO "processes" VALUES(3,'proc_20035b6a80e34bd3','sbx-28bdfae8ad61952a','default',NULL,'3cf244f8b87b82519daeedfbafccb2f4','req_c6f1ab03b7d0c6afa7f88c45','"seq 3000"','0:0','[]',0,NULL,1024,'exited',1,'{"known": true, "exit_code": 0, "truncated": true, "stdout_size": 13893, "stderr_size": 0}',1.79827955733291625973e+09,1798279557.341,6627);
INSERT INTO "processes" VALUES(4,'proc_a828170546e4ce8b','sbx-28bdfae8ad61952a','default',NULL,'3cf244f8b87b82519daeedfbafccb2f4','req_d3681182651b76ef1b8a8f84','"kill -TERM $$"','0:0','[]',0,NULL,16777216,'signalled',1,'{"known": true, "message": "the command was ended by signal 15", "signal": 15, "stdout_size": 0, "stderr_size": 0}',1.79827955734975481038e+09,1798279557.355,6629);
INSERT INTO "processes" VALUES(5,'proc_dec49b8ac421430c','sbx-28bdfae8ad61952a','default',NULL,'3cf244f8b87b82519daeedfbafccb2f4','req_83edb749b441f27aa2d45552','["sleep", "60"]','0:0','[]',0,0.1,16777216,'timed_out',1,'{"known": true, "message": "the command was killed at its timeout of 0.1s", "signal": 9, "stdout_size": 0, "stderr_size": 0}',1.79827955736185598374e+09,1798279557.472,6631);
INSERT INTO "processes" VALUES(6,'proc_1edfa5759867bf3c','sbx-da6f5fd4e30c5118','default','nightly','e42a358a4a40f83486dd08f06b9903ed','req_6c0bc9ef7c811310325fe301','["echo", "goodbye"]','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 8, "stderr_size": 0}',1.79827955758446621898e+09,1798279557.59,6636);
INSERT INTO "processes" VALUES(7,'proc_69588c2e55f45890','sbx-96fa40dffe6c5be4','default','t','b52f899e71b20c99ac0e4e2073272a26','req_bd01b2dce3e294e363bb6281:2e35.1','["echo", "1a94eec4e0b48203"]','0','[]',0,60.0,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 17, "stderr_size": 0}',1.79827955975172686575e+09,1798279559.756,6);
INSERT INTO "processes" VALUES(8,'proc_dcfe595f58b00511','sbx-96fa40dffe6c5be4','default','t','b52f899e71b20c99ac0e4e2073272a26','req_bd01b2dce3e294e363bb6281:2e35.3','"echo announced"','0','[]',0,539.861,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 10, "stderr_size": 0}',1.79827955979690313342e+09,1798279559.802,9);
INSERT INTO "processes" VALUES(9,'proc_b177e46a03c3e66d','sbx-96fa40dffe6c5be4','default','t','b52f899e71b20c99ac0e4e2073272a26','req_bd01b2dce3e294e363bb6281:2e35.4','"cat in > out"','0','[]',0,539.832,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79827955982314968111e+09,1798279559.832,11);
INSERT INTO "processes" VALUES(10,'proc_4a2d497b6ea79b9c','sbx-96fa40dffe6c5be4','default','t','b52f899e71b20c99ac0e4e2073272a26','req_bd01b2dce3e294e363bb6281:2e35.5','"echo finished >> out"','0','[]',0,539.807,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79827955984816384316e+09,1798279559.853,14);
INSERT INTO "processes" VALUES(11,'proc_976ac9dbbcc81b77','sbx-96fa40dffe6c5be4','default','t','b52f899e71b20c99ac0e4e2073272a26','req_bd01b2dce3e294e363bb6281:2e35.6','"test -s out"','0','[]',0,594.767,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79827955988842678068e+09,1798279559.893,18);
INSERT INTO "processes" VALUES(12,'proc_eb78456c70dd4b24','sbx-cae154c5d5575333','default','t','df10f51893f8dc96bcac7d5f07880b4f','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.1','["echo", "47b23ff844631c38"]','0','[]',0,60.0,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 17, "stderr_size": 0}',1.7982795600625095367e+09,1798279560.067,6);
INSERT INTO "processes" VALUES(13,'proc_e3a9d61dbe886672','sbx-cae154c5d5575333','default','t','df10f51893f8dc96bcac7d5f07880b4f','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.3','"echo announced"','0','[]',0,539.881,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 10, "stderr_size": 0}',1.79827956011296272273e+09,1798279560.118,9);
INSERT INTO "processes" VALUES(14,'proc_7fe907e7f3dd9343','sbx-cae154c5d5575333','default','t','df10f51893f8dc96bcac7d5f07880b4f','req_30d71e0cb2b3dcf56bb3dd6f:2ec1.4','"cat in > out"','0','[]',0,539.857,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79827956013674068454e+09,1798279560.144,11);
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
INSERT INTO "sandboxes" VALUES(1,'sbx-28bdfae8ad61952a','default','root','kept','kept',NULL,'create-1','{"isolation": "none", "network": "open", "name": "kept", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"GREETING": "h\u00e9llo"}, "labels": {"team": "evals"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "kept", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"GREETING": "h\u00e9llo"}, "labels": {"team": "evals"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798279557.1859765}',NULL,'[]','answered',NULL,'stopped','not_started','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-28bdfae8ad61952a"}, "expires_at": 1798280457.225, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-28bdfae8ad61952a/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-28bdfae8ad61952a/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-28bdfae8ad61952a/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.7982795571965510845e+09,1798279557.225,NULL,'null',NULL,2.56471872329711914062e-01,8.99743528127670288106e+02,1798884357.53666,NULL,NULL,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000256000"}}',NULL,NULL,'default',0,NULL,NULL,NULL,NULL,'3.60','USD',NULL,'e7932127217cbe73',1,'c823fd7512103e54',0);
INSERT INTO "sandboxes" VALUES(2,'sbx-da6f5fd4e30c5118','default','root','deleted',NULL,'nightly','req_6ed159e6173a758845756f1e','{"isolation": "none", "network": "open", "name": "deleted", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "task_id": "nightly", "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "deleted", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "task_id": "nightly", "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798279557.555961}',NULL,'[]','answered',NULL,'deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-da6f5fd4e30c5118"}, "expires_at": 1798280457.57, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-da6f5fd4e30c5118/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-da6f5fd4e30c5118/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-da6f5fd4e30c5118/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.79827955755808949469e+09,1798279557.57,1798280457.57,'null',NULL,2.961254119873046875e-02,NULL,NULL,NULL,1.79827955759961247445e+09,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000030000"}}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'3.60','USD',1.79888435759961247441e+09,'e7932127217cbe73',1,'c823fd7512103e54',0);
INSERT INTO "sandboxes" VALUES(3,'sbx-c258d11a744cf1f8','default','root','cancelled',NULL,NULL,'req_3f2a3995c5fc3fea453a071a','{"isolation": "none", "network": "open", "name": "cancelled", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "cancelled", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798279557.6170719}',NULL,'[]','answered',NULL,'cancelled','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-c258d11a744cf1f8"}, "expires_at": 1798280457.626, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-c258d11a744cf1f8/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-c258d11a744cf1f8/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-c258d11a744cf1f8/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.79827955761883497235e+09,1798279557.626,1798280457.626,'null',NULL,1.08969211578369140625e-02,NULL,NULL,NULL,1.79827955763689684869e+09,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000011000"}}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'3.60','USD',1.79888435763689684865e+09,'e7932127217cbe73',1,'c823fd7512103e54',0);
INSERT INTO "sandboxes" VALUES(4,'sbx-32b4ccea18c536be','default','root',NULL,NULL,NULL,'req_01915130668d914cffb7132d','{"image": "tiny:1", "deny": [], "datasets": [{"name": "sales", "path": "/data", "mode": "write", "version": "current"}], "volumes": [{"name": "cache", "path": "/cache", "mode": "write"}], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"image": "tiny:1", "isolation": "container", "network": "none", "deny": [], "datasets": [{"name": "sales", "path": "/data", "mode": "write", "version": "current"}], "volumes": [{"name": "cache", "path": "/cache", "mode": "write"}], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798279558.4245832}',NULL,'[]','answered','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-32b4ccea18c536be", "ids": "private", "on_base": false}, "expires_at": 1798280458.587, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "host": "@machine@", "own_image": null, "other_users": true}',1.79827955842540431015e+09,1798279558.587,1798280458.587,'null',NULL,4.19100522994995117187e-01,NULL,NULL,NULL,1.79827955900610041619e+09,'{"admin": true, "supplies": {"backend": "local", "mounts": [{"kind": "dataset", "name": "sales", "source_id": "ds_cc7f6972de122b7a", "path": "/data", "mode": "write", "version": 1, "work": "open"}, {"kind": "volume", "name": "cache", "source_id": "vol_242618ec1d1a97a1", "path": "/cache", "mode": "write"}], "recovery": 86400.0}}','[{"kind": "dataset", "name": "sales", "source_id": "ds_cc7f6972de122b7a", "path": "/data", "mode": "write", "version": 1, "work": "committed", "pending": null, "recover_until": null, "produced_version": 2, "problem": null}, {"kind": "volume", "name": "cache", "source_id": "vol_242618ec1d1a97a1", "path": "/cache", "mode": "write", "version": null, "work": null, "pending": null, "recover_until": null, "produced_version": null, "problem": null}]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888435900610041623e+09,'e7932127217cbe73',1,'c823fd7512103e54',0);
INSERT INTO "sandboxes" VALUES(5,'sbx-43976b7dbf1cf02a','default','root',NULL,NULL,NULL,'req_c730180f5ab19533','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"FROM": "template"}, "labels": {"sandyard.template": "req_1af90d644d7f0e6182350cb0"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"FROM": "template"}, "labels": {"sandyard.template": "req_1af90d644d7f0e6182350cb0"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798279559.4554315}',NULL,'[]','answered','sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320','succeeded','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-43976b7dbf1cf02a", "ids": "private", "on_base": false}, "expires_at": 1798280459.471, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320", "host": "@machine@", "own_image": null, "other_users": true}',1.79827955945632529254e+09,1798279559.471,1798280459.471,'null',NULL,2.50165462493896484375e-02,NULL,NULL,NULL,1.79827955949601650236e+09,'{"admin": true, "supplies": {"image_digest": "sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320", "origin": "tiny:1", "arch": "x86_64", "serves": "template"}}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888435949601650232e+09,'e7932127217cbe73',1,'c823fd7512103e54',0);
INSERT INTO "sandboxes" VALUES(6,'sbx-baa7c36120216aca','default','root','shelved','shelved',NULL,'req_07ebed25a02be996a837dbcc','{"image": "tiny:1", "name": "shelved", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"image": "tiny:1", "isolation": "container", "network": "none", "name": "shelved", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798279559.5283484}',NULL,'[]','answered','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','stopped','not_started','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-baa7c36120216aca", "ids": "private", "on_base": false}, "expires_at": 1798280459.548, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "host": "@machine@", "own_image": null, "other_users": true}',1.79827955953061532977e+09,1798279559.548,NULL,'null',NULL,3.78439426422119140625e-02,8.99962156057357788065e+02,1.79888435960628557206e+09,NULL,NULL,'{"admin": true}','[]','{}',NULL,NULL,'default',0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'e7932127217cbe73',1,'c823fd7512103e54',0);
INSERT INTO "sandboxes" VALUES(7,'sbx-96fa40dffe6c5be4','default','root',NULL,NULL,'t','req_bd01b2dce3e294e363bb6281','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "2e359ce6267067a4"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "2e359ce6267067a4"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": null, "pool": null, "at": 1798279559.6690466}',NULL,'[]','answered',NULL,'succeeded','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-96fa40dffe6c5be4", "ids": "private", "on_base": true}, "expires_at": 1798280159.692, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"PATH": "/opt/sandyard/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}, "user": "0", "workdir": "/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": true}',1.79827955966979885103e+09,1798279559.692,1798280159.692,'null',NULL,2.42960214614868164062e-01,NULL,NULL,NULL,1.79827955993496012686e+09,'{"admin": true}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888435993496012682e+09,'e7932127217cbe73',1,'c823fd7512103e54',0);
INSERT INTO "sandboxes" VALUES(8,'sbx-cae154c5d5575333','default','root',NULL,NULL,'t','req_30d71e0cb2b3dcf56bb3dd6f','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "2ec1101875087ccf"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "2ec1101875087ccf"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": null, "pool": null, "at": 1798279559.9971468}',NULL,'[]','answered',NULL,'deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-cae154c5d5575333", "ids": "private", "on_base": true}, "expires_at": 1798280160.015, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"PATH": "/opt/sandyard/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}, "user": "0", "workdir": "/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": true}',1.79827955999792242049e+09,1798279560.015,1798280160.015,'null',NULL,1.64377927780151367187e-01,NULL,NULL,NULL,1.79827956017937803274e+09,'{"admin": true}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.7988843601793780327e+09,'e7932127217cbe73',1,'c823fd7512103e54',0);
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
INSERT INTO "secrets" VALUES('default','PASSWORD',0.0,X'878F3EC5C41533F8313278A7183D32CC2FD8B67D29FF2349A40DECB0524ADAD50BF6C192218E1E1A095BBABD',NULL,NULL,'root',1.79827955682340478896e+09);
INSERT INTO "secrets" VALUES('default','BROKERED',0.0,X'92C04F4280CC3289C1BF09F2769EB7C65089B36802ECA8A33A8DCBF5F6981C0FC8AB0A53D347EACFCAD6CCD5','api.example.invalid','Authorization: Bearer {}','root',1.79827955684537577627e+09);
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
INSERT INTO "settings" VALUES('mark','e7932127217cbe73');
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
INSERT INTO "snapshots" VALUES('snap_ec573dd7c9b28b69','default','prepared','sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320','{"snapshot_id": "snap_ec573dd7c9b28b69", "name": "prepared", "sandbox_id": "sbx-32b4ccea18c536be", "size": 7680, "arch": "x86_64", "only_on": null, "created_by": "root", "created_at": "2026-12-26T10:05:58.986408Z", "replayed": false}','{}','tiny:1',0,'e7932127217cbe73');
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
INSERT INTO "tallies" VALUES('default',20813,'',8.89299154281616210937e-01,'0');
INSERT INTO "tallies" VALUES('default',20813,'USD',2.96981334686279296875e-01,'0.000297000');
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
INSERT INTO "templates" VALUES('default','ready',1,'ready','{"name": "ready", "revision": 1, "status": "ready", "image": null, "snapshot": "snap_ec573dd7c9b28b69", "image_digest": "sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320", "defaults": {"env": ["FROM"]}, "backend": "local", "applied": {}, "uncertain": [], "error": null, "log": ["pinned sha256:70581c39177162e4c1ac4902c0ba3672cddb2617b87f7d170055d7d05c24c320", "started on local, as sbx-43976b7dbf1cf02a"], "created_by": "root", "created_at": "2026-12-26T10:05:59.438513Z", "replayed": false}','{"env": {"FROM": "template"}}','tiny:1','e7932127217cbe73');
CREATE TABLE uses (
	"key" VARCHAR NOT NULL, 
	sandbox_id VARCHAR NOT NULL, 
	writes VARCHAR, 
	unsettled BOOLEAN NOT NULL, 
	PRIMARY KEY ("key", sandbox_id), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE, 
	UNIQUE (writes)
);
INSERT INTO "uses" VALUES('vol_242618ec1d1a97a1','sbx-32b4ccea18c536be',NULL,0);
INSERT INTO "uses" VALUES('ds_cc7f6972de122b7a/1','sbx-32b4ccea18c536be',NULL,0);
INSERT INTO "uses" VALUES('helpers','sbx-43976b7dbf1cf02a',NULL,0);
CREATE TABLE versions (
	dataset_id VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	listing JSON NOT NULL, 
	info JSON NOT NULL, 
	PRIMARY KEY (dataset_id, number), 
	FOREIGN KEY(dataset_id) REFERENCES datasets (id) ON DELETE CASCADE
);
INSERT INTO "versions" VALUES('ds_cc7f6972de122b7a',1,'["c8a4accee911a414730eb6460c7cf295cd16831a6b5f0f6aa9833a6d7666afa7"]','{"dataset": "sales", "version": 1, "digest": "sha256:7c9680fa0216a765a810bbddcd135fd28ee34c9d325f5ae49f661cf23a76bf6e", "files": 1, "size": 8, "stored": 142, "created_by": "root", "created_at": "2026-12-26T10:05:58.255771Z", "sandbox_id": null}');
INSERT INTO "versions" VALUES('ds_cc7f6972de122b7a',2,'["ad7384df95f890fd478e4f8759a3c77d0bc3b305fed4959f8353e202fdee2968"]','{"dataset": "sales", "version": 2, "digest": "sha256:4de23b1ad5b83edf8ce483b248d63110843a6824a70054757953fcd7bdaf23ea", "files": 2, "size": 16, "stored": 250, "created_by": "root", "created_at": "2026-12-26T10:05:59.223121Z", "sandbox_id": "sbx-32b4ccea18c536be"}');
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
INSERT INTO "volumes" VALUES('vol_242618ec1d1a97a1','default','cache','local','e7932127217cbe73','root',1.79827955808689737317e+09);
CREATE INDEX approvals_by_expiry ON approvals (expires_at);
CREATE INDEX approvals_by_status ON approvals (tenant, status);
CREATE UNIQUE INDEX datasets_by_name ON datasets (tenant, name);
CREATE INDEX keys_by_sandbox ON keys (sandbox_id);
CREATE INDEX keys_by_tenant ON keys (tenant);
CREATE INDEX sandboxes_by_backend ON sandboxes (backend);
CREATE INDEX sandboxes_by_bill_at ON sandboxes (bill_at);
CREATE INDEX sandboxes_by_cleanup ON sandboxes (cleanup, ended_at);
CREATE INDEX sandboxes_by_forget_at ON sandboxes (forget_at);
CREATE INDEX sandboxes_by_held_for ON sandboxes (held_for, serial);
CREATE UNIQUE INDEX sandboxes_by_live_name ON sandboxes (tenant, live_name);
CREATE INDEX sandboxes_by_name ON sandboxes (tenant, name);
CREATE INDEX sandboxes_by_task ON sandboxes (tenant, task_id);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant, serial);
CREATE INDEX sandboxes_held ON sandboxes (held_for, rate, unit, id, slots, cpus, memory, disk, reserved);
CREATE UNIQUE INDEX snapshots_by_name ON snapshots (tenant, name);
CREATE UNIQUE INDEX volumes_by_name ON volumes (tenant, name);
CREATE INDEX events_by_sandbox ON events (sandbox_id, serial);
CREATE INDEX events_by_tenant ON events (tenant, serial);
CREATE INDEX intervals_by_sandbox ON intervals (sandbox_id);
CREATE INDEX intervals_by_tenant ON intervals (tenant, serial);
CREATE INDEX labels_by_value ON labels ("key", value);
CREATE INDEX operations_by_sandbox ON operations (sandbox_id, status);
CREATE INDEX output_by_process ON output (sandbox_id, process_id, start);
CREATE INDEX processes_by_status ON processes (sandbox_id, status);
CREATE INDEX uses_by_sandbox ON uses (sandbox_id);
CREATE INDEX uses_unsettled ON uses (unsettled);
CREATE INDEX spares_by_shape ON spares (node, shape, created_at);
COMMIT;
