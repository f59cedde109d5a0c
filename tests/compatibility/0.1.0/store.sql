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
INSERT INTO "approvals" VALUES(1,'apr_0ea5d646893da9cc68669914','default','ada','approved','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','approved',1.79851978891762280467e+09,1.79860618897211909294e+09,'root','this once');
INSERT INTO "approvals" VALUES(2,'apr_4a48015e6e6d9151d009343e','default','ada','denied','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','denied',1.79851978892886304852e+09,1.79860618897886395456e+09,'root','too long');
INSERT INTO "approvals" VALUES(3,'apr_a67406afdd2e6e9894d0a2b3','default','ada','waiting','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','pending',1.79851978893402528764e+09,1.79860618893402528757e+09,NULL,NULL);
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
INSERT INTO "datasets" VALUES('ds_ef9dcdf31ff7bafe','default','sales',NULL,'{}',2,0,'46393f348baba25c',1.7985197896519243717e+09);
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
INSERT INTO "events" VALUES(1,NULL,'default','ada',NULL,1.79851978891972374922e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_0ea5d646893da9cc68669914`, repeat it with request ID approved','approved','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(2,NULL,'default','ada',NULL,1.79851978892947053905e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_4a48015e6e6d9151d009343e`, repeat it with request ID denied','denied','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(3,NULL,'default','ada',NULL,1.79851978893469572067e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_a67406afdd2e6e9894d0a2b3`, repeat it with request ID waiting','waiting','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(4,NULL,'default','ada',NULL,1.79851978897347950935e+09,'admission',NULL,NULL,NULL,'create: root approved apr_0ea5d646893da9cc68669914 (this once)','approved','approval_granted','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(5,NULL,'default','ada',NULL,1.79851978897913956641e+09,'admission',NULL,NULL,NULL,'create: root denied apr_4a48015e6e6d9151d009343e (too long)','denied','approval_denied','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(6,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978898569941521e+09,'state','requested','not_started',NULL,'requested by root','create-1','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(7,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978898574304576e+09,'state','provisioning','not_started',NULL,'given to backend plain','create-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(8,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978899538302424e+09,'state','ready','not_started',NULL,'ready until 2026-12-29T05:04:48+00:00','create-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(9,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978901946115492e+09,'command_started','running','not_started',NULL,'','exec-1',NULL,NULL,'proc_a7c4c8c10117785a');
INSERT INTO "events" VALUES(10,'sbx-cfb391855b5a0396','default',NULL,NULL,1.7985197890256319046e+09,'command_ended','running','not_started',NULL,'','exec-1',NULL,NULL,'proc_a7c4c8c10117785a');
INSERT INTO "events" VALUES(11,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978903189897536e+09,'command_started','running','not_started',NULL,'','req_266417fa37fed8df023e0177',NULL,NULL,'proc_9de3237848d54957');
INSERT INTO "events" VALUES(12,'sbx-cfb391855b5a0396','default',NULL,NULL,1798519789.03755,'command_ended','running','not_started',NULL,'','req_266417fa37fed8df023e0177',NULL,NULL,'proc_9de3237848d54957');
INSERT INTO "events" VALUES(13,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978903973531726e+09,'command_started','running','not_started',NULL,'','req_39d4d0d29b16e6bc0d16c11b',NULL,NULL,'proc_6779b29048dba7ba');
INSERT INTO "events" VALUES(14,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978904570460318e+09,'command_ended','running','not_started',NULL,'','req_39d4d0d29b16e6bc0d16c11b',NULL,NULL,'proc_6779b29048dba7ba');
INSERT INTO "events" VALUES(15,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978905047440527e+09,'command_started','running','not_started',NULL,'','req_595e7fe02600334285dae90f',NULL,NULL,'proc_a7d4c8532f3d75b3');
INSERT INTO "events" VALUES(16,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978905436611175e+09,'command_ended','running','not_started',NULL,'','req_595e7fe02600334285dae90f',NULL,NULL,'proc_a7d4c8532f3d75b3');
INSERT INTO "events" VALUES(17,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978905655407901e+09,'command_started','running','not_started',NULL,'','req_38fa1ca10da9863c5dd43e0a',NULL,NULL,'proc_50a7609173707c2c');
INSERT INTO "events" VALUES(18,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978916464543345e+09,'command_ended','running','not_started',NULL,'','req_38fa1ca10da9863c5dd43e0a',NULL,NULL,'proc_50a7609173707c2c');
INSERT INTO "events" VALUES(19,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978916914510722e+09,'pending','ready','not_started',NULL,'to stop: asked by root','stop-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(20,'sbx-cfb391855b5a0396','default',NULL,NULL,1.79851978918332529072e+09,'state','stopped','not_started',NULL,'stopped; its files are kept until 2027-01-05T04:49:49+00:00','stop-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(21,'sbx-dd3e23ec4e3d135d','default',NULL,NULL,1.79851978918798279761e+09,'state','requested','not_started',NULL,'requested by root','req_7d42753917796a443a80e989','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(22,'sbx-dd3e23ec4e3d135d','default',NULL,NULL,1.79851978918803906437e+09,'state','provisioning','not_started',NULL,'given to backend plain','req_7d42753917796a443a80e989',NULL,NULL,NULL);
INSERT INTO "events" VALUES(23,'sbx-dd3e23ec4e3d135d','default',NULL,NULL,1.7985197891922578812e+09,'state','ready','not_started',NULL,'ready until 2026-12-29T05:04:49+00:00','req_7d42753917796a443a80e989',NULL,NULL,NULL);
INSERT INTO "events" VALUES(24,'sbx-dd3e23ec4e3d135d','default',NULL,NULL,1.79851978919524145127e+09,'command_started','running','not_started',NULL,'','req_c7034ef28ef1689c9d5bdc36',NULL,NULL,'proc_e007e2ec6ca63c2f');
INSERT INTO "events" VALUES(25,'sbx-dd3e23ec4e3d135d','default',NULL,NULL,1.79851978919936156273e+09,'command_ended','running','not_started',NULL,'','req_c7034ef28ef1689c9d5bdc36',NULL,NULL,'proc_e007e2ec6ca63c2f');
INSERT INTO "events" VALUES(26,'sbx-dd3e23ec4e3d135d','default',NULL,NULL,1.79851978920398259155e+09,'state','deleted','pending',NULL,'ended by root','req_d63a8edb8d1ced0bfcca9f03',NULL,NULL,NULL);
INSERT INTO "events" VALUES(27,'sbx-dd3e23ec4e3d135d','default',NULL,NULL,1.79851978920831155782e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(28,'sbx-c8ee4d09d07b0879','default',NULL,NULL,1.79851978921219396584e+09,'state','requested','not_started',NULL,'requested by root','req_b25d32cf54597f0609958a49','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(29,'sbx-c8ee4d09d07b0879','default',NULL,NULL,1.79851978921223735813e+09,'state','provisioning','not_started',NULL,'given to backend plain','req_b25d32cf54597f0609958a49',NULL,NULL,NULL);
INSERT INTO "events" VALUES(30,'sbx-c8ee4d09d07b0879','default',NULL,NULL,1.79851978921994423861e+09,'state','ready','not_started',NULL,'ready until 2026-12-29T05:04:49+00:00','req_b25d32cf54597f0609958a49',NULL,NULL,NULL);
INSERT INTO "events" VALUES(31,'sbx-c8ee4d09d07b0879','default',NULL,NULL,1.79851978922340703008e+09,'state','cancelled','pending',NULL,'ended by root','req_fa5cb5c1aaf7c40fe035c1e0',NULL,NULL,NULL);
INSERT INTO "events" VALUES(32,'sbx-c8ee4d09d07b0879','default',NULL,NULL,1.798519789227470398e+09,'cleanup','cancelled','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(33,'sbx-397bbb3de54f1e5b','default',NULL,NULL,1.79851978978968262672e+09,'state','requested','not_started',NULL,'requested by root','req_1cf7313a6787976753dc995a','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(34,'sbx-397bbb3de54f1e5b','default',NULL,NULL,1.79851978978972506517e+09,'state','provisioning','not_started',NULL,'given to backend local','req_1cf7313a6787976753dc995a',NULL,NULL,NULL);
INSERT INTO "events" VALUES(35,'sbx-397bbb3de54f1e5b','default',NULL,NULL,1.79851978991272783278e+09,'state','ready','not_started',NULL,'ready until 2026-12-29T05:04:49+00:00','req_1cf7313a6787976753dc995a',NULL,NULL,NULL);
INSERT INTO "events" VALUES(36,'sbx-397bbb3de54f1e5b','default',NULL,NULL,1.79851979019155073166e+09,'dataset','ready','not_started',NULL,'the work in dataset sales is committing',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(37,'sbx-397bbb3de54f1e5b','default',NULL,NULL,1.79851979019295358662e+09,'state','deleted','pending',NULL,'ended by root','req_eaee505031de6033763d9a9d',NULL,NULL,NULL);
INSERT INTO "events" VALUES(38,'sbx-397bbb3de54f1e5b','default',NULL,NULL,1.79851979019994378085e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(39,'sbx-397bbb3de54f1e5b','default',NULL,NULL,1.79851979029727888112e+09,'dataset','deleted','confirmed',NULL,'the work in dataset sales is committed as version 2',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(40,'sbx-12c248ba101ba18e','default',NULL,NULL,1.79851979042676806451e+09,'state','requested','not_started',NULL,'requested by root','req_eaf92c056020779a','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(41,'sbx-12c248ba101ba18e','default',NULL,NULL,1.79851979042688179012e+09,'state','provisioning','not_started',NULL,'given to backend local','req_eaf92c056020779a',NULL,NULL,NULL);
INSERT INTO "events" VALUES(42,'sbx-12c248ba101ba18e','default',NULL,NULL,1.79851979043836927418e+09,'state','ready','not_started',NULL,'ready until 2026-12-29T05:04:50+00:00','req_eaf92c056020779a',NULL,NULL,NULL);
INSERT INTO "events" VALUES(43,'sbx-12c248ba101ba18e','default',NULL,NULL,1.79851979044939041139e+09,'state','succeeded','pending',NULL,'ended by root','req_87f6b8e4754c848f',NULL,NULL,NULL);
INSERT INTO "events" VALUES(44,'sbx-12c248ba101ba18e','default',NULL,NULL,1.7985197904586007595e+09,'cleanup','succeeded','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(45,'sbx-9f4c30580f5c1c20','default',NULL,NULL,1.79851979047431111331e+09,'state','requested','not_started',NULL,'requested by root','req_adf35a18d70e9466396df60d','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(46,'sbx-9f4c30580f5c1c20','default',NULL,NULL,1.79851979047438621526e+09,'state','provisioning','not_started',NULL,'given to backend local','req_adf35a18d70e9466396df60d',NULL,NULL,NULL);
INSERT INTO "events" VALUES(47,'sbx-9f4c30580f5c1c20','default',NULL,NULL,1.79851979048728084558e+09,'state','ready','not_started',NULL,'ready until 2026-12-29T05:04:50+00:00','req_adf35a18d70e9466396df60d',NULL,NULL,NULL);
INSERT INTO "events" VALUES(48,'sbx-9f4c30580f5c1c20','default',NULL,NULL,1.79851979049548244471e+09,'pending','ready','not_started',NULL,'to stop: asked by root','req_8533f4dd04a9f668ab2a6994',NULL,NULL,NULL);
INSERT INTO "events" VALUES(49,'sbx-9f4c30580f5c1c20','default',NULL,NULL,1.79851979050481891632e+09,'state','stopped','not_started',NULL,'stopped; its files are kept until 2027-01-05T04:49:50+00:00','req_8533f4dd04a9f668ab2a6994',NULL,NULL,NULL);
INSERT INTO "events" VALUES(50,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.7985197905322260856e+09,'state','requested','not_started',NULL,'requested by root','req_f52e8438e78dc476a441a54e','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(51,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979053227806096e+09,'state','provisioning','not_started',NULL,'given to backend local','req_f52e8438e78dc476a441a54e',NULL,NULL,NULL);
INSERT INTO "events" VALUES(52,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979054289412497e+09,'state','ready','not_started',NULL,'ready until 2026-12-29T04:59:50+00:00','req_f52e8438e78dc476a441a54e',NULL,NULL,NULL);
INSERT INTO "events" VALUES(53,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979056273245808e+09,'command_started','running','not_started',NULL,'','req_f52e8438e78dc476a441a54e:0bcb.1',NULL,NULL,'proc_c8a862688f780797');
INSERT INTO "events" VALUES(54,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979056685638423e+09,'command_ended','running','not_started',NULL,'','req_f52e8438e78dc476a441a54e:0bcb.1',NULL,NULL,'proc_c8a862688f780797');
INSERT INTO "events" VALUES(55,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.798519790586675167e+09,'command_started','running','not_started',NULL,'','req_f52e8438e78dc476a441a54e:0bcb.3',NULL,NULL,'proc_004cac004cdfd8cd');
INSERT INTO "events" VALUES(56,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979059283280373e+09,'command_ended','running','not_started',NULL,'','req_f52e8438e78dc476a441a54e:0bcb.3',NULL,NULL,'proc_004cac004cdfd8cd');
INSERT INTO "events" VALUES(57,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979060570669175e+09,'command_started','running','not_started',NULL,'','req_f52e8438e78dc476a441a54e:0bcb.4',NULL,NULL,'proc_e2a2663eec57dc4b');
INSERT INTO "events" VALUES(58,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979061504197113e+09,'command_ended','running','not_started',NULL,'','req_f52e8438e78dc476a441a54e:0bcb.4',NULL,NULL,'proc_e2a2663eec57dc4b');
INSERT INTO "events" VALUES(59,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979062234544753e+09,'command_started','running','not_started',NULL,'','req_f52e8438e78dc476a441a54e:0bcb.5',NULL,NULL,'proc_196de9c50eeb8669');
INSERT INTO "events" VALUES(60,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979062692570688e+09,'command_ended','running','not_started',NULL,'','req_f52e8438e78dc476a441a54e:0bcb.5',NULL,NULL,'proc_196de9c50eeb8669');
INSERT INTO "events" VALUES(61,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979064548969265e+09,'command_started','running','not_started',NULL,'','req_f52e8438e78dc476a441a54e:0bcb.6',NULL,NULL,'proc_568a51a7e04aa567');
INSERT INTO "events" VALUES(62,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.798519790649125576e+09,'command_ended','running','not_started',NULL,'','req_f52e8438e78dc476a441a54e:0bcb.6',NULL,NULL,'proc_568a51a7e04aa567');
INSERT INTO "events" VALUES(63,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979067397356034e+09,'state','succeeded','pending',NULL,'ended by root','req_f52e8438e78dc476a441a54e:0bcb.7',NULL,NULL,NULL);
INSERT INTO "events" VALUES(64,'sbx-4ca64fca726b6eac','default',NULL,NULL,1.79851979068346571927e+09,'cleanup','succeeded','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(65,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.79851979070751380918e+09,'state','requested','not_started',NULL,'requested by root','req_30a14cf22cf6a06cae034281','allowed','policy.min_isolation, policy.pin_backend, policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(66,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.79851979070756530761e+09,'state','provisioning','not_started',NULL,'given to backend local','req_30a14cf22cf6a06cae034281',NULL,NULL,NULL);
INSERT INTO "events" VALUES(67,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.7985197907183032036e+09,'state','ready','not_started',NULL,'ready until 2026-12-29T04:59:50+00:00','req_30a14cf22cf6a06cae034281',NULL,NULL,NULL);
INSERT INTO "events" VALUES(68,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.79851979073552417751e+09,'command_started','running','not_started',NULL,'','req_30a14cf22cf6a06cae034281:67aa.1',NULL,NULL,'proc_9a0e015d438db3d3');
INSERT INTO "events" VALUES(69,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.79851979073990225787e+09,'command_ended','running','not_started',NULL,'','req_30a14cf22cf6a06cae034281:67aa.1',NULL,NULL,'proc_9a0e015d438db3d3');
INSERT INTO "events" VALUES(70,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.79851979075386142732e+09,'command_started','running','not_started',NULL,'','req_30a14cf22cf6a06cae034281:67aa.3',NULL,NULL,'proc_87179c43dc96deea');
INSERT INTO "events" VALUES(71,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.79851979075802493094e+09,'command_ended','running','not_started',NULL,'','req_30a14cf22cf6a06cae034281:67aa.3',NULL,NULL,'proc_87179c43dc96deea');
INSERT INTO "events" VALUES(72,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.79851979076989364628e+09,'command_started','running','not_started',NULL,'','req_30a14cf22cf6a06cae034281:67aa.4',NULL,NULL,'proc_b253b29b380dfc5e');
INSERT INTO "events" VALUES(73,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.79851979077617669111e+09,'command_ended','running','not_started',NULL,'','req_30a14cf22cf6a06cae034281:67aa.4',NULL,NULL,'proc_b253b29b380dfc5e');
INSERT INTO "events" VALUES(74,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.79851979078466272347e+09,'state','deleted','pending',NULL,'ended by root','req_4fc7e0f3a9935e4ebef52163',NULL,NULL,NULL);
INSERT INTO "events" VALUES(75,'sbx-bfa33beb5d7b73d3','default',NULL,NULL,1.79851979079132318498e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
CREATE TABLE folders (
	"key" VARCHAR NOT NULL, 
	driver VARCHAR NOT NULL, 
	options VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	used_at DOUBLE NOT NULL, 
	PRIMARY KEY ("key", driver, options, node)
);
INSERT INTO "folders" VALUES('vol_12bf4d0c79e667a0','local','{}','46393f348baba25c',0.0);
INSERT INTO "folders" VALUES('ds_ef9dcdf31ff7bafe-2','local','{}','46393f348baba25c',0.0);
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
INSERT INTO "images" VALUES('default','tiny:1','x86_64','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','imported','{"digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "config_digest": "sha256:d962c48829556d9dfc4e3b5ab838eb882aac07fe1e8da87c31687fe0d57c05b3", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.79851978955490684509e+09,1.7985197904864826203e+09);
INSERT INTO "images" VALUES('default','snap_a7d5d15514809be9','x86_64','sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1','snapshot','{"digest": "sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1", "config_digest": "sha256:b635d19ffe7b1d036c523af0204d97cdee1faf690318bf1077d31281ad2e9c90", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}, {"digest": "sha256:ba5553a6b94446d6ce8a6ba5f8dcfe2675bf2ce49e3ed3c33b906412f5580104", "diff_id": "sha256:ba5553a6b94446d6ce8a6ba5f8dcfe2675bf2ce49e3ed3c33b906412f5580104", "size": 7680, "unpacked_size": 7680}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.79851979017968177793e+09,1798519790.43737);
INSERT INTO "images" VALUES('default','template/default/ready/1','x86_64','sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1','template','{"digest": "sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1", "config_digest": "sha256:b635d19ffe7b1d036c523af0204d97cdee1faf690318bf1077d31281ad2e9c90", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}, {"digest": "sha256:ba5553a6b94446d6ce8a6ba5f8dcfe2675bf2ce49e3ed3c33b906412f5580104", "diff_id": "sha256:ba5553a6b94446d6ce8a6ba5f8dcfe2675bf2ce49e3ed3c33b906412f5580104", "size": 7680, "unpacked_size": 7680}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.798519790459615469e+09,1.79851979045961570739e+09);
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
INSERT INTO "intervals" VALUES(1,'sbx-cfb391855b5a0396','default','plain',1798519788.991,1.79851978916839122775e+09,1,'0.000177000','USD',1);
INSERT INTO "intervals" VALUES(2,'sbx-dd3e23ec4e3d135d','default','plain',1798519789.191,1.7985197892026352882e+09,1,'0.000012000','USD',1);
INSERT INTO "intervals" VALUES(3,'sbx-c8ee4d09d07b0879','default','plain',1798519789.215,1.79851978922275066372e+09,1,'0.000008000','USD',1);
INSERT INTO "intervals" VALUES(4,'sbx-397bbb3de54f1e5b','default','local',1798519789.908,1.79851979019169592858e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(5,'sbx-12c248ba101ba18e','default','local',1798519790.434,1.79851979044831275945e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(6,'sbx-9f4c30580f5c1c20','default','local',1798519790.484,1.79851979049522852898e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(7,'sbx-4ca64fca726b6eac','default','local',1798519790.541,1.79851979067304539681e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(8,'sbx-bfa33beb5d7b73d3','default','local',1798519790.716,1.79851979078401064873e+09,0,NULL,NULL,1);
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
INSERT INTO "keys" VALUES('key_f2fbabd2608f63c4','53a746714e70ee5752986d065146a68e97f2cb6db821594c122e40e8aebc14d5','default','ada','agent','["readiness", "read", "create", "exec", "images", "data", "secrets"]',0,NULL,'root',1.79851978873037981988e+09,NULL,NULL);
INSERT INTO "keys" VALUES('key_fc1f07ebbc5ad175','8f5b08c503dff28b589f6307e62a493c4d21adb29d7ebe08dc5a1ae47e051bff','default','ada','viewer','["readiness", "read"]',0,NULL,'root',1.79851978874035644531e+09,NULL,NULL);
INSERT INTO "keys" VALUES('key_00f642d79f333e70','654b852006152851bc23c2306b4a39d2d03b0f50e926013637f9ca9fed7a6ded','acme','key_00f642d79f333e70','admin','["readiness", "read", "create", "exec", "images", "data", "secrets", "admin"]',0,NULL,'root',1.79851978874461054802e+09,1.80111178874461054805e+09,1.79851978875342679024e+09);
CREATE TABLE labels (
	sandbox_id VARCHAR NOT NULL, 
	"key" VARCHAR NOT NULL, 
	value VARCHAR NOT NULL, 
	PRIMARY KEY (sandbox_id, "key"), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
);
INSERT INTO "labels" VALUES('sbx-cfb391855b5a0396','team','evals');
INSERT INTO "labels" VALUES('sbx-12c248ba101ba18e','sandyard.template','req_1c9d473a7d54c20ae1452752');
INSERT INTO "labels" VALUES('sbx-4ca64fca726b6eac','sandyard.task','0bcbf776e1cad7fb');
INSERT INTO "labels" VALUES('sbx-bfa33beb5d7b73d3','sandyard.task','67aa5e2182c9afe4');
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
INSERT INTO "operations" VALUES('default','create-1','create','b8081f7382890152d184fff90ad652f852577324f29d440b77a77d1699175560','46393f348baba25c','sbx-cfb391855b5a0396',NULL,'done','null',1.79851978898579692835e+09);
INSERT INTO "operations" VALUES('default','exec-1','exec','915aa93e8c8cec90571c52ad23b57c525328ed94c9846261554d382218507c4f','46393f348baba25c','sbx-cfb391855b5a0396','proc_a7c4c8c10117785a','done','null',1.79851978901949858665e+09);
INSERT INTO "operations" VALUES('default','req_02a7709b3253f2c88fe2ecd8','snapshot','f065dd2eabe0bc1bd15222d415ad4b37bc9d93208e1f9ccc50d3aa93289b6d2b','46393f348baba25c',NULL,NULL,'done','{"snapshot_id": "snap_a7d5d15514809be9", "name": "prepared", "sandbox_id": "sbx-397bbb3de54f1e5b", "size": 7680, "arch": "x86_64", "only_on": null, "created_by": "root", "created_at": "2026-12-29T04:49:50.179682Z", "replayed": false}',1.79851979018578791622e+09);
INSERT INTO "operations" VALUES('default','req_1c9d473a7d54c20ae1452752','template create','d166add62d03ecb8b4d1233dc77640369a02a6c4f1f75efc577dacf63665cba5','46393f348baba25c',NULL,NULL,'done','{"name": "ready", "revision": 1, "status": "preparing", "image": null, "snapshot": "snap_a7d5d15514809be9", "image_digest": "sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1", "defaults": {"env": ["FROM"]}, "backend": null, "applied": {}, "uncertain": [], "error": null, "log": [], "created_by": "root", "created_at": "2026-12-29T04:49:50.419733Z", "replayed": false}',1.79851979042143702508e+09);
INSERT INTO "operations" VALUES('default','req_1cf7313a6787976753dc995a','create','f810244227bf760eb610b7cdfcd389f1ccd715b039a8cea6d8f73b7503eede97','46393f348baba25c','sbx-397bbb3de54f1e5b',NULL,'done','null',1.79851978979112195975e+09);
INSERT INTO "operations" VALUES('default','req_210db4b4aa2a35b7d666d942','key create','861d04c36f941060da2f93f132608644e97ccc41954d17f11783794857162aeb','46393f348baba25c',NULL,NULL,'done','"key_00f642d79f333e70"',1.79851978874569940567e+09);
INSERT INTO "operations" VALUES('default','req_266417fa37fed8df023e0177','exec','db9a78efa6b8085ca57d5cbf51d5bb1e692110d59825e90ef5e6dc209fd363e1','46393f348baba25c','sbx-cfb391855b5a0396','proc_9de3237848d54957','done','null',1.79851978903195428849e+09);
INSERT INTO "operations" VALUES('default','req_29923a176023650bd9776d09','image import','21ed27c6f0278a845f63ef82dcca3b7bb78b0c7262dd46cfe7651d88f0e80f0e','46393f348baba25c',NULL,NULL,'done','{"name": "tiny:1", "digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "arch": "x86_64", "source": "imported", "size": 20480, "layers": 1, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "added_at": "2026-12-29T04:49:49.554907Z", "used_at": "2026-12-29T04:49:49.554908Z", "replayed": false}',1.79851978956126904492e+09);
INSERT INTO "operations" VALUES('default','req_30a14cf22cf6a06cae034281','create','4f1b7540556c9f9a4bea65fd9f4de6031108a11af996a496066b054bf50b5634','46393f348baba25c','sbx-bfa33beb5d7b73d3',NULL,'done','null',1.79851979070760083201e+09);
INSERT INTO "operations" VALUES('default','req_30a14cf22cf6a06cae034281:67aa.1','exec','4f0b3a869cd76d68f43c31dfc211df60cc61dd993a710e5b5c76d9438e96e29a','46393f348baba25c','sbx-bfa33beb5d7b73d3','proc_9a0e015d438db3d3','done','null',1.79851979073556709296e+09);
INSERT INTO "operations" VALUES('default','req_30a14cf22cf6a06cae034281:67aa.1:remove','remove','66fb06dbb9998b238f75ef2119b935c7260a51fc11d829d11981d2ca49fe8e23','46393f348baba25c','sbx-bfa33beb5d7b73d3',NULL,'done','null',1.79851979073256134982e+09);
INSERT INTO "operations" VALUES('default','req_30a14cf22cf6a06cae034281:67aa.1:write','upload','66fb06dbb9998b238f75ef2119b935c7260a51fc11d829d11981d2ca49fe8e23','46393f348baba25c','sbx-bfa33beb5d7b73d3',NULL,'done','"81de35272767fa9b47318af243e1d62666245b9ebd6757a2b3b7c6f7e019f9ed"',1.79851979072595620154e+09);
INSERT INTO "operations" VALUES('default','req_30a14cf22cf6a06cae034281:67aa.2:0','upload','3fa70773742981949b617e02bc48bfa1ea7f7ddc4e0fa136da67b8a5f84d51b8','46393f348baba25c','sbx-bfa33beb5d7b73d3',NULL,'done','"e64ba879c36f8652e6c2823c195995e469f3671425ecd72c35be7bff5eb8571f"',1.7985197907469160557e+09);
INSERT INTO "operations" VALUES('default','req_30a14cf22cf6a06cae034281:67aa.3','exec','206c1397117cf3328d951d2f190015a0880e9a265998d7bab84c2e77772eb0fe','46393f348baba25c','sbx-bfa33beb5d7b73d3','proc_87179c43dc96deea','done','null',1.79851979075390744204e+09);
INSERT INTO "operations" VALUES('default','req_30a14cf22cf6a06cae034281:67aa.4','exec','3bc9259f5fb1343b875c94068f7f67807b1caa778b88ec6eba3810f1929b6058','46393f348baba25c','sbx-bfa33beb5d7b73d3','proc_b253b29b380dfc5e','done','null',1.79851979076994156832e+09);
INSERT INTO "operations" VALUES('default','req_36ed5accd4ea197d8e7e611e','upload','e416ed5355648df5477023d405b825cdce1fef2c8a779f647adc94b31027a87a','46393f348baba25c','sbx-397bbb3de54f1e5b',NULL,'done','"678fec46edb9b47cb67b132e4ccadd64b77fd803a314b5eea995c95d64acac34"',1.79851978992391920092e+09);
INSERT INTO "operations" VALUES('default','req_38fa1ca10da9863c5dd43e0a','exec','296862ea2b97197125765c821d0041c679da3d10b5ebf4bfbd328e9eec8c4381','46393f348baba25c','sbx-cfb391855b5a0396','proc_50a7609173707c2c','done','null',1.79851978905658936502e+09);
INSERT INTO "operations" VALUES('default','req_39d4d0d29b16e6bc0d16c11b','exec','7919525bb41244a6152a2607cf22204070b67b64b2c6969dd6fb3d7a5505539b','46393f348baba25c','sbx-cfb391855b5a0396','proc_6779b29048dba7ba','done','null',1.79851978903976559643e+09);
INSERT INTO "operations" VALUES('default','req_44258a8b3d21afccbf5ac552','secret set','43d8e0ed94b5d3312ef43db60dd08da2d787f4a91ed25911c4108bc8f8878299','46393f348baba25c',NULL,NULL,'done','{"name": "BROKERED", "host": "api.example.invalid", "header": "Authorization: Bearer {}", "url": "http://brokered.secret.internal", "set_by": "root", "set_at": "2026-12-29T04:49:48.811908Z", "replayed": false}',1.79851978881725692747e+09);
INSERT INTO "operations" VALUES('default','req_486c813f215afa2b5c7cd0b7','key revoke','4fc52701e1ac93e3792c17e5ff61a2ef8c5b59fe29cb320c2c2caa951acaa5c7','46393f348baba25c',NULL,NULL,'done','null',1.79851978875272274015e+09);
INSERT INTO "operations" VALUES('default','req_4fc7e0f3a9935e4ebef52163','delete','e726461b6eb23be23b6ee68cb76d0132c4fb878a1c365144d8c45a8cc886004f','46393f348baba25c','sbx-bfa33beb5d7b73d3',NULL,'done','null',1.79851979078475165364e+09);
INSERT INTO "operations" VALUES('default','req_595e7fe02600334285dae90f','exec','8eca1f9dd226758f18a3d440c2dcb22c8f1c80b0e30361f5e29beee821cc312c','46393f348baba25c','sbx-cfb391855b5a0396','proc_a7d4c8532f3d75b3','done','null',1.79851978905052042011e+09);
INSERT INTO "operations" VALUES('default','req_5bb565abff55f87fa7e3078d','secret set','88497b58884f0924195208ae0dd87c366202dbc802fcafa3887ec9e75c828539','46393f348baba25c',NULL,NULL,'done','{"name": "PASSWORD", "host": null, "header": null, "url": null, "set_by": "root", "set_at": "2026-12-29T04:49:48.801962Z", "replayed": false}',1.79851978880709528927e+09);
INSERT INTO "operations" VALUES('default','req_7d42753917796a443a80e989','create','51b2f3af6989db9aa90a98d6b4b2fd06ff6052ea1dff9b704709f7ffc51f9c33','46393f348baba25c','sbx-dd3e23ec4e3d135d',NULL,'done','null',1.7985197891880788803e+09);
INSERT INTO "operations" VALUES('default','req_7dba476dfbc4d55ac382fd5c','upload','06efeee7fd8fc89162568862b91f62bd8aa8ff17520afbb721781256ef0decb5','46393f348baba25c','sbx-397bbb3de54f1e5b',NULL,'done','"1459176666793918155004d7adee991b75e094e19c1e9184759126510c9a4b0f"',1.79851978991671895974e+09);
INSERT INTO "operations" VALUES('default','req_8533f4dd04a9f668ab2a6994','stop','4a4fc28d684f2320d5166229e4f27e756a55c69fe2a3214ea20c0225baebfd29','46393f348baba25c','sbx-9f4c30580f5c1c20',NULL,'done','null',1.79851979049554514889e+09);
INSERT INTO "operations" VALUES('default','req_87f6b8e4754c848f','delete','8a6a460e77f71e14ab95aa4a34b7a7b8f271850647ed7eb845a624d2cadf452a','46393f348baba25c','sbx-12c248ba101ba18e',NULL,'done','null',1.79851979044946718214e+09);
INSERT INTO "operations" VALUES('default','req_8ce8f81ceab06b8938890e20','upload','cc1e335e04e7544e8933e004b49dff8881f6e88352520c1505ce0ebb7a46f5e2','46393f348baba25c','sbx-9f4c30580f5c1c20',NULL,'done','"36ffe40b787637b5d8226518d1102f6dd4cac8ca2cae52a982ff901203982559"',1.79851979049091219905e+09);
INSERT INTO "operations" VALUES('default','req_91918cb5f6e23d9e3924c92a','key create','48ecbd03e0ef693dcff8d363b82a36ce54a953409f29241c13d3f7cd5ab906ea','46393f348baba25c',NULL,NULL,'done','"key_f2fbabd2608f63c4"',1.79851978873239135743e+09);
INSERT INTO "operations" VALUES('default','req_ab7b4791b8030119b915ebbd','key create','55cb5730d935bccef191778b591f2a3dfb9f4ee045bffc51d27d2d8b1346e47c','46393f348baba25c',NULL,NULL,'done','"key_fc1f07ebbc5ad175"',1.79851978874143314359e+09);
INSERT INTO "operations" VALUES('default','req_adf35a18d70e9466396df60d','create','c710d65dfb10026f2865aeab3808b917d1f608c510d9b55ed0e0512da897a249','46393f348baba25c','sbx-9f4c30580f5c1c20',NULL,'done','null',1.79851979047445940974e+09);
INSERT INTO "operations" VALUES('default','req_b25d32cf54597f0609958a49','create','1c845e7e4f0655906990a9cc0b766805c4be9338e8f7ec7a5c277acb46e02108','46393f348baba25c','sbx-c8ee4d09d07b0879',NULL,'done','null',1.79851978921227502817e+09);
INSERT INTO "operations" VALUES('default','req_b3e9f35aacbf7355089335ee','approval denied','cd473ec5c1b8f4e31cec50167af35b56865cab638ee35323bc5b9162e45fef2b','46393f348baba25c',NULL,NULL,'done','null',1.79851978897908878324e+09);
INSERT INTO "operations" VALUES('default','req_b9c4405f75901e8ece41c6d3','upload','058b15a45e9a3cd5f0654b749c090b10bcaa7f47aecdc70829a79443ae65b340','46393f348baba25c','sbx-397bbb3de54f1e5b',NULL,'done','"1b391ef533a26dd8b8588ab37e2b8928165b7db9e5f955c86444eb2aeebf2443"',1.79851978992055034634e+09);
INSERT INTO "operations" VALUES('default','req_be459e55e2cc0454ab92573f','approval approved','a2944c657b52911f12e7c4fe04993b6a505f7751f840a19502765e947d69ab9c','46393f348baba25c',NULL,NULL,'done','null',1.7985197889733936787e+09);
INSERT INTO "operations" VALUES('default','req_c7034ef28ef1689c9d5bdc36','exec','b8e401b21ecc71f62775c8b6f6b0cc3edc0072f6c3cacd437417908e8500ecb1','46393f348baba25c','sbx-dd3e23ec4e3d135d','proc_e007e2ec6ca63c2f','done','null',1.79851978919528198244e+09);
INSERT INTO "operations" VALUES('default','req_d63a8edb8d1ced0bfcca9f03','delete','44a1addd6103e941b73309de21e2bdaf3efe344209b6abad93a6f3c2a48ca4ed','46393f348baba25c','sbx-dd3e23ec4e3d135d',NULL,'done','null',1.79851978920405292505e+09);
INSERT INTO "operations" VALUES('default','req_d9f4fd415ddd0ccec5135cbc','volume create','b52f84f597f84a19474782582d4bdf3f898a7a697df6385d5260526d9badefaa','46393f348baba25c',NULL,NULL,'done','{"name": "cache", "backend": "local", "used_by": [], "created_by": "root", "created_at": "2026-12-29T04:49:49.566742Z", "replayed": false}',1.79851978964662170411e+09);
INSERT INTO "operations" VALUES('default','req_eaee505031de6033763d9a9d','delete','7e5c15c349fca69781c802a59ec24384d64ca48ab061a0f0d835455ae42fdd27','46393f348baba25c','sbx-397bbb3de54f1e5b',NULL,'done','null',1.79851979019300961494e+09);
INSERT INTO "operations" VALUES('default','req_eaf92c056020779a','create','f8ed44bdac42c16cb037521a26ca6a380083e9a341b674fc67148caa4a0468a1','46393f348baba25c','sbx-12c248ba101ba18e',NULL,'done','null',1.7985197904270279407e+09);
INSERT INTO "operations" VALUES('default','req_f52e8438e78dc476a441a54e','create','d7c1ae76b34224bb1ee443956abadc10c7afbc466613645fa5ab6ea604114021','46393f348baba25c','sbx-4ca64fca726b6eac',NULL,'done','null',1.79851979053231453894e+09);
INSERT INTO "operations" VALUES('default','req_f52e8438e78dc476a441a54e:0bcb.1','exec','3684d561f63f3e97351d23ea702658099a4a34f3644f6e343c7094fe681c3c2e','46393f348baba25c','sbx-4ca64fca726b6eac','proc_c8a862688f780797','done','null',1798519790.56278);
INSERT INTO "operations" VALUES('default','req_f52e8438e78dc476a441a54e:0bcb.1:remove','remove','646946da61fb9eaf86c5d7202a3ee665d754812b4626dbd81b06079a00cfdd2b','46393f348baba25c','sbx-4ca64fca726b6eac',NULL,'done','null',1.7985197905591139793e+09);
INSERT INTO "operations" VALUES('default','req_f52e8438e78dc476a441a54e:0bcb.1:write','upload','646946da61fb9eaf86c5d7202a3ee665d754812b4626dbd81b06079a00cfdd2b','46393f348baba25c','sbx-4ca64fca726b6eac',NULL,'done','"155fe117c5689e2deb9efc9873048090c54987772bcdbdbc1e18e92cb7f7aac5"',1.79851979055092954639e+09);
INSERT INTO "operations" VALUES('default','req_f52e8438e78dc476a441a54e:0bcb.2:0','upload','deb8c561265b4be1ebcfd6c4d7629c8024d47a0f7cbe693eeed3c2e4d42fdf64','46393f348baba25c','sbx-4ca64fca726b6eac',NULL,'done','"e64ba879c36f8652e6c2823c195995e469f3671425ecd72c35be7bff5eb8571f"',1.79851979057673144347e+09);
INSERT INTO "operations" VALUES('default','req_f52e8438e78dc476a441a54e:0bcb.3','exec','36565e63853e4530fba4611eb2f32db3e2989f1578b02f222a16ab88f504d8bc','46393f348baba25c','sbx-4ca64fca726b6eac','proc_004cac004cdfd8cd','done','null',1.79851979058673834806e+09);
INSERT INTO "operations" VALUES('default','req_f52e8438e78dc476a441a54e:0bcb.4','exec','5e05ae9df18a697fc36b421727a8312843c55c9d249f88b44e8e1ff92e0d82a3','46393f348baba25c','sbx-4ca64fca726b6eac','proc_e2a2663eec57dc4b','done','null',1.79851979060576820375e+09);
INSERT INTO "operations" VALUES('default','req_f52e8438e78dc476a441a54e:0bcb.5','exec','b918c0dcd01ae20f87cea20defc774c43ca96732e6c757a10139886bc8b61546','46393f348baba25c','sbx-4ca64fca726b6eac','proc_196de9c50eeb8669','done','null',1.79851979062239766124e+09);
INSERT INTO "operations" VALUES('default','req_f52e8438e78dc476a441a54e:0bcb.6','exec','d2451ea91644ccb20dc61f833da0541b2035a71ba00559bb5ea119587dda2e60','46393f348baba25c','sbx-4ca64fca726b6eac','proc_568a51a7e04aa567','done','null',1.79851979064558768275e+09);
INSERT INTO "operations" VALUES('default','req_f52e8438e78dc476a441a54e:0bcb.7','delete','d685677e5b3b39edb7ef933891bcdb7605ac2d5f945d12a425a84e7cdd29110a','46393f348baba25c','sbx-4ca64fca726b6eac',NULL,'done','null',1.79851979067403554921e+09);
INSERT INTO "operations" VALUES('default','req_fa5cb5c1aaf7c40fe035c1e0','delete','1a5bfdb086b75793dd270dbf63aa1a7fcf0f5aa310dba322c814be60db6a568a','46393f348baba25c','sbx-c8ee4d09d07b0879',NULL,'done','null',1.79851978922345089907e+09);
INSERT INTO "operations" VALUES('default','req_fcbf7f294a47c08c4aba9ea2','dataset create','6f5bae0667101c4ccc6bbe6403e5f7b524de2a4c4333ff87174ceb33ea59a006','46393f348baba25c',NULL,NULL,'done','{"name": "sales", "current": {"dataset": "sales", "version": 1, "digest": "sha256:7c9680fa0216a765a810bbddcd135fd28ee34c9d325f5ae49f661cf23a76bf6e", "files": 1, "size": 8, "stored": 142, "created_by": "root", "created_at": "2026-12-29T04:49:49.670225Z", "sandbox_id": null}, "needs_token": false, "writer": null, "store": "folder", "created_at": "2026-12-29T04:49:49.651924Z", "replayed": false}',1.79851978967427730557e+09);
INSERT INTO "operations" VALUES('default','stop-1','stop','f5a6ad4b2fd97e985bacd99386e22a01fe5c2a2f4b73168b9a854a85462ad22a','46393f348baba25c','sbx-cfb391855b5a0396',NULL,'done','null',1.79851978916920447349e+09);
INSERT INTO "operations" VALUES('default','write-1','upload','cc6798eb161146ac98d322532e8cc56ecd947958c4938403e333adae88ade6b9','46393f348baba25c','sbx-cfb391855b5a0396',NULL,'done','"320b8bfe08f803052a3a6e79d6f953892f4f7f1d77965fe74374212866d81502"',1798519789.00807);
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
INSERT INTO "output" VALUES(1,'sbx-cfb391855b5a0396','proc_a7c4c8c10117785a',0,15,X'000700000068C3A96C6C6F0A01080000007761726E696E670A');
INSERT INTO "output" VALUES(2,'sbx-cfb391855b5a0396','proc_9de3237848d54957',0,3,X'0003000000FF00FE');
INSERT INTO "output" VALUES(3,'sbx-cfb391855b5a0396','proc_6779b29048dba7ba',0,512,X'0000020000310A320A330A340A350A360A370A380A390A31300A31310A31320A31330A31340A31350A31360A31370A31380A31390A32300A32310A32320A32330A32340A32350A32360A32370A32380A32390A33300A33310A33320A33330A33340A33350A33360A33370A33380A33390A34300A34310A34320A34330A34340A34350A34360A34370A34380A34390A35300A35310A35320A35330A35340A35350A35360A35370A35380A35390A36300A36310A36320A36330A36340A36350A36360A36370A36380A36390A37300A37310A37320A37330A37340A37350A37360A37370A37380A37390A38300A38310A38320A38330A38340A38350A38360A38370A38380A38390A39300A39310A39320A39330A39340A39350A39360A39370A39380A39390A3130300A3130310A3130320A3130330A3130340A3130350A3130360A3130370A3130380A3130390A3131300A3131310A3131320A3131330A3131340A3131350A3131360A3131370A3131380A3131390A3132300A3132310A3132320A3132330A3132340A3132350A3132360A3132370A3132380A3132390A3133300A3133310A3133320A3133330A3133340A3133350A3133360A3133370A3133380A3133390A3134300A3134310A3134320A3134330A3134340A3134350A3134360A3134370A3134380A3134390A3135300A3135310A3135320A3135330A3135340A3135350A');
INSERT INTO "output" VALUES(4,'sbx-cfb391855b5a0396','proc_6779b29048dba7ba',13381,13893,X'00BB010000380A323839390A323930300A323930310A323930320A323930330A323930340A323930350A323930360A323930370A323930380A323930390A323931300A323931310A323931320A323931330A323931340A323931350A323931360A323931370A323931380A323931390A323932300A323932310A323932320A323932330A323932340A323932350A323932360A323932370A323932380A323932390A323933300A323933310A323933320A323933330A323933340A323933350A323933360A323933370A323933380A323933390A323934300A323934310A323934320A323934330A323934340A323934350A323934360A323934370A323934380A323934390A323935300A323935310A323935320A323935330A323935340A323935350A323935360A323935370A323935380A323935390A323936300A323936310A323936320A323936330A323936340A323936350A323936360A323936370A323936380A323936390A323937300A323937310A323937320A323937330A323937340A323937350A323937360A323937370A323937380A323937390A323938300A323938310A323938320A323938330A323938340A323938350A323938360A3200450000003938370A323938380A323938390A323939300A323939310A323939320A323939330A323939340A323939350A323939360A323939370A323939380A323939390A333030300A');
INSERT INTO "output" VALUES(5,'sbx-dd3e23ec4e3d135d','proc_e007e2ec6ca63c2f',0,8,X'0008000000676F6F646279650A');
INSERT INTO "output" VALUES(6,'sbx-4ca64fca726b6eac','proc_c8a862688f780797',0,17,X'0011000000616436343863646530643638326331630A');
INSERT INTO "output" VALUES(7,'sbx-4ca64fca726b6eac','proc_004cac004cdfd8cd',0,10,X'000A000000616E6E6F756E6365640A');
INSERT INTO "output" VALUES(8,'sbx-bfa33beb5d7b73d3','proc_9a0e015d438db3d3',0,17,X'0011000000353931386135306161343466623835340A');
INSERT INTO "output" VALUES(9,'sbx-bfa33beb5d7b73d3','proc_87179c43dc96deea',0,10,X'000A000000616E6E6F756E6365640A');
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
INSERT INTO "processes" VALUES(1,'proc_a7c4c8c10117785a','sbx-cfb391855b5a0396','default',NULL,'32be6f2ff489545d3b172b01d0c9ead4','exec-1','"echo once >> count; echo $GREETING; echo warning >&2; exit 3"','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 3, "stdout_size": 7, "stderr_size": 8}',1.79851978901852822302e+09,1798519789.023,18442);
INSERT INTO "processes" VALUES(2,'proc_9de3237848d54957','sbx-cfb391855b5a0396','default',NULL,'32be6f2ff489545d3b172b01d0c9ead4','req_266417fa37fed8df023e0177','"printf ''\\377\\000\\376''"','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 3, "stderr_size": 0}',1.79851978903176784518e+09,1798519789.036,18444);
INSERT INTO "processes" VALUES(3,'proc_6779b29048dba7ba','sbx-cfb391855b5a0396','default',NULL,'32be6f2ff489545d3b172b01d0c9ead4','req_39d4d0d29b16e6bc0d16c11b','"seq 3000"','0:0','[]',0,NULL,1024,'exited',1,'{"known": true, "exit_code": 0, "truncated": true, "stdout_size": 13893, "stderr_size": 0}',1.79851978903965950009e+09,1798519789.044,18446);
INSERT INTO "processes" VALUES(4,'proc_a7d4c8532f3d75b3','sbx-cfb391855b5a0396','default',NULL,'32be6f2ff489545d3b172b01d0c9ead4','req_595e7fe02600334285dae90f','"kill -TERM $$"','0:0','[]',0,NULL,16777216,'signalled',1,'{"known": true, "message": "the command was ended by signal 15", "signal": 15, "stdout_size": 0, "stderr_size": 0}',1.79851978905034804345e+09,1798519789.053,18448);
INSERT INTO "processes" VALUES(5,'proc_50a7609173707c2c','sbx-cfb391855b5a0396','default',NULL,'32be6f2ff489545d3b172b01d0c9ead4','req_38fa1ca10da9863c5dd43e0a','["sleep", "60"]','0:0','[]',0,0.1,16777216,'timed_out',1,'{"known": true, "message": "the command was killed at its timeout of 0.1s", "signal": 9, "stdout_size": 0, "stderr_size": 0}',1.79851978905646920203e+09,1798519789.163,18450);
INSERT INTO "processes" VALUES(6,'proc_e007e2ec6ca63c2f','sbx-dd3e23ec4e3d135d','default','nightly','b441eb43193bef168528adf85ebef859','req_c7034ef28ef1689c9d5bdc36','["echo", "goodbye"]','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 8, "stderr_size": 0}',1.79851978919512748723e+09,1798519789.198,18455);
INSERT INTO "processes" VALUES(7,'proc_c8a862688f780797','sbx-4ca64fca726b6eac','default','t','5633ffc66743248cb8daf71ae4f78288','req_f52e8438e78dc476a441a54e:0bcb.1','["echo", "ad648cde0d682c1c"]','0','[]',0,60.0,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 17, "stderr_size": 0}',1.79851979056259250635e+09,1798519790.566,6);
INSERT INTO "processes" VALUES(8,'proc_004cac004cdfd8cd','sbx-4ca64fca726b6eac','default','t','5633ffc66743248cb8daf71ae4f78288','req_f52e8438e78dc476a441a54e:0bcb.3','"echo announced"','0','[]',0,539.941,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 10, "stderr_size": 0}',1.79851979058652353292e+09,1798519790.591,9);
INSERT INTO "processes" VALUES(9,'proc_e2a2663eec57dc4b','sbx-4ca64fca726b6eac','default','t','5633ffc66743248cb8daf71ae4f78288','req_f52e8438e78dc476a441a54e:0bcb.4','"cat in > out"','0','[]',0,539.92,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79851979060549378394e+09,1798519790.612,11);
INSERT INTO "processes" VALUES(10,'proc_196de9c50eeb8669','sbx-4ca64fca726b6eac','default','t','5633ffc66743248cb8daf71ae4f78288','req_f52e8438e78dc476a441a54e:0bcb.5','"echo finished >> out"','0','[]',0,539.903,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79851979062220573421e+09,1798519790.626,14);
INSERT INTO "processes" VALUES(11,'proc_568a51a7e04aa567','sbx-4ca64fca726b6eac','default','t','5633ffc66743248cb8daf71ae4f78288','req_f52e8438e78dc476a441a54e:0bcb.6','"test -s out"','0','[]',0,594.88,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79851979064535045628e+09,1798519790.648,18);
INSERT INTO "processes" VALUES(12,'proc_9a0e015d438db3d3','sbx-bfa33beb5d7b73d3','default','t','799834f634b10f7fbe495077a20d21df','req_30a14cf22cf6a06cae034281:67aa.1','["echo", "5918a50aa44fb854"]','0','[]',0,60.0,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 17, "stderr_size": 0}',1.79851979073541831969e+09,1798519790.739,6);
INSERT INTO "processes" VALUES(13,'proc_87179c43dc96deea','sbx-bfa33beb5d7b73d3','default','t','799834f634b10f7fbe495077a20d21df','req_30a14cf22cf6a06cae034281:67aa.3','"echo announced"','0','[]',0,539.95,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 10, "stderr_size": 0}',1.79851979075375390058e+09,1798519790.757,9);
INSERT INTO "processes" VALUES(14,'proc_b253b29b380dfc5e','sbx-bfa33beb5d7b73d3','default','t','799834f634b10f7fbe495077a20d21df','req_30a14cf22cf6a06cae034281:67aa.4','"cat in > out"','0','[]',0,539.939,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79851979076976060869e+09,1798519790.775,11);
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
INSERT INTO "sandboxes" VALUES(1,'sbx-cfb391855b5a0396','default','root','kept','kept',NULL,'create-1','{"isolation": "none", "network": "open", "name": "kept", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"GREETING": "h\u00e9llo"}, "labels": {"team": "evals"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "kept", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"GREETING": "h\u00e9llo"}, "labels": {"team": "evals"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798519788.9818335}',NULL,'[]','answered',NULL,'stopped','not_started','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-cfb391855b5a0396"}, "expires_at": 1798520688.991, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-cfb391855b5a0396/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-cfb391855b5a0396/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-cfb391855b5a0396/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.79851978898406147954e+09,1798519788.991,NULL,'null',NULL,1.77391290664672851562e-01,8.99822608709335327106e+02,1.79912458917768263823e+09,NULL,NULL,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000177000"}}',NULL,NULL,'default',0,NULL,NULL,NULL,NULL,'3.60','USD',NULL,'46393f348baba25c',1,'45f3eefaeb0b579f',0);
INSERT INTO "sandboxes" VALUES(2,'sbx-dd3e23ec4e3d135d','default','root','deleted',NULL,'nightly','req_7d42753917796a443a80e989','{"isolation": "none", "network": "open", "name": "deleted", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "task_id": "nightly", "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "deleted", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "task_id": "nightly", "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798519789.186382}',NULL,'[]','answered',NULL,'deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-dd3e23ec4e3d135d"}, "expires_at": 1798520689.191, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-dd3e23ec4e3d135d/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-dd3e23ec4e3d135d/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-dd3e23ec4e3d135d/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.79851978918756151204e+09,1798519789.191,1798520689.191,'null',NULL,1.1635303497314453125e-02,NULL,NULL,NULL,1.7985197892026352882e+09,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000012000"}}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'3.60','USD',1.79912458920263528816e+09,'46393f348baba25c',1,'45f3eefaeb0b579f',0);
INSERT INTO "sandboxes" VALUES(3,'sbx-c8ee4d09d07b0879','default','root','cancelled',NULL,NULL,'req_b25d32cf54597f0609958a49','{"isolation": "none", "network": "open", "name": "cancelled", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "cancelled", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798519789.2107685}',NULL,'[]','answered',NULL,'cancelled','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-c8ee4d09d07b0879"}, "expires_at": 1798520689.215, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-c8ee4d09d07b0879/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-c8ee4d09d07b0879/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-c8ee4d09d07b0879/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.798519789211827755e+09,1798519789.215,1798520689.215,'null',NULL,7.7507495880126953125e-03,NULL,NULL,NULL,1.79851978922275066372e+09,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000008000"}}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'3.60','USD',1.7991245892227506638e+09,'46393f348baba25c',1,'45f3eefaeb0b579f',0);
INSERT INTO "sandboxes" VALUES(4,'sbx-397bbb3de54f1e5b','default','root',NULL,NULL,NULL,'req_1cf7313a6787976753dc995a','{"image": "tiny:1", "deny": [], "datasets": [{"name": "sales", "path": "/data", "mode": "write", "version": "current"}], "volumes": [{"name": "cache", "path": "/cache", "mode": "write"}], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"image": "tiny:1", "isolation": "container", "network": "none", "deny": [], "datasets": [{"name": "sales", "path": "/data", "mode": "write", "version": "current"}], "volumes": [{"name": "cache", "path": "/cache", "mode": "write"}], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798519789.7889056}',NULL,'[]','answered','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-397bbb3de54f1e5b", "ids": "private", "on_base": false}, "expires_at": 1798520689.908, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "host": "@machine@", "own_image": null, "other_users": true}',1.79851978978920888901e+09,1798519789.908,1798520689.908,'null',NULL,2.83695936203002929687e-01,NULL,NULL,NULL,1.79851979019169592858e+09,'{"admin": true, "supplies": {"backend": "local", "mounts": [{"kind": "dataset", "name": "sales", "source_id": "ds_ef9dcdf31ff7bafe", "path": "/data", "mode": "write", "version": 1, "work": "open"}, {"kind": "volume", "name": "cache", "source_id": "vol_12bf4d0c79e667a0", "path": "/cache", "mode": "write"}], "recovery": 86400.0}}','[{"kind": "dataset", "name": "sales", "source_id": "ds_ef9dcdf31ff7bafe", "path": "/data", "mode": "write", "version": 1, "work": "committed", "pending": null, "recover_until": null, "produced_version": 2, "problem": null}, {"kind": "volume", "name": "cache", "source_id": "vol_12bf4d0c79e667a0", "path": "/cache", "mode": "write", "version": null, "work": null, "pending": null, "recover_until": null, "produced_version": null, "problem": null}]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79912459019169592854e+09,'46393f348baba25c',1,'45f3eefaeb0b579f',0);
INSERT INTO "sandboxes" VALUES(5,'sbx-12c248ba101ba18e','default','root',NULL,NULL,NULL,'req_eaf92c056020779a','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"FROM": "template"}, "labels": {"sandyard.template": "req_1c9d473a7d54c20ae1452752"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"FROM": "template"}, "labels": {"sandyard.template": "req_1c9d473a7d54c20ae1452752"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798519790.4257488}',NULL,'[]','answered','sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1','succeeded','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-12c248ba101ba18e", "ids": "private", "on_base": false}, "expires_at": 1798520690.434, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1", "host": "@machine@", "own_image": null, "other_users": true}',1.79851979042614316941e+09,1798519790.434,1798520690.434,'null',NULL,0.014312744140625,NULL,NULL,NULL,1.79851979044831275945e+09,'{"admin": true, "supplies": {"image_digest": "sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1", "origin": "tiny:1", "arch": "x86_64", "serves": "template"}}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.7991245904483127594e+09,'46393f348baba25c',1,'45f3eefaeb0b579f',0);
INSERT INTO "sandboxes" VALUES(6,'sbx-9f4c30580f5c1c20','default','root','shelved','shelved',NULL,'req_adf35a18d70e9466396df60d','{"image": "tiny:1", "name": "shelved", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"image": "tiny:1", "isolation": "container", "network": "none", "name": "shelved", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798519790.4716427}',NULL,'[]','answered','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','stopped','not_started','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-9f4c30580f5c1c20", "ids": "private", "on_base": false}, "expires_at": 1798520690.484, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "host": "@machine@", "own_image": null, "other_users": true}',1.79851979047322273249e+09,1798519790.484,NULL,'null',NULL,1.12285614013671875e-02,8.99988771438598632833e+02,1.79912459050289392473e+09,NULL,NULL,'{"admin": true}','[]','{}',NULL,NULL,'default',0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'46393f348baba25c',1,'45f3eefaeb0b579f',0);
INSERT INTO "sandboxes" VALUES(7,'sbx-4ca64fca726b6eac','default','root',NULL,NULL,'t','req_f52e8438e78dc476a441a54e','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "0bcbf776e1cad7fb"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "0bcbf776e1cad7fb"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": null, "pool": null, "at": 1798519790.5311048}',NULL,'[]','answered',NULL,'succeeded','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-4ca64fca726b6eac", "ids": "private", "on_base": true}, "expires_at": 1798520390.541, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"PATH": "/opt/sandyard/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}, "user": "0", "workdir": "/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": true}',1.79851979053153634069e+09,1798519790.541,1798520390.541,'null',NULL,1.32045507431030273437e-01,NULL,NULL,NULL,1.79851979067304539681e+09,'{"admin": true}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79912459067304539685e+09,'46393f348baba25c',1,'45f3eefaeb0b579f',0);
INSERT INTO "sandboxes" VALUES(8,'sbx-bfa33beb5d7b73d3','default','root',NULL,NULL,'t','req_30a14cf22cf6a06cae034281','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "67aa5e2182c9afe4"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "67aa5e2182c9afe4"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": null, "pool": null, "at": 1798519790.7062805}',NULL,'[]','answered',NULL,'deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-bfa33beb5d7b73d3", "ids": "private", "on_base": true}, "expires_at": 1798520390.716, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"PATH": "/opt/sandyard/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}, "user": "0", "workdir": "/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": true}',1.79851979070676541326e+09,1798519790.716,1798520390.716,'null',NULL,6.80105686187744140625e-02,NULL,NULL,NULL,1.79851979078401064873e+09,'{"admin": true}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79912459078401064868e+09,'46393f348baba25c',1,'45f3eefaeb0b579f',0);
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
INSERT INTO "secrets" VALUES('default','PASSWORD',0.0,X'B18A7FBAF641FDAB373A92C26E1150FFA348F7175D567911C97184634F2167ED8F9781BDA5F0E798FAA68ED6',NULL,NULL,'root',1.79851978880196213721e+09);
INSERT INTO "secrets" VALUES('default','BROKERED',0.0,X'11E5C131F2B3E889A250974C14E512EDAD4A592C8FE7A2D3258F7AB670DDED8890CA79A0CB45E4C3BD7D3D40','api.example.invalid','Authorization: Bearer {}','root',1.79851978881190752981e+09);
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
INSERT INTO "settings" VALUES('mark','46393f348baba25c');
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
INSERT INTO "snapshots" VALUES('snap_a7d5d15514809be9','default','prepared','sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1','{"snapshot_id": "snap_a7d5d15514809be9", "name": "prepared", "sandbox_id": "sbx-397bbb3de54f1e5b", "size": 7680, "arch": "x86_64", "only_on": null, "created_by": "root", "created_at": "2026-12-29T04:49:50.179682Z", "replayed": false}','{}','tiny:1',0,'46393f348baba25c');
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
INSERT INTO "tallies" VALUES('default',20816,'',5.09293317794799804687e-01,'0');
INSERT INTO "tallies" VALUES('default',20816,'USD',0.19677734375,'0.000197000');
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
INSERT INTO "templates" VALUES('default','ready',1,'ready','{"name": "ready", "revision": 1, "status": "ready", "image": null, "snapshot": "snap_a7d5d15514809be9", "image_digest": "sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1", "defaults": {"env": ["FROM"]}, "backend": "local", "applied": {}, "uncertain": [], "error": null, "log": ["pinned sha256:9e9d16069e32d708b0eb9946461f176208a2124eb2dd2773a24c53e8f667d4a1", "started on local, as sbx-12c248ba101ba18e"], "created_by": "root", "created_at": "2026-12-29T04:49:50.419733Z", "replayed": false}','{"env": {"FROM": "template"}}','tiny:1','46393f348baba25c');
CREATE TABLE uses (
	"key" VARCHAR NOT NULL, 
	sandbox_id VARCHAR NOT NULL, 
	writes VARCHAR, 
	unsettled BOOLEAN NOT NULL, 
	PRIMARY KEY ("key", sandbox_id), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE, 
	UNIQUE (writes)
);
INSERT INTO "uses" VALUES('vol_12bf4d0c79e667a0','sbx-397bbb3de54f1e5b',NULL,0);
INSERT INTO "uses" VALUES('ds_ef9dcdf31ff7bafe/1','sbx-397bbb3de54f1e5b',NULL,0);
INSERT INTO "uses" VALUES('helpers','sbx-12c248ba101ba18e',NULL,0);
CREATE TABLE versions (
	dataset_id VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	listing JSON NOT NULL, 
	info JSON NOT NULL, 
	PRIMARY KEY (dataset_id, number), 
	FOREIGN KEY(dataset_id) REFERENCES datasets (id) ON DELETE CASCADE
);
INSERT INTO "versions" VALUES('ds_ef9dcdf31ff7bafe',1,'["42a914ecfb0dea795f991a7599e61789c2e9aae6428300e8cc527b71f1517d81"]','{"dataset": "sales", "version": 1, "digest": "sha256:7c9680fa0216a765a810bbddcd135fd28ee34c9d325f5ae49f661cf23a76bf6e", "files": 1, "size": 8, "stored": 142, "created_by": "root", "created_at": "2026-12-29T04:49:49.670225Z", "sandbox_id": null}');
INSERT INTO "versions" VALUES('ds_ef9dcdf31ff7bafe',2,'["f257d8bd4c3fb378f026d85e7cc6d9f1cf8bb89ebdc0ca617592033d11235526"]','{"dataset": "sales", "version": 2, "digest": "sha256:4de23b1ad5b83edf8ce483b248d63110843a6824a70054757953fcd7bdaf23ea", "files": 2, "size": 16, "stored": 250, "created_by": "root", "created_at": "2026-12-29T04:49:50.295421Z", "sandbox_id": "sbx-397bbb3de54f1e5b"}');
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
INSERT INTO "volumes" VALUES('vol_12bf4d0c79e667a0','default','cache','local','46393f348baba25c','root',1.79851978956674170492e+09);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant, serial);
CREATE INDEX sandboxes_by_held_for ON sandboxes (held_for, serial);
CREATE INDEX sandboxes_by_task ON sandboxes (tenant, task_id);
CREATE INDEX sandboxes_held ON sandboxes (held_for, rate, unit, id, slots, cpus, memory, disk, reserved);
CREATE INDEX sandboxes_by_cleanup ON sandboxes (cleanup, ended_at);
CREATE INDEX sandboxes_by_bill_at ON sandboxes (bill_at);
CREATE INDEX sandboxes_by_forget_at ON sandboxes (forget_at);
CREATE INDEX sandboxes_by_backend ON sandboxes (backend);
CREATE UNIQUE INDEX sandboxes_by_live_name ON sandboxes (tenant, live_name);
CREATE INDEX sandboxes_by_name ON sandboxes (tenant, name);
CREATE INDEX keys_by_tenant ON keys (tenant);
CREATE INDEX keys_by_sandbox ON keys (sandbox_id);
CREATE INDEX approvals_by_expiry ON approvals (expires_at);
CREATE INDEX approvals_by_status ON approvals (tenant, status);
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
CREATE INDEX intervals_by_sandbox ON intervals (sandbox_id);
CREATE INDEX intervals_by_tenant ON intervals (tenant, serial);
CREATE INDEX uses_unsettled ON uses (unsettled);
CREATE INDEX uses_by_sandbox ON uses (sandbox_id);
COMMIT;
