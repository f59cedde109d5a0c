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
INSERT INTO "approvals" VALUES(1,'apr_255d75d07538e2eaa6aa0d2c','default','root','approved','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','approved',1.79827861089552497862e+09,1.79836501117465257645e+09,'root','this once');
INSERT INTO "approvals" VALUES(2,'apr_ba9ba735569a22248808d10b','default','root','denied','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','denied',1.79827861100526380537e+09,1.79836501120936346053e+09,'root','too long');
INSERT INTO "approvals" VALUES(3,'apr_730b855ee09694bd5dacd43d','default','root','waiting','create',NULL,NULL,'{"isolation": "none", "network": "open", "ttl": 10800.0, "backend": "plain", "price": "3.60 USD an hour", "max_cost": "10.8 USD"}','["policy.unless_approved.max_ttl"]','it would be up for 3h in all, and the most is 2h','pending',1.79827861104655933378e+09,1.79836501104655933384e+09,NULL,NULL);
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
INSERT INTO "datasets" VALUES('ds_45d007a60447ce44','default','sales',NULL,'{}',2,0,'861e315bd5f862b1',1.79827861517340016365e+09);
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
INSERT INTO "events" VALUES(1,NULL,'default','root',NULL,1.79827861090492129329e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_255d75d07538e2eaa6aa0d2c`, repeat it with request ID approved','approved','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(2,NULL,'default','root',NULL,1.79827861101331472389e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_ba9ba735569a22248808d10b`, repeat it with request ID denied','denied','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(3,NULL,'default','root',NULL,1.79827861105543637277e+09,'admission',NULL,NULL,NULL,'create: this needs an admin''s approval, by the rule policy.unless_approved.max_ttl: it would be up for 3h in all, and the most is 2h; after `sandyard approval approve apr_730b855ee09694bd5dacd43d`, repeat it with request ID waiting','waiting','approval_required','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(4,NULL,'default','root',NULL,1.79827861118309021001e+09,'admission',NULL,NULL,NULL,'create: root approved apr_255d75d07538e2eaa6aa0d2c (this once)','approved','approval_granted','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(5,NULL,'default','root',NULL,1.79827861121882033351e+09,'admission',NULL,NULL,NULL,'create: root denied apr_ba9ba735569a22248808d10b (too long)','denied','approval_denied','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(6,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861127693891529e+09,'state','requested','not_started',NULL,'requested by root','create-1','allowed','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(7,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861129630160331e+09,'state','provisioning','not_started',NULL,'given to backend plain','create-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(8,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861137581300737e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:05:11+00:00','create-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(9,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861156866335872e+09,'command_started','running','not_started',NULL,'','exec-1',NULL,NULL,'proc_d7417594579b3572');
INSERT INTO "events" VALUES(10,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861162185621262e+09,'command_ended','running','not_started',NULL,'','exec-1',NULL,NULL,'proc_d7417594579b3572');
INSERT INTO "events" VALUES(11,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861167781257629e+09,'command_started','running','not_started',NULL,'','req_8817a1bd4277d10d20b6b70a',NULL,NULL,'proc_126106c462ad76d4');
INSERT INTO "events" VALUES(12,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861172228217127e+09,'command_ended','running','not_started',NULL,'','req_8817a1bd4277d10d20b6b70a',NULL,NULL,'proc_126106c462ad76d4');
INSERT INTO "events" VALUES(13,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861175424623492e+09,'command_started','running','not_started',NULL,'','req_f751f0a709429e50189f607c',NULL,NULL,'proc_fbcb74171e020289');
INSERT INTO "events" VALUES(14,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.7982786117795727253e+09,'command_ended','running','not_started',NULL,'','req_f751f0a709429e50189f607c',NULL,NULL,'proc_fbcb74171e020289');
INSERT INTO "events" VALUES(15,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861180626511579e+09,'command_started','running','not_started',NULL,'','req_6413901a00b11fc2c702e914',NULL,NULL,'proc_ea5def73e4dfef25');
INSERT INTO "events" VALUES(16,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861184522914883e+09,'command_ended','running','not_started',NULL,'','req_6413901a00b11fc2c702e914',NULL,NULL,'proc_ea5def73e4dfef25');
INSERT INTO "events" VALUES(17,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861187492465976e+09,'command_started','running','not_started',NULL,'','req_d761067d5e7fa275ef68ca17',NULL,NULL,'proc_9336f16ac2b7e760');
INSERT INTO "events" VALUES(18,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861200520515436e+09,'command_ended','running','not_started',NULL,'','req_d761067d5e7fa275ef68ca17',NULL,NULL,'proc_9336f16ac2b7e760');
INSERT INTO "events" VALUES(19,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.79827861204108810418e+09,'pending','ready','not_started',NULL,'to stop: asked by root','stop-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(20,'sbx-4cb137b9c2e0bbc9','default',NULL,NULL,1.7982786121864683628e+09,'state','stopped','not_started',NULL,'stopped; its files are kept until 2027-01-02T09:50:12+00:00','stop-1',NULL,NULL,NULL);
INSERT INTO "events" VALUES(21,'sbx-818a38356982b8b0','default',NULL,NULL,1.7982786122243607044e+09,'state','requested','not_started',NULL,'requested by root','req_c69e0cfa90a6058e4c97a0ac','allowed','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(22,'sbx-818a38356982b8b0','default',NULL,NULL,1.79827861222504878043e+09,'state','provisioning','not_started',NULL,'given to backend plain','req_c69e0cfa90a6058e4c97a0ac',NULL,NULL,NULL);
INSERT INTO "events" VALUES(23,'sbx-818a38356982b8b0','default',NULL,NULL,1.79827861226815438272e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:05:12+00:00','req_c69e0cfa90a6058e4c97a0ac',NULL,NULL,NULL);
INSERT INTO "events" VALUES(24,'sbx-818a38356982b8b0','default',NULL,NULL,1.79827861229033017162e+09,'command_started','running','not_started',NULL,'','req_95e24e00d418bd94ce409d4a',NULL,NULL,'proc_5851817963f5f6cb');
INSERT INTO "events" VALUES(25,'sbx-818a38356982b8b0','default',NULL,NULL,1.79827861230613207819e+09,'command_ended','running','not_started',NULL,'','req_95e24e00d418bd94ce409d4a',NULL,NULL,'proc_5851817963f5f6cb');
INSERT INTO "events" VALUES(26,'sbx-818a38356982b8b0','default',NULL,NULL,1.79827861237704634666e+09,'state','deleted','pending',NULL,'ended by root','req_7f9583163c4056fecd0558b8',NULL,NULL,NULL);
INSERT INTO "events" VALUES(27,'sbx-818a38356982b8b0','default',NULL,NULL,1.79827861243173074724e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(28,'sbx-4e2aeeae2ab871d9','default',NULL,NULL,1.79827861247474431998e+09,'state','requested','not_started',NULL,'requested by root','req_4b089177fc546efb8504677f','allowed','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(29,'sbx-4e2aeeae2ab871d9','default',NULL,NULL,1.79827861247562575345e+09,'state','provisioning','not_started',NULL,'given to backend plain','req_4b089177fc546efb8504677f',NULL,NULL,NULL);
INSERT INTO "events" VALUES(30,'sbx-4e2aeeae2ab871d9','default',NULL,NULL,1.7982786125164818764e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:05:12+00:00','req_4b089177fc546efb8504677f',NULL,NULL,NULL);
INSERT INTO "events" VALUES(31,'sbx-4e2aeeae2ab871d9','default',NULL,NULL,1.79827861256677269934e+09,'state','cancelled','pending',NULL,'ended by root','req_7e61be643dad8814677bcc61',NULL,NULL,NULL);
INSERT INTO "events" VALUES(32,'sbx-4e2aeeae2ab871d9','default',NULL,NULL,1.7982786126118450164e+09,'cleanup','cancelled','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(33,'sbx-0635aee897a95ef4','default',NULL,NULL,1.79827861580742859835e+09,'state','requested','not_started',NULL,'requested by root','req_dc352498675f01c51acf9ad6','allowed','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(34,'sbx-0635aee897a95ef4','default',NULL,NULL,1.79827861582817888257e+09,'state','provisioning','not_started',NULL,'given to backend local','req_dc352498675f01c51acf9ad6',NULL,NULL,NULL);
INSERT INTO "events" VALUES(35,'sbx-0635aee897a95ef4','default',NULL,NULL,1.79827861630622625353e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:05:16+00:00','req_dc352498675f01c51acf9ad6',NULL,NULL,NULL);
INSERT INTO "events" VALUES(36,'sbx-0635aee897a95ef4','default',NULL,NULL,1.79827861815120458597e+09,'dataset','ready','not_started',NULL,'the work in dataset sales is committing',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(37,'sbx-0635aee897a95ef4','default',NULL,NULL,1798278618.16087,'state','deleted','pending',NULL,'ended by root','req_1f6563203fa3d475eceec3f2',NULL,NULL,NULL);
INSERT INTO "events" VALUES(38,'sbx-0635aee897a95ef4','default',NULL,NULL,1.79827861827596354477e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(39,'sbx-0635aee897a95ef4','default',NULL,NULL,1.79827861889745116235e+09,'dataset','deleted','confirmed',NULL,'the work in dataset sales is committed as version 2',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(40,'sbx-efcda11566a44db9','default',NULL,NULL,1.79827861955505132677e+09,'state','requested','not_started',NULL,'requested by root','req_18fe11fe81d27c3b','allowed','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(41,'sbx-efcda11566a44db9','default',NULL,NULL,1.7982786195556602478e+09,'state','provisioning','not_started',NULL,'given to backend local','req_18fe11fe81d27c3b',NULL,NULL,NULL);
INSERT INTO "events" VALUES(42,'sbx-efcda11566a44db9','default',NULL,NULL,1.79827861960267972943e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:05:19+00:00','req_18fe11fe81d27c3b',NULL,NULL,NULL);
INSERT INTO "events" VALUES(43,'sbx-efcda11566a44db9','default',NULL,NULL,1.79827861964909768103e+09,'state','succeeded','pending',NULL,'ended by root','req_07e5b5e89991feaa',NULL,NULL,NULL);
INSERT INTO "events" VALUES(44,'sbx-efcda11566a44db9','default',NULL,NULL,1.79827861968999457359e+09,'cleanup','succeeded','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(45,'sbx-0b6d789e451a8026','default',NULL,NULL,1.79827861976344275472e+09,'state','requested','not_started',NULL,'requested by root','req_2aa6ce5682739b7ce846efcf','allowed','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(46,'sbx-0b6d789e451a8026','default',NULL,NULL,1.79827861976403760905e+09,'state','provisioning','not_started',NULL,'given to backend local','req_2aa6ce5682739b7ce846efcf',NULL,NULL,NULL);
INSERT INTO "events" VALUES(47,'sbx-0b6d789e451a8026','default',NULL,NULL,1.79827861981210899346e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:05:19+00:00','req_2aa6ce5682739b7ce846efcf',NULL,NULL,NULL);
INSERT INTO "events" VALUES(48,'sbx-0b6d789e451a8026','default',NULL,NULL,1.79827861986354255673e+09,'pending','ready','not_started',NULL,'to stop: asked by root','req_68e59f1f623dc191f9fb8045',NULL,NULL,NULL);
INSERT INTO "events" VALUES(49,'sbx-0b6d789e451a8026','default',NULL,NULL,1.7982786199370751381e+09,'state','stopped','not_started',NULL,'stopped; its files are kept until 2027-01-02T09:50:19+00:00','req_68e59f1f623dc191f9fb8045',NULL,NULL,NULL);
INSERT INTO "events" VALUES(50,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862032653903959e+09,'state','requested','not_started',NULL,'requested by root','req_e2cace3010dc6a758ba0d22a','allowed','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(51,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862032720899587e+09,'state','provisioning','not_started',NULL,'given to backend local','req_e2cace3010dc6a758ba0d22a',NULL,NULL,NULL);
INSERT INTO "events" VALUES(52,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862040845274922e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:00:20+00:00','req_e2cace3010dc6a758ba0d22a',NULL,NULL,NULL);
INSERT INTO "events" VALUES(53,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862058054447173e+09,'command_started','running','not_started',NULL,'','req_e2cace3010dc6a758ba0d22a:2bec.1',NULL,NULL,'proc_0b0cbbbe0132e1da');
INSERT INTO "events" VALUES(54,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862059952783583e+09,'command_ended','running','not_started',NULL,'','req_e2cace3010dc6a758ba0d22a:2bec.1',NULL,NULL,'proc_0b0cbbbe0132e1da');
INSERT INTO "events" VALUES(55,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862079428434376e+09,'command_started','running','not_started',NULL,'','req_e2cace3010dc6a758ba0d22a:2bec.3',NULL,NULL,'proc_217776afaa4d0df1');
INSERT INTO "events" VALUES(56,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862082278013226e+09,'command_ended','running','not_started',NULL,'','req_e2cace3010dc6a758ba0d22a:2bec.3',NULL,NULL,'proc_217776afaa4d0df1');
INSERT INTO "events" VALUES(57,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862092657065392e+09,'command_started','running','not_started',NULL,'','req_e2cace3010dc6a758ba0d22a:2bec.4',NULL,NULL,'proc_89d0b5f201d4eb06');
INSERT INTO "events" VALUES(58,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862095887446407e+09,'command_ended','running','not_started',NULL,'','req_e2cace3010dc6a758ba0d22a:2bec.4',NULL,NULL,'proc_89d0b5f201d4eb06');
INSERT INTO "events" VALUES(59,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862099524450299e+09,'command_started','running','not_started',NULL,'','req_e2cace3010dc6a758ba0d22a:2bec.5',NULL,NULL,'proc_b199c22d6d883700');
INSERT INTO "events" VALUES(60,'sbx-29e67a1b671b835d','default',NULL,NULL,1.7982786210421173572e+09,'command_ended','running','not_started',NULL,'','req_e2cace3010dc6a758ba0d22a:2bec.5',NULL,NULL,'proc_b199c22d6d883700');
INSERT INTO "events" VALUES(61,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862124091744427e+09,'command_started','running','not_started',NULL,'','req_e2cace3010dc6a758ba0d22a:2bec.6',NULL,NULL,'proc_c11302bcea8c4a12');
INSERT INTO "events" VALUES(62,'sbx-29e67a1b671b835d','default',NULL,NULL,1798278621.26711,'command_ended','running','not_started',NULL,'','req_e2cace3010dc6a758ba0d22a:2bec.6',NULL,NULL,'proc_c11302bcea8c4a12');
INSERT INTO "events" VALUES(63,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862152149605748e+09,'state','succeeded','pending',NULL,'ended by root','req_e2cace3010dc6a758ba0d22a:2bec.7',NULL,NULL,NULL);
INSERT INTO "events" VALUES(64,'sbx-29e67a1b671b835d','default',NULL,NULL,1.79827862159513187411e+09,'cleanup','succeeded','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
INSERT INTO "events" VALUES(65,'sbx-38dae763f4c04059','default',NULL,NULL,1.79827862172828292853e+09,'state','requested','not_started',NULL,'requested by root','req_e31d505f6c66357315c443b9','allowed','policy.unless_approved.max_ttl',NULL);
INSERT INTO "events" VALUES(66,'sbx-38dae763f4c04059','default',NULL,NULL,1.79827862172907710072e+09,'state','provisioning','not_started',NULL,'given to backend local','req_e31d505f6c66357315c443b9',NULL,NULL,NULL);
INSERT INTO "events" VALUES(67,'sbx-38dae763f4c04059','default',NULL,NULL,1.7982786218077828884e+09,'state','ready','not_started',NULL,'ready until 2026-12-26T10:00:21+00:00','req_e31d505f6c66357315c443b9',NULL,NULL,NULL);
INSERT INTO "events" VALUES(68,'sbx-38dae763f4c04059','default',NULL,NULL,1.79827862193431162836e+09,'command_started','running','not_started',NULL,'','req_e31d505f6c66357315c443b9:380b.1',NULL,NULL,'proc_5a30bcfef8eaf6aa');
INSERT INTO "events" VALUES(69,'sbx-38dae763f4c04059','default',NULL,NULL,1.79827862196412253384e+09,'command_ended','running','not_started',NULL,'','req_e31d505f6c66357315c443b9:380b.1',NULL,NULL,'proc_5a30bcfef8eaf6aa');
INSERT INTO "events" VALUES(70,'sbx-38dae763f4c04059','default',NULL,NULL,1.7982786222087242603e+09,'command_started','running','not_started',NULL,'','req_e31d505f6c66357315c443b9:380b.3',NULL,NULL,'proc_3ff3d0d5f2129217');
INSERT INTO "events" VALUES(71,'sbx-38dae763f4c04059','default',NULL,NULL,1.79827862223473143579e+09,'command_ended','running','not_started',NULL,'','req_e31d505f6c66357315c443b9:380b.3',NULL,NULL,'proc_3ff3d0d5f2129217');
INSERT INTO "events" VALUES(72,'sbx-38dae763f4c04059','default',NULL,NULL,1.79827862234097099304e+09,'command_started','running','not_started',NULL,'','req_e31d505f6c66357315c443b9:380b.4',NULL,NULL,'proc_04777751021e7320');
INSERT INTO "events" VALUES(73,'sbx-38dae763f4c04059','default',NULL,NULL,1.79827862238402938844e+09,'command_ended','running','not_started',NULL,'','req_e31d505f6c66357315c443b9:380b.4',NULL,NULL,'proc_04777751021e7320');
INSERT INTO "events" VALUES(74,'sbx-38dae763f4c04059','default',NULL,NULL,1.79827862249098229408e+09,'state','deleted','pending',NULL,'ended by root','req_86177a7aa69870e8ead07cf3',NULL,NULL,NULL);
INSERT INTO "events" VALUES(75,'sbx-38dae763f4c04059','default',NULL,NULL,1.79827862256201887131e+09,'cleanup','deleted','confirmed',NULL,'nothing is left',NULL,NULL,NULL,NULL);
CREATE TABLE folders (
	"key" VARCHAR NOT NULL, 
	driver VARCHAR NOT NULL, 
	options VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	used_at DOUBLE NOT NULL, 
	PRIMARY KEY ("key", driver, options, node)
);
INSERT INTO "folders" VALUES('vol_310ee2de6cfaf037','local','{}','861e315bd5f862b1',0.0);
INSERT INTO "folders" VALUES('ds_45d007a60447ce44-2','local','{}','861e315bd5f862b1',0.0);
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
INSERT INTO "images" VALUES('default','tiny:1','x86_64','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','imported','{"digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "config_digest": "sha256:d962c48829556d9dfc4e3b5ab838eb882aac07fe1e8da87c31687fe0d57c05b3", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1798278614.48009,1.79827861981083631515e+09);
INSERT INTO "images" VALUES('default','snap_934f4839ff51965a','x86_64','sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a','snapshot','{"digest": "sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a", "config_digest": "sha256:968782a77a2a6971419c11efaa8d7b6c9edcb4799e9ab02cf145916a63c9a122", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}, {"digest": "sha256:276cbd179fc4b7fb3d9adaf3ce2e819f1e28bdaeb156a73a9ba8af44e34203e9", "diff_id": "sha256:276cbd179fc4b7fb3d9adaf3ce2e819f1e28bdaeb156a73a9ba8af44e34203e9", "size": 7680, "unpacked_size": 7680}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.79827861807077813141e+09,1.79827861959651541705e+09);
INSERT INTO "images" VALUES('default','template/default/ready/1','x86_64','sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a','template','{"digest": "sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a", "config_digest": "sha256:968782a77a2a6971419c11efaa8d7b6c9edcb4799e9ab02cf145916a63c9a122", "arch": "x86_64", "layers": [{"digest": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "diff_id": "sha256:480abf9fd6e8930c455486d81990cd8e8d2d9f0c54784eea41b85208233ec4d6", "size": 10240, "unpacked_size": 10240}, {"digest": "sha256:276cbd179fc4b7fb3d9adaf3ce2e819f1e28bdaeb156a73a9ba8af44e34203e9", "diff_id": "sha256:276cbd179fc4b7fb3d9adaf3ce2e819f1e28bdaeb156a73a9ba8af44e34203e9", "size": 7680, "unpacked_size": 7680}], "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "over": null}',1.79827861969453787799e+09,1.79827861969453859326e+09);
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
INSERT INTO "intervals" VALUES(1,'sbx-4cb137b9c2e0bbc9','default','plain',1798278611.346,1.79827861203735828404e+09,1,'0.000691000','USD',1);
INSERT INTO "intervals" VALUES(2,'sbx-818a38356982b8b0','default','plain',1798278612.262,1.79827861235623908038e+09,1,'0.000094000','USD',1);
INSERT INTO "intervals" VALUES(3,'sbx-4e2aeeae2ab871d9','default','plain',1798278612.505,1.7982786125568912029e+09,1,'0.000052000','USD',1);
INSERT INTO "intervals" VALUES(4,'sbx-0635aee897a95ef4','default','local',1798278616.282,1.79827861815265107152e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(5,'sbx-efcda11566a44db9','default','local',1798278619.593,1.79827861964757108686e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(6,'sbx-0b6d789e451a8026','default','local',1798278619.806,1.79827861986281824116e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(7,'sbx-29e67a1b671b835d','default','local',1798278620.391,1.79827862151628494261e+09,0,NULL,NULL,1);
INSERT INTO "intervals" VALUES(8,'sbx-38dae763f4c04059','default','local',1798278621.796,1.79827862248364686963e+09,0,NULL,NULL,1);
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
INSERT INTO "keys" VALUES('key_04eea88bf7eff6f0','b3c94862d948aa2adabc950acc462ff64fab234a7b5be0531087b02c9fc43fc9','default','ada','agent','["readiness", "read", "create", "exec", "images", "data", "secrets"]',0,NULL,'root',1.79827861036701035493e+09,NULL,NULL);
INSERT INTO "keys" VALUES('key_b2cff528b3019751','52ff49e3cd6b698aa31fa95af6bb514bfa1a6ea3c715a76efa235408eab29fa2','default','ada','viewer','["readiness", "read"]',0,NULL,'root',1.79827861046017122266e+09,NULL,NULL);
INSERT INTO "keys" VALUES('key_98296b311cc83119','d03c5c5fa64a60adad8c2bffa586621de28b9481c260d186e26d066d8638f70a','acme','key_98296b311cc83119','admin','["readiness", "read", "create", "exec", "images", "data", "secrets", "admin"]',0,NULL,'root',1.79827861050610518459e+09,1.80087061050610518463e+09,1.79827861055771327019e+09);
CREATE TABLE labels (
	sandbox_id VARCHAR NOT NULL, 
	"key" VARCHAR NOT NULL, 
	value VARCHAR NOT NULL, 
	PRIMARY KEY (sandbox_id, "key"), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE
);
INSERT INTO "labels" VALUES('sbx-4cb137b9c2e0bbc9','team','evals');
INSERT INTO "labels" VALUES('sbx-efcda11566a44db9','sandyard.template','req_6826dd089f4cf3ce79b9b807');
INSERT INTO "labels" VALUES('sbx-29e67a1b671b835d','sandyard.task','2beca4d649d6aa82');
INSERT INTO "labels" VALUES('sbx-38dae763f4c04059','sandyard.task','380bc060a1776fea');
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
INSERT INTO "operations" VALUES('default','create-1','create','b8081f7382890152d184fff90ad652f852577324f29d440b77a77d1699175560','861e315bd5f862b1','sbx-4cb137b9c2e0bbc9',NULL,'done','null',1.79827861127711486821e+09);
INSERT INTO "operations" VALUES('default','exec-1','exec','699358b79a486b9ccf320aca5bd809cd26f346fa37106766f0abe73f5a2f6673','861e315bd5f862b1','sbx-4cb137b9c2e0bbc9','proc_d7417594579b3572','done','null',1.79827861156876373286e+09);
INSERT INTO "operations" VALUES('default','req_07e5b5e89991feaa','delete','b646a622d300ca0433444aff25d9d590ac98710515842a63a3d360d477a7ab6b','861e315bd5f862b1','sbx-efcda11566a44db9',NULL,'done','null',1798278619.64919);
INSERT INTO "operations" VALUES('default','req_0f365dbfd3a35d2f3d684e72','dataset create','6f5bae0667101c4ccc6bbe6403e5f7b524de2a4c4333ff87174ceb33ea59a006','861e315bd5f862b1',NULL,NULL,'done','{"name": "sales", "current": {"dataset": "sales", "version": 1, "digest": "sha256:7c9680fa0216a765a810bbddcd135fd28ee34c9d325f5ae49f661cf23a76bf6e", "files": 1, "size": 8, "stored": 142, "created_by": "root", "created_at": "2026-12-26T09:50:15.269142Z", "sandbox_id": null}, "needs_token": false, "writer": null, "store": "folder", "created_at": "2026-12-26T09:50:15.173400Z", "replayed": false}',1.79827861528667449957e+09);
INSERT INTO "operations" VALUES('default','req_16b6d944c0327de14347d15c','volume create','b52f84f597f84a19474782582d4bdf3f898a7a697df6385d5260526d9badefaa','861e315bd5f862b1',NULL,NULL,'done','{"name": "cache", "backend": "local", "used_by": [], "created_by": "root", "created_at": "2026-12-26T09:50:14.566433Z", "replayed": false}',1.7982786151000127792e+09);
INSERT INTO "operations" VALUES('default','req_18fe11fe81d27c3b','create','0adf28f5554f112db5d6616d67cd2d87dcea7116d3ec036783a3ebe7759a00ac','861e315bd5f862b1','sbx-efcda11566a44db9',NULL,'done','null',1.79827861955528712275e+09);
INSERT INTO "operations" VALUES('default','req_1f6563203fa3d475eceec3f2','delete','98052bb07f585ec8f0e9922aaecd777f430bfda297773202cc14e38e9d798425','861e315bd5f862b1','sbx-0635aee897a95ef4',NULL,'done','null',1.79827861816101908687e+09);
INSERT INTO "operations" VALUES('default','req_2aa6ce5682739b7ce846efcf','create','c710d65dfb10026f2865aeab3808b917d1f608c510d9b55ed0e0512da897a249','861e315bd5f862b1','sbx-0b6d789e451a8026',NULL,'done','null',1.79827861976356792456e+09);
INSERT INTO "operations" VALUES('default','req_34c0b3b598e29f957f5fd310','upload','3394e2e3a8a68bee75c44cb9335c2633715de1a7ad41df8076c27c2bb11cc07b','861e315bd5f862b1','sbx-0b6d789e451a8026',NULL,'done','"36ffe40b787637b5d8226518d1102f6dd4cac8ca2cae52a982ff901203982559"',1.79827861983824920655e+09);
INSERT INTO "operations" VALUES('default','req_3618890959691437e06004b4','key create','48ecbd03e0ef693dcff8d363b82a36ce54a953409f29241c13d3f7cd5ab906ea','861e315bd5f862b1',NULL,NULL,'done','"key_04eea88bf7eff6f0"',1.79827861038743329041e+09);
INSERT INTO "operations" VALUES('default','req_3be7f9c6fc400875e1bebf53','approval denied','6cfd0f610debb2b7d8c5ea1bb8e5c8d5cf3fe8a06ab68c02d8d6c7daa558255e','861e315bd5f862b1',NULL,NULL,'done','null',1.79827861121867823603e+09);
INSERT INTO "operations" VALUES('default','req_4b089177fc546efb8504677f','create','1c845e7e4f0655906990a9cc0b766805c4be9338e8f7ec7a5c277acb46e02108','861e315bd5f862b1','sbx-4e2aeeae2ab871d9',NULL,'done','null',1.79827861247489619251e+09);
INSERT INTO "operations" VALUES('default','req_54376f8ae5720c0c8cc6311b','upload','fe85f2fa037efc72ba9872be3a7b2be67f372538f3cda77f93c7609c297335db','861e315bd5f862b1','sbx-0635aee897a95ef4',NULL,'done','"678fec46edb9b47cb67b132e4ccadd64b77fd803a314b5eea995c95d64acac34"',1.79827861643160319326e+09);
INSERT INTO "operations" VALUES('default','req_5e0e8dae7a7ac3059cd2fe23','secret set','f87b0569cbb3f230b1c02b3254ff159b426bc582bf4c3cb8b03f42ad2d615c40','861e315bd5f862b1',NULL,NULL,'done','{"name": "BROKERED", "host": "api.example.invalid", "header": "Authorization: Bearer {}", "url": "http://brokered.secret.internal", "set_by": "root", "set_at": "2026-12-26T09:50:10.769511Z", "replayed": false}',1.79827861080638647071e+09);
INSERT INTO "operations" VALUES('default','req_6413901a00b11fc2c702e914','exec','9eb816a3191287be0ff83f89338bdd70d2ccd038723d7727dad860ed8b9b9ada','861e315bd5f862b1','sbx-4cb137b9c2e0bbc9','proc_ea5def73e4dfef25','done','null',1.79827861180633521076e+09);
INSERT INTO "operations" VALUES('default','req_64c515a5878660e4881e3c32','image import','21ed27c6f0278a845f63ef82dcca3b7bb78b0c7262dd46cfe7651d88f0e80f0e','861e315bd5f862b1',NULL,NULL,'done','{"name": "tiny:1", "digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "arch": "x86_64", "source": "imported", "size": 20480, "layers": 1, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "added_at": "2026-12-26T09:50:14.480090Z", "used_at": "2026-12-26T09:50:14.480091Z", "replayed": false}',1.79827861451657629015e+09);
INSERT INTO "operations" VALUES('default','req_6826dd089f4cf3ce79b9b807','template create','d166add62d03ecb8b4d1233dc77640369a02a6c4f1f75efc577dacf63665cba5','861e315bd5f862b1',NULL,NULL,'done','{"name": "ready", "revision": 1, "status": "preparing", "image": null, "snapshot": "snap_934f4839ff51965a", "image_digest": "sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a", "defaults": {"env": ["FROM"]}, "backend": null, "applied": {}, "uncertain": [], "error": null, "log": [], "created_by": "root", "created_at": "2026-12-26T09:50:19.512197Z", "replayed": false}',1.79827861953106498717e+09);
INSERT INTO "operations" VALUES('default','req_68e59f1f623dc191f9fb8045','stop','ac243b128a15ad379de4073302d94348da0157c3c0ab1bee2c5d38d7d06cc64c','861e315bd5f862b1','sbx-0b6d789e451a8026',NULL,'done','null',1.79827861986364364622e+09);
INSERT INTO "operations" VALUES('default','req_766396f61fb68cc158d6545c','upload','6b3fc1db5d851fd10f3c38edda83ec66a646e6b637589628f04d61b9c8db49ec','861e315bd5f862b1','sbx-0635aee897a95ef4',NULL,'done','"1b391ef533a26dd8b8588ab37e2b8928165b7db9e5f955c86444eb2aeebf2443"',1.79827861639271306994e+09);
INSERT INTO "operations" VALUES('default','req_7e61be643dad8814677bcc61','delete','1b4ad0c3c838c7b1ef6fb94ea9e904609a01dc52a7268b9f1e46577bc383530a','861e315bd5f862b1','sbx-4e2aeeae2ab871d9',NULL,'done','null',1.79827861256688332561e+09);
INSERT INTO "operations" VALUES('default','req_7ead46c22742400491bfbff8','upload','99f5a3224b3b1822e194de00393b1b73207f6f7f6702c2261d09426838229038','861e315bd5f862b1','sbx-0635aee897a95ef4',NULL,'done','"1459176666793918155004d7adee991b75e094e19c1e9184759126510c9a4b0f"',1.79827861635039949412e+09);
INSERT INTO "operations" VALUES('default','req_7f9583163c4056fecd0558b8','delete','a1e997abac5aafbec1cc53d170a8a9c6c3f000d0ee8e61f975d4eb2460b8ed16','861e315bd5f862b1','sbx-818a38356982b8b0',NULL,'done','null',1.79827861237730407713e+09);
INSERT INTO "operations" VALUES('default','req_86177a7aa69870e8ead07cf3','delete','705718979b4a74271f1afb73a4edf65ab866cfc092f865349c94fe8c4d84b188','861e315bd5f862b1','sbx-38dae763f4c04059',NULL,'done','null',1.79827862249109840389e+09);
INSERT INTO "operations" VALUES('default','req_8817a1bd4277d10d20b6b70a','exec','1ae202b93010a79e149aa97a89a55a083f7a59a739012829ec324a0710c7e3e4','861e315bd5f862b1','sbx-4cb137b9c2e0bbc9','proc_126106c462ad76d4','done','null',1.79827861167790699001e+09);
INSERT INTO "operations" VALUES('default','req_8ff5d39197c170a8ee16a073','approval approved','04641a7399de9bc289a0ff2297b6c9503172edcdf5b72f47067f8e616363cf8d','861e315bd5f862b1',NULL,NULL,'done','null',1.79827861118293857575e+09);
INSERT INTO "operations" VALUES('default','req_95e24e00d418bd94ce409d4a','exec','08661565be778eb41db5d72139f9d1573168750510f32f38e0677d9fa83dc498','861e315bd5f862b1','sbx-818a38356982b8b0','proc_5851817963f5f6cb','done','null',1.79827861229041743276e+09);
INSERT INTO "operations" VALUES('default','req_9f1d1c899d000596bbe455ef','snapshot','3eed3ec13bee9dbc1324cab4b9bc9380452c9d7edadff7f0e223bca409be1326','861e315bd5f862b1',NULL,NULL,'done','{"snapshot_id": "snap_934f4839ff51965a", "name": "prepared", "sandbox_id": "sbx-0635aee897a95ef4", "size": 7680, "arch": "x86_64", "only_on": null, "created_by": "root", "created_at": "2026-12-26T09:50:18.070778Z", "replayed": false}',1.79827861810238385197e+09);
INSERT INTO "operations" VALUES('default','req_b1f29538dab74f45615bc510','key create','55cb5730d935bccef191778b591f2a3dfb9f4ee045bffc51d27d2d8b1346e47c','861e315bd5f862b1',NULL,NULL,'done','"key_b2cff528b3019751"',1.7982786104614112377e+09);
INSERT INTO "operations" VALUES('default','req_c00d705056af376cb6561037','key create','861d04c36f941060da2f93f132608644e97ccc41954d17f11783794857162aeb','861e315bd5f862b1',NULL,NULL,'done','"key_98296b311cc83119"',1.79827861050729823112e+09);
INSERT INTO "operations" VALUES('default','req_c69e0cfa90a6058e4c97a0ac','create','51b2f3af6989db9aa90a98d6b4b2fd06ff6052ea1dff9b704709f7ffc51f9c33','861e315bd5f862b1','sbx-818a38356982b8b0',NULL,'done','null',1.79827861222448873515e+09);
INSERT INTO "operations" VALUES('default','req_d761067d5e7fa275ef68ca17','exec','7b8240aa0840da1ed8bafe60000def41c946c394911b694fc9649fd298616085','861e315bd5f862b1','sbx-4cb137b9c2e0bbc9','proc_9336f16ac2b7e760','done','null',1.79827861187500810625e+09);
INSERT INTO "operations" VALUES('default','req_dc352498675f01c51acf9ad6','create','f810244227bf760eb610b7cdfcd389f1ccd715b039a8cea6d8f73b7503eede97','861e315bd5f862b1','sbx-0635aee897a95ef4',NULL,'done','null',1.798278615827296257e+09);
INSERT INTO "operations" VALUES('default','req_e2cace3010dc6a758ba0d22a','create','86fc94c7bddc092c6c7897eeed7a26424ca505b2e62208b057a748847556226a','861e315bd5f862b1','sbx-29e67a1b671b835d',NULL,'done','null',1.79827862032665729526e+09);
INSERT INTO "operations" VALUES('default','req_e2cace3010dc6a758ba0d22a:2bec.1','exec','8f16de3bb93eb343bce8dc178c3c8a188504fe53bcd8881ceb0ecd41645afd5f','861e315bd5f862b1','sbx-29e67a1b671b835d','proc_0b0cbbbe0132e1da','done','null',1.79827862058064603806e+09);
INSERT INTO "operations" VALUES('default','req_e2cace3010dc6a758ba0d22a:2bec.1:remove','remove','b874a84b05122f06f6d4fa2ab0985c476e13bd728df3584acbeba572a32a94dc','861e315bd5f862b1','sbx-29e67a1b671b835d',NULL,'done','null',1.79827862054994177818e+09);
INSERT INTO "operations" VALUES('default','req_e2cace3010dc6a758ba0d22a:2bec.1:write','upload','b874a84b05122f06f6d4fa2ab0985c476e13bd728df3584acbeba572a32a94dc','861e315bd5f862b1','sbx-29e67a1b671b835d',NULL,'done','"2f501b5b4c06bc05b4e4afc219ab15e306c4cf90f59129da726cd645bbd75677"',1.79827862050362801554e+09);
INSERT INTO "operations" VALUES('default','req_e2cace3010dc6a758ba0d22a:2bec.2:0','upload','81d80f016bbb6c90622560ef93e4efe5cce9e567cf6072ca89427d83708dad92','861e315bd5f862b1','sbx-29e67a1b671b835d',NULL,'done','"1c5ed5ab25770d88aec9c256d8deaab62cf3ebd5b0680293d4675ebf9ce85771"',1.79827862071833562843e+09);
INSERT INTO "operations" VALUES('default','req_e2cace3010dc6a758ba0d22a:2bec.3','exec','b7ca26373b238c63990985208dfbd6db6a3a5b454d45e4527467451710482e7e','861e315bd5f862b1','sbx-29e67a1b671b835d','proc_217776afaa4d0df1','done','null',1.79827862079436254496e+09);
INSERT INTO "operations" VALUES('default','req_e2cace3010dc6a758ba0d22a:2bec.4','exec','0ed8edde8e9276eba7a903b32981bb9d3ddc146c53dd8c373682c5a98cf095cd','861e315bd5f862b1','sbx-29e67a1b671b835d','proc_89d0b5f201d4eb06','done','null',1.79827862092663073542e+09);
INSERT INTO "operations" VALUES('default','req_e2cace3010dc6a758ba0d22a:2bec.5','exec','a99d5ed28fd189acf63dce4b0798d119bfeb431b3134547b239536b8d46ce4ea','861e315bd5f862b1','sbx-29e67a1b671b835d','proc_b199c22d6d883700','done','null',1.79827862099529838567e+09);
INSERT INTO "operations" VALUES('default','req_e2cace3010dc6a758ba0d22a:2bec.6','exec','f0d30a7d1deac0dcec715afd276b92c0326258cd37810013285fd01b14df86e8','861e315bd5f862b1','sbx-29e67a1b671b835d','proc_c11302bcea8c4a12','done','null',1.79827862124099850651e+09);
INSERT INTO "operations" VALUES('default','req_e2cace3010dc6a758ba0d22a:2bec.7','delete','1aef4e5454e6bff0e2cb14ad69ba0efb63d2514f7662227b8e04febb078866d4','861e315bd5f862b1','sbx-29e67a1b671b835d',NULL,'done','null',1.79827862152373504642e+09);
INSERT INTO "operations" VALUES('default','req_e31d505f6c66357315c443b9','create','7310736d5fbdbd5e162c51316e3671c22827feb4e46e4f5673eb377a2b1181b2','861e315bd5f862b1','sbx-38dae763f4c04059',NULL,'done','null',1.7982786217284088135e+09);
INSERT INTO "operations" VALUES('default','req_e31d505f6c66357315c443b9:380b.1','exec','068ec720eb22b97d54c6edbccf548a6c42b7fb475442990e95883e2abf0facef','861e315bd5f862b1','sbx-38dae763f4c04059','proc_5a30bcfef8eaf6aa','done','null',1.79827862193439817423e+09);
INSERT INTO "operations" VALUES('default','req_e31d505f6c66357315c443b9:380b.1:remove','remove','24d26a101b2a9b412e52a4826e602545c6782d8b6a86b62d73f290c37145933b','861e315bd5f862b1','sbx-38dae763f4c04059',NULL,'done','null',1.79827862191143178936e+09);
INSERT INTO "operations" VALUES('default','req_e31d505f6c66357315c443b9:380b.1:write','upload','24d26a101b2a9b412e52a4826e602545c6782d8b6a86b62d73f290c37145933b','861e315bd5f862b1','sbx-38dae763f4c04059',NULL,'done','"d3a25ac0f56a40565c11cdf7eead593767d6d04ff69a7ccfe8ff908884eb7b20"',1.79827862187144899364e+09);
INSERT INTO "operations" VALUES('default','req_e31d505f6c66357315c443b9:380b.2:0','upload','e640f77fe96d56802d1796e7ac7c3acdf9a150b912ce2ca72322077844a57275','861e315bd5f862b1','sbx-38dae763f4c04059',NULL,'done','"1c5ed5ab25770d88aec9c256d8deaab62cf3ebd5b0680293d4675ebf9ce85771"',1.79827862212317919729e+09);
INSERT INTO "operations" VALUES('default','req_e31d505f6c66357315c443b9:380b.3','exec','4b56b04d6f13d9019965b1e62a1c1357386141864eb5a272f334d00dd1a13d2e','861e315bd5f862b1','sbx-38dae763f4c04059','proc_3ff3d0d5f2129217','done','null',1.79827862220879268646e+09);
INSERT INTO "operations" VALUES('default','req_e31d505f6c66357315c443b9:380b.4','exec','426863ce1cfef5622c8360b717d3756ed188aa5f735ab907328ef29745489a14','861e315bd5f862b1','sbx-38dae763f4c04059','proc_04777751021e7320','done','null',1.79827862234108209614e+09);
INSERT INTO "operations" VALUES('default','req_f751f0a709429e50189f607c','exec','10308ee15273293554f2ca70c99f3da33205f90004f83b60acf7a5839d8f5dcb','861e315bd5f862b1','sbx-4cb137b9c2e0bbc9','proc_fbcb74171e020289','done','null',1.79827861175432181361e+09);
INSERT INTO "operations" VALUES('default','req_f7b1f705a718c50eb63beba0','secret set','2b0bcec7fe891c2e22e2480d6adf74fbe03fe749d42feb0a639e310c315d2205','861e315bd5f862b1',NULL,NULL,'done','{"name": "PASSWORD", "host": null, "header": null, "url": null, "set_by": "root", "set_at": "2026-12-26T09:50:10.691467Z", "replayed": false}',1.79827861073425555229e+09);
INSERT INTO "operations" VALUES('default','req_f9925f524129366e93a867a8','key revoke','4bd1a8dea637b50683484c10bc896eb38a7dde9cf998bc82c6e8447bf6f70182','861e315bd5f862b1',NULL,NULL,'done','null',1.79827861054372334479e+09);
INSERT INTO "operations" VALUES('default','stop-1','stop','653c16b3554e4a8df91aaba5901de362e353194bfcce6ed2614cbeb5510727f1','861e315bd5f862b1','sbx-4cb137b9c2e0bbc9',NULL,'done','null',1.79827861204119443896e+09);
INSERT INTO "operations" VALUES('default','write-1','upload','2366f60e6e9ebe4c567a8f40a1f5a292de027c0b690d29fadadf8a00b2367c10','861e315bd5f862b1','sbx-4cb137b9c2e0bbc9',NULL,'done','"320b8bfe08f803052a3a6e79d6f953892f4f7f1d77965fe74374212866d81502"',1.79827861146239352226e+09);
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
INSERT INTO "output" VALUES(1,'sbx-4cb137b9c2e0bbc9','proc_d7417594579b3572',0,15,X'000700000068C3A96C6C6F0A01080000007761726E696E670A');
INSERT INTO "output" VALUES(2,'sbx-4cb137b9c2e0bbc9','proc_126106c462ad76d4',0,3,X'0003000000FF00FE');
INSERT INTO "output" VALUES(3,'sbx-4cb137b9c2e0bbc9','proc_fbcb74171e020289',0,512,X'0000020000310A320A330A340A350A360A370A380A390A31300A31310A31320A31330A31340A31350A31360A31370A31380A31390A32300A32310A32320A32330A32340A32350A32360A32370A32380A32390A33300A33310A33320A33330A33340A33350A33360A33370A33380A33390A34300A34310A34320A34330A34340A34350A34360A34370A34380A34390A35300A35310A35320A35330A35340A35350A35360A35370A35380A35390A36300A36310A36320A36330A36340A36350A36360A36370A36380A36390A37300A37310A37320A37330A37340A37350A37360A37370A37380A37390A38300A38310A38320A38330A38340A38350A38360A38370A38380A38390A39300A39310A39320A39330A39340A39350A39360A39370A39380A39390A3130300A3130310A3130320A3130330A3130340A3130350A3130360A3130370A3130380A3130390A3131300A3131310A3131320A3131330A3131340A3131350A3131360A3131370A3131380A3131390A3132300A3132310A3132320A3132330A3132340A3132350A3132360A3132370A3132380A3132390A3133300A3133310A3133320A3133330A3133340A3133350A3133360A3133370A3133380A3133390A3134300A3134310A3134320A3134330A3134340A3134350A3134360A3134370A3134380A3134390A3135300A3135310A3135320A3135330A3135340A3135350A');
INSERT INTO "output" VALUES(4,'sbx-4cb137b9c2e0bbc9','proc_fbcb74171e020289',13381,13893,X'00BB010000380A323839390A323930300A323930310A323930320A323930330A323930340A323930350A323930360A323930370A323930380A323930390A323931300A323931310A323931320A323931330A323931340A323931350A323931360A323931370A323931380A323931390A323932300A323932310A323932320A323932330A323932340A323932350A323932360A323932370A323932380A323932390A323933300A323933310A323933320A323933330A323933340A323933350A323933360A323933370A323933380A323933390A323934300A323934310A323934320A323934330A323934340A323934350A323934360A323934370A323934380A323934390A323935300A323935310A323935320A323935330A323935340A323935350A323935360A323935370A323935380A323935390A323936300A323936310A323936320A323936330A323936340A323936350A323936360A323936370A323936380A323936390A323937300A323937310A323937320A323937330A323937340A323937350A323937360A323937370A323937380A323937390A323938300A323938310A323938320A323938330A323938340A323938350A323938360A3200450000003938370A323938380A323938390A323939300A323939310A323939320A323939330A323939340A323939350A323939360A323939370A323939380A323939390A333030300A');
INSERT INTO "output" VALUES(5,'sbx-818a38356982b8b0','proc_5851817963f5f6cb',0,8,X'0008000000676F6F646279650A');
INSERT INTO "output" VALUES(6,'sbx-29e67a1b671b835d','proc_0b0cbbbe0132e1da',0,17,X'0011000000366230656665353738376538303430660A');
INSERT INTO "output" VALUES(7,'sbx-29e67a1b671b835d','proc_217776afaa4d0df1',0,10,X'000A000000616E6E6F756E6365640A');
INSERT INTO "output" VALUES(8,'sbx-38dae763f4c04059','proc_5a30bcfef8eaf6aa',0,17,X'0011000000353536616133653937393162646238610A');
INSERT INTO "output" VALUES(9,'sbx-38dae763f4c04059','proc_3ff3d0d5f2129217',0,10,X'000A000000616E6E6F756E6365640A');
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
INSERT INTO "processes" VALUES(1,'proc_d7417594579b3572','sbx-4cb137b9c2e0bbc9','default',NULL,'825446670e0d752958eb13eee428f0e4','exec-1','"echo once >> count; echo $GREETING; echo warning >&2; exit 3"','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 3, "stdout_size": 7, "stderr_size": 8}',1.79827861156670832636e+09,1798278611.597,3194);
INSERT INTO "processes" VALUES(2,'proc_126106c462ad76d4','sbx-4cb137b9c2e0bbc9','default',NULL,'825446670e0d752958eb13eee428f0e4','req_8817a1bd4277d10d20b6b70a','"printf ''\\377\\000\\376''"','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 3, "stderr_size": 0}',1.79827861167743420596e+09,1798278611.717,3198);
INSERT INTO "processes" VALUES(3,'proc_fbcb74171e020289','sbx-4cb137b9c2e0bbc9','default',NULL,'825446670e0d752958eb13eee428f0e4','req_f751f0a709429e50189f607c','"seq 3000"','0:0','[]',0,NULL,1024,'exited',1,'{"known": true, "exit_code": 0, "truncated": true, "stdout_size": 13893, "stderr_size": 0}',1.7982786117540037632e+09,1798278611.777,3202);
INSERT INTO "processes" VALUES(4,'proc_ea5def73e4dfef25','sbx-4cb137b9c2e0bbc9','default',NULL,'825446670e0d752958eb13eee428f0e4','req_6413901a00b11fc2c702e914','"kill -TERM $$"','0:0','[]',0,NULL,16777216,'signalled',1,'{"known": true, "message": "the command was ended by signal 15", "signal": 15, "stdout_size": 0, "stderr_size": 0}',1.79827861180604171758e+09,1798278611.837,3209);
INSERT INTO "processes" VALUES(5,'proc_9336f16ac2b7e760','sbx-4cb137b9c2e0bbc9','default',NULL,'825446670e0d752958eb13eee428f0e4','req_d761067d5e7fa275ef68ca17','["sleep", "60"]','0:0','[]',0,0.1,16777216,'timed_out',1,'{"known": true, "message": "the command was killed at its timeout of 0.1s", "signal": 9, "stdout_size": 0, "stderr_size": 0}',1.79827861187469863896e+09,1798278612.003,3211);
INSERT INTO "processes" VALUES(6,'proc_5851817963f5f6cb','sbx-818a38356982b8b0','default','nightly','348a6f5fd608981fd015735539e33801','req_95e24e00d418bd94ce409d4a','["echo", "goodbye"]','0:0','[]',0,NULL,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 8, "stderr_size": 0}',1.79827861229010057446e+09,1798278612.3,3237);
INSERT INTO "processes" VALUES(7,'proc_0b0cbbbe0132e1da','sbx-29e67a1b671b835d','default','t','24646d3070ebd965ce2b7c39eff3709e','req_e2cace3010dc6a758ba0d22a:2bec.1','["echo", "6b0efe5787e8040f"]','0','[]',0,60.0,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 17, "stderr_size": 0}',1.79827862058027362823e+09,1798278620.597,6);
INSERT INTO "processes" VALUES(8,'proc_217776afaa4d0df1','sbx-29e67a1b671b835d','default','t','24646d3070ebd965ce2b7c39eff3709e','req_e2cace3010dc6a758ba0d22a:2bec.3','"echo announced"','0','[]',0,539.468,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 10, "stderr_size": 0}',1.79827862079405021667e+09,1798278620.814,9);
INSERT INTO "processes" VALUES(9,'proc_89d0b5f201d4eb06','sbx-29e67a1b671b835d','default','t','24646d3070ebd965ce2b7c39eff3709e','req_e2cace3010dc6a758ba0d22a:2bec.4','"cat in > out"','0','[]',0,539.315,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79827862092640948293e+09,1798278620.952,11);
INSERT INTO "processes" VALUES(10,'proc_b199c22d6d883700','sbx-29e67a1b671b835d','default','t','24646d3070ebd965ce2b7c39eff3709e','req_e2cace3010dc6a758ba0d22a:2bec.5','"echo finished >> out"','0','[]',0,539.244,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79827862099507474902e+09,1798278621.018,14);
INSERT INTO "processes" VALUES(11,'proc_c11302bcea8c4a12','sbx-29e67a1b671b835d','default','t','24646d3070ebd965ce2b7c39eff3709e','req_e2cace3010dc6a758ba0d22a:2bec.6','"test -s out"','0','[]',0,594.012,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79827862124068903922e+09,1798278621.262,18);
INSERT INTO "processes" VALUES(12,'proc_5a30bcfef8eaf6aa','sbx-38dae763f4c04059','default','t','3ef99e05e07e461c5fd52f0b2d2d2187','req_e31d505f6c66357315c443b9:380b.1','["echo", "556aa3e9791bdb8a"]','0','[]',0,60.0,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 17, "stderr_size": 0}',1.79827862193405818938e+09,1798278621.961,6);
INSERT INTO "processes" VALUES(13,'proc_3ff3d0d5f2129217','sbx-38dae763f4c04059','default','t','3ef99e05e07e461c5fd52f0b2d2d2187','req_e31d505f6c66357315c443b9:380b.3','"echo announced"','0','[]',0,539.502,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 10, "stderr_size": 0}',1.79827862220853018759e+09,1798278622.227,9);
INSERT INTO "processes" VALUES(14,'proc_04777751021e7320','sbx-38dae763f4c04059','default','t','3ef99e05e07e461c5fd52f0b2d2d2187','req_e31d505f6c66357315c443b9:380b.4','"cat in > out"','0','[]',0,539.396,16777216,'exited',1,'{"known": true, "exit_code": 0, "stdout_size": 0, "stderr_size": 0}',1.79827862234069418912e+09,1798278622.38,11);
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
INSERT INTO "sandboxes" VALUES(1,'sbx-4cb137b9c2e0bbc9','default','root','kept','kept',NULL,'create-1','{"isolation": "none", "network": "open", "name": "kept", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"GREETING": "h\u00e9llo"}, "labels": {"team": "evals"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "kept", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"GREETING": "h\u00e9llo"}, "labels": {"team": "evals"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798278611.2405062}',NULL,'[]','answered',NULL,'stopped','not_started','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-4cb137b9c2e0bbc9"}, "expires_at": 1798279511.346, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-4cb137b9c2e0bbc9/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-4cb137b9c2e0bbc9/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-4cb137b9c2e0bbc9/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.79827861126787662509e+09,1798278611.346,NULL,'null',NULL,6.91358327865600585937e-01,8.99308641672134399455e+02,1.7988834121278338432e+09,NULL,NULL,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000691000"}}',NULL,NULL,'default',0,NULL,NULL,NULL,NULL,'3.60','USD',NULL,'861e315bd5f862b1',1,'660d59bd57bc4bca',0);
INSERT INTO "sandboxes" VALUES(2,'sbx-818a38356982b8b0','default','root','deleted',NULL,'nightly','req_c69e0cfa90a6058e4c97a0ac','{"isolation": "none", "network": "open", "name": "deleted", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "task_id": "nightly", "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "deleted", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "task_id": "nightly", "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798278612.220322}',NULL,'[]','answered',NULL,'deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-818a38356982b8b0"}, "expires_at": 1798279512.262, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-818a38356982b8b0/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-818a38356982b8b0/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-818a38356982b8b0/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.79827861222372317314e+09,1798278612.262,1798279512.262,'null',NULL,0.0942389965057373,NULL,NULL,NULL,1.79827861235623908038e+09,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000094000"}}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'3.60','USD',1.79888341235623908046e+09,'861e315bd5f862b1',1,'660d59bd57bc4bca',0);
INSERT INTO "sandboxes" VALUES(3,'sbx-4e2aeeae2ab871d9','default','root','cancelled',NULL,NULL,'req_4b089177fc546efb8504677f','{"isolation": "none", "network": "open", "name": "cancelled", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"isolation": "none", "network": "open", "name": "cancelled", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "backend": "plain", "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "plain", "driver": "host", "options": {"path": "/usr/bin:/bin"}, "isolation": "none", "arch": "x86_64", "cost_class": "L4", "region": null, "billable": true, "price": {"per_hour": "3.60", "unit": "USD"}, "provider_bills": false, "size": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "fallback": false, "features": ["stop", "pause", "terminals"], "host_bound": true, "image": null, "pool": null, "at": 1798278612.4602034}',NULL,'[]','answered',NULL,'cancelled','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/host/sandboxes/sbx-4e2aeeae2ab871d9"}, "expires_at": 1798279512.505, "ends_by": null, "limits": {"cpus": null, "memory": null, "max_processes": null, "disk": null, "not_enforced": ["cpus", "memory", "max_processes", "disk"]}, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/@root@/home/host/sandboxes/sbx-4e2aeeae2ab871d9/fs/home", "TMPDIR": "/@root@/home/host/sandboxes/sbx-4e2aeeae2ab871d9/fs/tmp"}, "user": "0:0", "workdir": "/@root@/home/host/sandboxes/sbx-4e2aeeae2ab871d9/fs/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": false}',1.79827861247413039211e+09,1798278612.505,1798279512.505,'null',NULL,5.18910884857177734375e-02,NULL,NULL,NULL,1.7982786125568912029e+09,'{"admin": true, "confirmed": true, "billable": true, "dearest": {"per_hour": "3.60", "unit": "USD"}}','[]','{"amounts": {"USD": "0.000052000"}}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'3.60','USD',1.79888341255689120298e+09,'861e315bd5f862b1',1,'660d59bd57bc4bca',0);
INSERT INTO "sandboxes" VALUES(4,'sbx-0635aee897a95ef4','default','root',NULL,NULL,NULL,'req_dc352498675f01c51acf9ad6','{"image": "tiny:1", "deny": [], "datasets": [{"name": "sales", "path": "/data", "mode": "write", "version": "current"}], "volumes": [{"name": "cache", "path": "/cache", "mode": "write"}], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"image": "tiny:1", "isolation": "container", "network": "none", "deny": [], "datasets": [{"name": "sales", "path": "/data", "mode": "write", "version": "current"}], "volumes": [{"name": "cache", "path": "/cache", "mode": "write"}], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798278615.7999344}',NULL,'[]','answered','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-0635aee897a95ef4", "ids": "private", "on_base": false}, "expires_at": 1798279516.282, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "host": "@machine@", "own_image": null, "other_users": true}',1.79827861580217981335e+09,1798278616.282,1798279516.282,'null',NULL,1.87065100669860839843e+00,NULL,NULL,NULL,1.79827861815265107152e+09,'{"admin": true, "supplies": {"backend": "local", "mounts": [{"kind": "dataset", "name": "sales", "source_id": "ds_45d007a60447ce44", "path": "/data", "mode": "write", "version": 1, "work": "open"}, {"kind": "volume", "name": "cache", "source_id": "vol_310ee2de6cfaf037", "path": "/cache", "mode": "write"}], "recovery": 86400.0}}','[{"kind": "dataset", "name": "sales", "source_id": "ds_45d007a60447ce44", "path": "/data", "mode": "write", "version": 1, "work": "committed", "pending": null, "recover_until": null, "produced_version": 2, "problem": null}, {"kind": "volume", "name": "cache", "source_id": "vol_310ee2de6cfaf037", "path": "/cache", "mode": "write", "version": null, "work": null, "pending": null, "recover_until": null, "produced_version": null, "problem": null}]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888341815265107156e+09,'861e315bd5f862b1',1,'660d59bd57bc4bca',0);
INSERT INTO "sandboxes" VALUES(5,'sbx-efcda11566a44db9','default','root',NULL,NULL,NULL,'req_18fe11fe81d27c3b','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"FROM": "template"}, "labels": {"sandyard.template": "req_6826dd089f4cf3ce79b9b807"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {"FROM": "template"}, "labels": {"sandyard.template": "req_6826dd089f4cf3ce79b9b807"}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798278619.5536942}',NULL,'[]','answered','sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a','succeeded','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-efcda11566a44db9", "ids": "private", "on_base": false}, "expires_at": 1798279519.593, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a", "host": "@machine@", "own_image": null, "other_users": true}',1.79827861955431652068e+09,1798278619.593,1798279519.593,'null',NULL,5.45711517333984375e-02,NULL,NULL,NULL,1.79827861964757108686e+09,'{"admin": true, "supplies": {"image_digest": "sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a", "origin": "tiny:1", "arch": "x86_64", "serves": "template"}}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888341964757108694e+09,'861e315bd5f862b1',1,'660d59bd57bc4bca',0);
INSERT INTO "sandboxes" VALUES(6,'sbx-0b6d789e451a8026','default','root','shelved','shelved',NULL,'req_2aa6ce5682739b7ce846efcf','{"image": "tiny:1", "name": "shelved", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"image": "tiny:1", "isolation": "container", "network": "none", "name": "shelved", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {}, "ttl": 900.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": "tiny:1", "pool": null, "at": 1798278619.757612}',NULL,'[]','answered','sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db','stopped','not_started','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-0b6d789e451a8026", "ids": "private", "on_base": false}, "expires_at": 1798279519.806, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"FROM": "image"}, "user": "0", "workdir": "/workspace", "image_digest": "sha256:b1e2c4949d15bcc4ddff319753a9d15826a13eefbeb62078f30537943b9473db", "host": "@machine@", "own_image": null, "other_users": true}',1.79827861976279830937e+09,1798278619.806,NULL,'null',NULL,5.68182468414306640625e-02,8.99943181753158569311e+02,1.79888341993442249294e+09,NULL,NULL,'{"admin": true}','[]','{}',NULL,NULL,'default',0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'861e315bd5f862b1',1,'660d59bd57bc4bca',0);
INSERT INTO "sandboxes" VALUES(7,'sbx-29e67a1b671b835d','default','root',NULL,NULL,'t','req_e2cace3010dc6a758ba0d22a','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "2beca4d649d6aa82"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "2beca4d649d6aa82"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": null, "pool": null, "at": 1798278620.3247616}',NULL,'[]','answered',NULL,'succeeded','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-29e67a1b671b835d", "ids": "private", "on_base": true}, "expires_at": 1798279220.391, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"PATH": "/opt/sandyard/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}, "user": "0", "workdir": "/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": true}',1.79827862032549452776e+09,1798278620.391,1798279220.391,'null',NULL,1.12528491020202636718e+00,NULL,NULL,NULL,1.79827862151628494261e+09,'{"admin": true}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888342151628494265e+09,'861e315bd5f862b1',1,'660d59bd57bc4bca',0);
INSERT INTO "sandboxes" VALUES(8,'sbx-38dae763f4c04059','default','root',NULL,NULL,'t','req_e31d505f6c66357315c443b9','{"deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "380bc060a1776fea"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"isolation": "container", "network": "none", "deny": [], "datasets": [], "volumes": [], "limits": "required", "env": {}, "labels": {"sandyard.task": "380bc060a1776fea"}, "task_id": "t", "ttl": 600.0, "on_expiry": "delete", "retain": 604800.0, "queue_timeout": 0.0, "startup_timeout": 300.0, "secrets": [], "inherit_auth": false}','{"config": "/@root@/home/config.toml", "environment": {}}','{"backend": "local", "driver": "local", "options": {}, "isolation": "container", "arch": "x86_64", "cost_class": "L0", "region": null, "billable": false, "price": null, "provider_bills": false, "size": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "fallback": false, "features": ["stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts"], "host_bound": true, "image": null, "pool": null, "at": 1798278621.7265515}',NULL,'[]','answered',NULL,'deleted','confirmed','null','{"handle": {"version": 1, "folder": "/@root@/home/local/sandboxes/sbx-38dae763f4c04059", "ids": "private", "on_base": true}, "expires_at": 1798279221.796, "ends_by": null, "limits": {"cpus": 2.0, "memory": 2147483648, "max_processes": 1024, "disk": null, "not_enforced": ["disk"]}, "env": {"PATH": "/opt/sandyard/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}, "user": "0", "workdir": "/workspace", "image_digest": null, "host": "@machine@", "own_image": null, "other_users": true}',1.79827862172726106642e+09,1798278621.796,1798279221.796,'null',NULL,6.876468658447265625e-01,NULL,NULL,NULL,1.79827862248364686963e+09,'{"admin": true}','[]','{}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1.79888342248364686967e+09,'861e315bd5f862b1',1,'660d59bd57bc4bca',0);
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
INSERT INTO "secrets" VALUES('default','PASSWORD',0.0,X'6F7B7919CC878A88A7C8AB89CE9A6414AF8084A2FFA1B071168114950DA10C0ACAF78A914EAACE75FF621DCB',NULL,NULL,'root',1.79827861069146728513e+09);
INSERT INTO "secrets" VALUES('default','BROKERED',0.0,X'01480DC35A4AC9DA6933B6F9BEC26FEB2BACF38AC4554FAE76A75E199BDA88B399A8DE809A0E8149951564E1','api.example.invalid','Authorization: Bearer {}','root',1.79827861076951098446e+09);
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
INSERT INTO "settings" VALUES('mark','861e315bd5f862b1');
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
INSERT INTO "snapshots" VALUES('snap_934f4839ff51965a','default','prepared','sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a','{"snapshot_id": "snap_934f4839ff51965a", "name": "prepared", "sandbox_id": "sbx-0635aee897a95ef4", "size": 7680, "arch": "x86_64", "only_on": null, "created_by": "root", "created_at": "2026-12-26T09:50:18.070778Z", "replayed": false}','{}','tiny:1',0,'861e315bd5f862b1');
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
INSERT INTO "tallies" VALUES('default',20813,'',3.79497218132019042968e+00,'0');
INSERT INTO "tallies" VALUES('default',20813,'USD',8.37488412857055664062e-01,'0.000837000');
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
INSERT INTO "templates" VALUES('default','ready',1,'ready','{"name": "ready", "revision": 1, "status": "ready", "image": null, "snapshot": "snap_934f4839ff51965a", "image_digest": "sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a", "defaults": {"env": ["FROM"]}, "backend": "local", "applied": {}, "uncertain": [], "error": null, "log": ["pinned sha256:f9a4fbaf59e863ce7c04aae00e541dd274efa221cab1dc4f3366e619eab1ff7a", "started on local, as sbx-efcda11566a44db9"], "created_by": "root", "created_at": "2026-12-26T09:50:19.512197Z", "replayed": false}','{"env": {"FROM": "template"}}','tiny:1','861e315bd5f862b1');
CREATE TABLE uses (
	"key" VARCHAR NOT NULL, 
	sandbox_id VARCHAR NOT NULL, 
	writes VARCHAR, 
	unsettled BOOLEAN NOT NULL, 
	PRIMARY KEY ("key", sandbox_id), 
	FOREIGN KEY(sandbox_id) REFERENCES sandboxes (id) ON DELETE CASCADE, 
	UNIQUE (writes)
);
INSERT INTO "uses" VALUES('vol_310ee2de6cfaf037','sbx-0635aee897a95ef4',NULL,0);
INSERT INTO "uses" VALUES('ds_45d007a60447ce44/1','sbx-0635aee897a95ef4',NULL,0);
INSERT INTO "uses" VALUES('helpers','sbx-efcda11566a44db9',NULL,0);
CREATE TABLE versions (
	dataset_id VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	listing JSON NOT NULL, 
	info JSON NOT NULL, 
	PRIMARY KEY (dataset_id, number), 
	FOREIGN KEY(dataset_id) REFERENCES datasets (id) ON DELETE CASCADE
);
INSERT INTO "versions" VALUES('ds_45d007a60447ce44',1,'["c83b4534642a9cc9c6b1d98b382ef576c0a9893949d48c91f82a303e61927bbd"]','{"dataset": "sales", "version": 1, "digest": "sha256:7c9680fa0216a765a810bbddcd135fd28ee34c9d325f5ae49f661cf23a76bf6e", "files": 1, "size": 8, "stored": 142, "created_by": "root", "created_at": "2026-12-26T09:50:15.269142Z", "sandbox_id": null}');
INSERT INTO "versions" VALUES('ds_45d007a60447ce44',2,'["347ac1398b419719469442af0c80480669bd3e191b4b7997f6ac709d479f0e8b"]','{"dataset": "sales", "version": 2, "digest": "sha256:4de23b1ad5b83edf8ce483b248d63110843a6824a70054757953fcd7bdaf23ea", "files": 2, "size": 16, "stored": 250, "created_by": "root", "created_at": "2026-12-26T09:50:18.883023Z", "sandbox_id": "sbx-0635aee897a95ef4"}');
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
INSERT INTO "volumes" VALUES('vol_310ee2de6cfaf037','default','cache','local','861e315bd5f862b1','root',1.79827861456643319131e+09);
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
