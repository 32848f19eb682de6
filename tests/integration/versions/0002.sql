BEGIN TRANSACTION;
CREATE TABLE celery_wheel_alerts (
	namespace VARCHAR(64) NOT NULL, 
	partition SMALLINT NOT NULL, 
	next_us BIGINT NOT NULL, 
	message VARCHAR(36), 
	begun_us BIGINT, 
	digest TEXT, 
	tries INTEGER NOT NULL, 
	error TEXT, 
	PRIMARY KEY (namespace, partition)
);
CREATE TABLE celery_wheel_blackout_uses (
	namespace VARCHAR(64) NOT NULL, 
	schedule VARCHAR(255) NOT NULL, 
	blackout VARCHAR(255) NOT NULL, 
	partition SMALLINT NOT NULL, 
	PRIMARY KEY (namespace, schedule, blackout)
);
CREATE TABLE celery_wheel_blackouts (
	namespace VARCHAR(64) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	periods TEXT NOT NULL, 
	changed_us BIGINT NOT NULL, 
	PRIMARY KEY (namespace, name)
);
CREATE TABLE celery_wheel_expectations (
	namespace VARCHAR(64) NOT NULL, 
	run VARCHAR(36) NOT NULL, 
	keyword VARCHAR(16) NOT NULL, 
	partition SMALLINT NOT NULL, 
	by_us BIGINT NOT NULL, 
	is_broken BOOLEAN NOT NULL, 
	PRIMARY KEY (run, keyword)
);
CREATE TABLE celery_wheel_groups (
	namespace VARCHAR(64) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	PRIMARY KEY (namespace, name)
);
CREATE TABLE celery_wheel_holds (
	namespace VARCHAR(64) NOT NULL, 
	id BIGINT NOT NULL, 
	kind VARCHAR(10) NOT NULL, 
	name VARCHAR(255), 
	note TEXT NOT NULL, 
	until_us BIGINT, 
	PRIMARY KEY (namespace, id)
);
CREATE TABLE celery_wheel_imports (
	namespace VARCHAR(64) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	partition SMALLINT NOT NULL, 
	source VARCHAR(32) NOT NULL, 
	digest VARCHAR(32) NOT NULL, 
	paused BOOLEAN NOT NULL, 
	PRIMARY KEY (namespace, name)
);
CREATE TABLE celery_wheel_incidents (
	namespace VARCHAR(64) NOT NULL, 
	id VARCHAR(36) NOT NULL, 
	partition SMALLINT NOT NULL, 
	kind VARCHAR(10) NOT NULL, 
	at_us BIGINT NOT NULL, 
	task VARCHAR(255) NOT NULL, 
	due_us BIGINT NOT NULL, 
	schedule VARCHAR(255), 
	run VARCHAR(36), 
	cause VARCHAR(255), 
	number BIGINT NOT NULL, 
	is_gathered BOOLEAN NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "celery_wheel_incidents" VALUES('default','01b8dd58-e200-8000-8787-404bd27c5774',116,'failed',1893499200000000,'work',1893499200000000,NULL,'01b8dd58-e200-8000-85ed-44b3e92bb374','ValueError',1,0);
CREATE TABLE celery_wheel_kept_runs (
	namespace VARCHAR(64) NOT NULL, 
	schedule VARCHAR(255) NOT NULL, 
	partition SMALLINT NOT NULL, 
	runs TEXT NOT NULL, 
	PRIMARY KEY (namespace, schedule)
);
CREATE TABLE celery_wheel_key_locks (
	namespace VARCHAR(64) NOT NULL, 
	digest VARCHAR(32) NOT NULL, 
	used_us BIGINT NOT NULL, 
	run VARCHAR(36), 
	PRIMARY KEY (namespace, digest)
);
CREATE TABLE celery_wheel_limit_keys (
	namespace VARCHAR(64) NOT NULL, 
	digest VARCHAR(32) NOT NULL, 
	partition SMALLINT DEFAULT '0' NOT NULL, 
	limit_name VARCHAR(64) NOT NULL, 
	"key" VARCHAR(255), 
	running INTEGER NOT NULL, 
	reserved INTEGER NOT NULL, 
	waiting BIGINT NOT NULL, 
	next_start_us BIGINT NOT NULL, 
	look_us BIGINT, 
	PRIMARY KEY (digest)
);
CREATE TABLE celery_wheel_limit_places (
	namespace VARCHAR(64) NOT NULL, 
	ticket VARCHAR(48) NOT NULL, 
	partition SMALLINT DEFAULT '0' NOT NULL, 
	needs TEXT NOT NULL, 
	rank SMALLINT NOT NULL, 
	since_us BIGINT NOT NULL, 
	state VARCHAR(10) NOT NULL, 
	shares SMALLINT NOT NULL, 
	round BIGINT NOT NULL, 
	worker VARCHAR(255), 
	holder VARCHAR(48), 
	limit_name VARCHAR(64), 
	line VARCHAR(32), 
	lane VARCHAR(32), 
	PRIMARY KEY (ticket)
);
CREATE TABLE celery_wheel_limits (
	namespace VARCHAR(64) NOT NULL, 
	name VARCHAR(64) NOT NULL, 
	partition SMALLINT DEFAULT '0' NOT NULL, 
	seen_us BIGINT NOT NULL, 
	PRIMARY KEY (namespace, name)
);
CREATE TABLE celery_wheel_namespaces (
	namespace VARCHAR(64) NOT NULL, 
	store_id VARCHAR(36) NOT NULL, 
	position SMALLINT NOT NULL, 
	databases SMALLINT NOT NULL, 
	state VARCHAR(10) DEFAULT 'ready' NOT NULL, 
	move VARCHAR(32), 
	mover VARCHAR(40), 
	app VARCHAR(255), 
	authority VARCHAR(255), 
	mishap_us BIGINT DEFAULT '0' NOT NULL, 
	PRIMARY KEY (namespace)
);
INSERT INTO "celery_wheel_namespaces" VALUES('default','37a3566e-3efd-4a74-89f3-e6c1b9d68a0f',0,1,'ready',NULL,NULL,'shop',NULL,0);
CREATE TABLE celery_wheel_nodes (
	namespace VARCHAR(64) NOT NULL, 
	id VARCHAR(255) NOT NULL, 
	started_us BIGINT NOT NULL, 
	defined_us BIGINT NOT NULL, 
	seen_us BIGINT NOT NULL, 
	expires_us BIGINT NOT NULL, 
	report TEXT NOT NULL, 
	PRIMARY KEY (namespace, id)
);
CREATE TABLE celery_wheel_partitions (
	namespace VARCHAR(64) NOT NULL, 
	partition SMALLINT NOT NULL, 
	owner VARCHAR(255), 
	epoch BIGINT DEFAULT '0' NOT NULL, holds_version BIGINT, 
	PRIMARY KEY (namespace, partition)
);
INSERT INTO "celery_wheel_partitions" VALUES('default',0,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',1,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',2,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',3,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',4,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',5,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',6,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',7,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',8,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',9,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',10,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',11,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',12,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',13,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',14,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',15,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',16,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',17,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',18,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',19,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',20,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',21,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',22,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',23,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',24,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',25,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',26,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',27,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',28,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',29,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',30,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',31,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',32,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',33,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',34,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',35,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',36,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',37,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',38,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',39,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',40,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',41,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',42,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',43,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',44,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',45,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',46,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',47,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',48,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',49,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',50,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',51,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',52,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',53,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',54,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',55,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',56,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',57,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',58,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',59,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',60,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',61,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',62,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',63,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',64,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',65,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',66,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',67,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',68,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',69,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',70,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',71,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',72,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',73,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',74,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',75,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',76,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',77,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',78,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',79,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',80,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',81,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',82,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',83,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',84,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',85,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',86,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',87,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',88,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',89,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',90,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',91,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',92,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',93,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',94,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',95,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',96,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',97,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',98,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',99,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',100,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',101,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',102,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',103,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',104,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',105,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',106,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',107,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',108,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',109,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',110,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',111,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',112,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',113,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',114,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',115,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',116,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',117,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',118,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',119,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',120,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',121,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',122,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',123,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',124,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',125,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',126,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',127,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',128,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',129,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',130,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',131,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',132,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',133,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',134,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',135,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',136,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',137,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',138,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',139,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',140,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',141,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',142,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',143,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',144,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',145,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',146,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',147,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',148,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',149,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',150,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',151,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',152,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',153,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',154,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',155,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',156,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',157,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',158,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',159,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',160,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',161,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',162,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',163,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',164,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',165,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',166,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',167,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',168,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',169,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',170,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',171,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',172,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',173,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',174,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',175,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',176,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',177,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',178,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',179,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',180,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',181,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',182,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',183,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',184,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',185,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',186,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',187,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',188,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',189,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',190,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',191,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',192,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',193,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',194,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',195,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',196,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',197,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',198,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',199,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',200,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',201,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',202,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',203,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',204,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',205,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',206,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',207,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',208,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',209,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',210,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',211,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',212,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',213,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',214,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',215,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',216,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',217,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',218,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',219,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',220,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',221,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',222,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',223,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',224,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',225,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',226,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',227,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',228,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',229,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',230,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',231,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',232,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',233,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',234,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',235,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',236,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',237,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',238,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',239,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',240,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',241,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',242,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',243,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',244,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',245,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',246,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',247,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',248,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',249,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',250,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',251,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',252,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',253,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',254,NULL,1,NULL);
INSERT INTO "celery_wheel_partitions" VALUES('default',255,NULL,1,NULL);
CREATE TABLE celery_wheel_revision (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT celery_wheel_revision_pkc PRIMARY KEY (version_num)
);
INSERT INTO "celery_wheel_revision" VALUES('0002');
CREATE TABLE celery_wheel_revocations (
	namespace VARCHAR(64) NOT NULL, 
	id VARCHAR(36) NOT NULL, 
	partition SMALLINT NOT NULL, 
	run VARCHAR(36) NOT NULL, 
	attempt INTEGER NOT NULL, 
	action VARCHAR(10) NOT NULL, 
	look_us BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE celery_wheel_runs (
	namespace VARCHAR(64) NOT NULL, 
	id VARCHAR(36) NOT NULL, 
	partition SMALLINT NOT NULL, 
	rank SMALLINT NOT NULL, 
	attempt INTEGER NOT NULL, 
	due_us BIGINT NOT NULL, 
	schedule VARCHAR(255), 
	shard INTEGER, 
	task VARCHAR(255) NOT NULL, 
	policy TEXT NOT NULL, 
	call TEXT, 
	live BOOLEAN NOT NULL, 
	message BLOB, 
	retry_message BLOB, 
	retry_attempt INTEGER, 
	replayed_attempt INTEGER, 
	retried INTEGER DEFAULT '0' NOT NULL, 
	acks_late BOOLEAN, 
	is_part BOOLEAN, 
	task_id VARCHAR(255), 
	"key" VARCHAR(255), 
	pending BOOLEAN, 
	state VARCHAR(10) NOT NULL, 
	look_us BIGINT, 
	queue VARCHAR(255), 
	worker VARCHAR(255), 
	created_us BIGINT NOT NULL, 
	sent_us BIGINT, 
	started_us BIGINT, 
	finished_us BIGINT, 
	error TEXT, 
	workflow_run VARCHAR(36), 
	step VARCHAR(255), 
	counted VARCHAR(10), 
	result TEXT, start_by_us BIGINT, expires_after_us BIGINT, "exclusive" BOOLEAN, held_by VARCHAR(10), own_retry_attempt INTEGER, resends INTEGER DEFAULT '0' NOT NULL, deaths INTEGER DEFAULT '0' NOT NULL, redelivered BOOLEAN, stopping_until_us BIGINT, "group" VARCHAR(255), trace_id VARCHAR(32), trace TEXT, attempt_log BLOB, 
	PRIMARY KEY (id)
);
INSERT INTO "celery_wheel_runs" VALUES('default','01b8dd58-e200-8000-8ddd-1d99af33feab',171,2,0,1893499200000000,NULL,NULL,'work','{}',NULL,0,X'31482CC0D5CF678B06DB024F6F832D351A182659A4A4985AE8A61A1918E85A1880889494145DC3144BCBC43463E3B4D4C424503095E71765036988174124EE540B550A4DB9C45A30385237B1AE259403D453F2F352D57588CB084686A646860E65B9A070A66F8620D6BBC899C628D1C0CC34D9C248D7D4D8C240D7D820CD54D732D9220DC84A4C34B03030364F4B34C799B19440E1A244C5EC0500B2340924',NULL,NULL,NULL,0,NULL,NULL,NULL,'done',NULL,'succeeded',NULL,'celery',NULL,1893499200000000,NULL,NULL,1893499200000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "celery_wheel_runs" VALUES('default','01b8dd58-e200-8000-85ed-44b3e92bb374',116,2,0,1893499200000000,NULL,NULL,'work','{}',NULL,0,X'31482CC0D5CF678B06DB024F6F832D351A182659A4A4985AE8A61A1918E85A188008D3D4145D139324E3544BA3A424637313503095E71765036988174124EE540B550A4DB9C45A30385237B1AE259403D4938AF2B353F3D47588CB0A4686A646860E65B9A090A66F9620D6C3C8D9C628D1C0CC34D9C248D7D4D8C240D7D820CD54D732D9220DC84A4C34B03030364F4B34C799B5942021A344C52C0600D75507D6',NULL,NULL,NULL,0,NULL,NULL,NULL,'broken',NULL,'failed',NULL,'celery',NULL,1893499200000000,NULL,NULL,1893499200000000,'ValueError: no',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "celery_wheel_runs" VALUES('default','01b8dd8f-d080-8000-8b18-d76db5f9ff47',71,2,0,1893502800000000,'every',NULL,'work','{"retries":2}','[["every"],{},{}]',0,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,'untracked',NULL,'celery',NULL,1893502800000000,1893502800000000,NULL,1893502800000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "celery_wheel_runs" VALUES('default','01b8dde2-3640-8000-80d4-cb249cba309b',155,2,0,1893508200000000,NULL,NULL,'work','{}',NULL,0,X'31482CC0D5CF678B06DB024F6F832D351A182659A4A4A41AE91A9B9918E85A181880881413DDE4242313CBE4A4446303CB24503095E71765036988174124EE540B550A4DB9C45A30385237B1AE259403D453624A0D0C522D731233D575B06507F5C412752B8594C4925450B6D38331348C0C8C8169DC10828CC0E5464955665E5ABE2D4C891E4843557E5EAA5E6949B22666B632323435327428CB05C51A7DB317B181879C058D120DCC4C932D8C744D8D2D0C748D0DD24C752D932DD280ACC444030B0363F3B44473904FB066532544282B81B2AC5222A80CA9568A8F2FA92C488D8F07729460C10632243EBE2C31A7142A010A695D0343200A3134B2323000226D30092EE9A991F501A3CB34C5',NULL,NULL,NULL,0,NULL,NULL,NULL,'delay',1,'waiting',1893508200000000,'celery',NULL,1893504600000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "celery_wheel_runs" VALUES('default','01b8de19-24c0-8000-8767-3365a639daca',202,2,0,1893511800000000,NULL,NULL,'celery.chain','{}','[[],{"tasks":[{"task":"work","args":["chain"],"kwargs":{},"options":{},"subtask_type":null,"immutable":false},{"task":"work","args":[],"kwargs":{},"options":{},"subtask_type":null,"immutable":false}]},{}]',0,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,'chain',1,'waiting',1893511800000000,NULL,NULL,1893504600000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "celery_wheel_runs" VALUES('default','01b8ddab-47c0-8000-8743-c3a1670cfed9',217,2,0,1893515400000000,NULL,NULL,'work','{}',NULL,0,X'31482CC0D5CF678B06DB024F6F832D351A182659A4A42426E99A98271BE85A18180009731363DD64E34443337383E4B4D4144B503095E717650369430B4B6353435313A03A30209482A1DAA0A99858CBB0A77425230363035D0343200A3134B73236B03230D0363004922007D22D0310EB090299245A3D39BF34AF0498A3F3D463411E20985F8C0C4D8D0C1DCA72418AE99B6F88F53272DE324A3430334DB630D23535B630D035364833D5B54CB64803B212130D2C0C8CCDD312CD413EC19AFF8079171A364A54CC8A0054EC1135',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,'waiting',1893515400000000,'celery',NULL,1893504600000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "celery_wheel_runs" VALUES('default','01b8ddab-47c0-8000-898b-7673f18a7118',24,2,0,1893504600000000,NULL,NULL,'work','{}','{"workflow":"flow","workflow_run":"01b8ddab-47c0-8000-86e5-56c6f0c97e18","step":"first","schedule":null,"call":"[[],{},{}]","input":"{\"video\":7}","needs":{},"is_needed":true}',0,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,'succeeded',NULL,NULL,NULL,1893504600000000,NULL,NULL,1893504600000000,NULL,'01b8ddab-47c0-8000-86e5-56c6f0c97e18','first','succeeded','42',NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "celery_wheel_runs" VALUES('default','01b8ddab-47c0-8000-800a-49982adb3718',24,2,0,1893504600000000,NULL,0,'work','{"shards":2}','{"workflow":"flow","workflow_run":"01b8ddab-47c0-8000-86e5-56c6f0c97e18","step":"then","schedule":null,"call":"[[],{},{}]","input":"{\"video\":7}","needs":{"first":null},"is_needed":false}',0,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,'waiting',1893504600000000,NULL,NULL,1893504600000000,NULL,NULL,NULL,NULL,'01b8ddab-47c0-8000-86e5-56c6f0c97e18','then',NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "celery_wheel_runs" VALUES('default','01b8ddab-47c0-8001-8aeb-5c9807415c18',24,2,0,1893504600000000,NULL,1,'work','{"shards":2}','{"workflow":"flow","workflow_run":"01b8ddab-47c0-8000-86e5-56c6f0c97e18","step":"then","schedule":null,"call":"[[],{},{}]","input":"{\"video\":7}","needs":{"first":null},"is_needed":false}',0,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,'waiting',1893504600000000,NULL,NULL,1893504600000000,NULL,NULL,NULL,NULL,'01b8ddab-47c0-8000-86e5-56c6f0c97e18','then',NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE celery_wheel_samples (
	namespace VARCHAR(64) NOT NULL, 
	at_us BIGINT NOT NULL, 
	node VARCHAR(255) NOT NULL, 
	sent INTEGER NOT NULL, 
	missed BIGINT NOT NULL, 
	median_lateness_us BIGINT NOT NULL, 
	p99_lateness_us BIGINT NOT NULL, 
	PRIMARY KEY (namespace, at_us, node)
);
CREATE TABLE celery_wheel_schedules (
	namespace VARCHAR(64) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	partition SMALLINT NOT NULL, 
	"group" VARCHAR(255), 
	task VARCHAR(255) NOT NULL, 
	calendar TEXT NOT NULL, 
	policy TEXT NOT NULL, 
	call TEXT NOT NULL, 
	rank SMALLINT NOT NULL, 
	live BOOLEAN NOT NULL, 
	created_us BIGINT NOT NULL, 
	changed_us BIGINT NOT NULL, 
	note TEXT, 
	retired_us BIGINT, 
	error TEXT, 
	failures INTEGER DEFAULT '0' NOT NULL, 
	state VARCHAR(10) NOT NULL, 
	due_us BIGINT, 
	last_us BIGINT, 
	fired BIGINT NOT NULL, 
	missed BIGINT NOT NULL, 
	skipped BIGINT NOT NULL, 
	look_us BIGINT, turn_us BIGINT, has_held_runs BOOLEAN, 
	PRIMARY KEY (namespace, name)
);
INSERT INTO "celery_wheel_schedules" VALUES('default','custom',155,'beat_schedule','work','{"custom":"shop.Never"}','{}','[[],{},{}]',2,1,1893499200000000,1893499200000000,NULL,NULL,NULL,0,'active',NULL,NULL,0,0,0,NULL,NULL,NULL);
INSERT INTO "celery_wheel_schedules" VALUES('default','every',71,NULL,'work','{"every":"1h"}','{"retries":2}','[["every"],{},{}]',2,0,1893499200000000,1893499200000000,NULL,NULL,NULL,0,'active',1893506400000000,1893502800000000,1,0,0,1893506400000000,NULL,NULL);
INSERT INTO "celery_wheel_schedules" VALUES('default','cron',248,NULL,'work','{"cron":"0 9 * * *","tz":"Asia/Tokyo"}','{"retries":2}','[["cron"],{},{}]',2,0,1893499200000000,1893499200000000,NULL,NULL,NULL,0,'active',1893542400000000,NULL,0,0,0,1893542400000000,NULL,NULL);
INSERT INTO "celery_wheel_schedules" VALUES('default','crontab',126,NULL,'work','{"crontab":"30 7 * * *","tz":"Europe/Paris"}','{"retries":2}','[["crontab"],{},{}]',2,0,1893499200000000,1893499200000000,NULL,NULL,NULL,0,'active',1893565800000000,NULL,0,0,0,1893565800000000,NULL,NULL);
INSERT INTO "celery_wheel_schedules" VALUES('default','once',208,NULL,'work','{"once":"2030-01-01T17:00:00+00:00"}','{"retries":2}','[["once"],{},{}]',2,0,1893499200000000,1893499200000000,NULL,NULL,NULL,0,'active',1893517200000000,NULL,0,0,0,1893517200000000,NULL,NULL);
INSERT INTO "celery_wheel_schedules" VALUES('default','solar',229,NULL,'work','{"solar":{"event":"sunrise","lat":48.85,"lon":2.35}}','{"retries":2}','[["solar"],{},{}]',2,0,1893499200000000,1893499200000000,NULL,NULL,NULL,0,'active',1893570235000000,NULL,0,0,0,1893570235000000,NULL,NULL);
INSERT INTO "celery_wheel_schedules" VALUES('default','paused',155,NULL,'work','{"every":"5m"}','{"retries":2}','[["paused"],{},{}]',2,0,1893499200000000,1893499200000000,'Until the audit.',NULL,NULL,0,'paused',1893499500000000,NULL,0,0,0,NULL,NULL,NULL);
CREATE TABLE celery_wheel_spent (
	namespace VARCHAR(64) NOT NULL, 
	id VARCHAR(36) NOT NULL, 
	partition SMALLINT NOT NULL, 
	pruned_us BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE celery_wheel_version (
	version_num VARCHAR(32) NOT NULL, 
	PRIMARY KEY (version_num)
);
INSERT INTO "celery_wheel_version" VALUES('0001');
CREATE TABLE celery_wheel_workers (
	namespace VARCHAR(64) NOT NULL, 
	id VARCHAR(255) NOT NULL, 
	started_us BIGINT NOT NULL, 
	seen_us BIGINT NOT NULL, 
	expires_us BIGINT NOT NULL, 
	report TEXT NOT NULL, 
	PRIMARY KEY (namespace, id)
);
CREATE TABLE celery_wheel_workflow_runs (
	namespace VARCHAR(64) NOT NULL, 
	id VARCHAR(36) NOT NULL, 
	partition SMALLINT NOT NULL, 
	workflow VARCHAR(255) NOT NULL, 
	version INTEGER NOT NULL, 
	graph TEXT NOT NULL, 
	input TEXT NOT NULL, 
	"key" VARCHAR(255), 
	schedule VARCHAR(255), 
	created_us BIGINT NOT NULL, 
	state VARCHAR(10) NOT NULL, 
	tallies TEXT NOT NULL, 
	finished_us BIGINT, 
	error TEXT, "group" VARCHAR(255), parent VARCHAR(36), trace TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "celery_wheel_workflow_runs" VALUES('default','01b8ddab-47c0-8000-86e5-56c6f0c97e18',24,'flow',1,'[["first","work",[],"[[],{},{}]","{}",2,null,0],["then","work",["first"],"[[],{},{}]","{\"shards\":2}",2,2,0]]','{"video":7}','open',NULL,1893504600000000,'running','{"first": [1, 0, 0, 1893504600000000, null], "then": [0, 0, 0, null, null]}',NULL,NULL,NULL,NULL,NULL);
CREATE TABLE celery_wheel_workflows (
	namespace VARCHAR(64) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	version INTEGER NOT NULL, 
	graph TEXT NOT NULL, 
	"group" VARCHAR(255), 
	changed_us BIGINT NOT NULL, 
	PRIMARY KEY (namespace, name)
);
INSERT INTO "celery_wheel_workflows" VALUES('default','flow',1,'[["first","work",[],"[[],{},{}]","{}",2,null,0],["then","work",["first"],"[[],{},{}]","{\"shards\":2}",2,2,0]]',NULL,1893504600000000);
CREATE INDEX celery_wheel_schedules_group ON celery_wheel_schedules ("group", namespace, name) WHERE "group" IS NOT NULL;
CREATE INDEX celery_wheel_schedules_look ON celery_wheel_schedules (rank, namespace, look_us, name, partition) WHERE look_us IS NOT NULL;
CREATE INDEX celery_wheel_schedules_state ON celery_wheel_schedules (state, namespace, name);
CREATE INDEX celery_wheel_schedules_task ON celery_wheel_schedules (task, namespace, name);
CREATE UNIQUE INDEX celery_wheel_runs_key ON celery_wheel_runs ("key", namespace, pending) WHERE "key" IS NOT NULL;
CREATE INDEX celery_wheel_runs_look ON celery_wheel_runs (rank, namespace, look_us, id, partition) WHERE look_us IS NOT NULL;
CREATE INDEX celery_wheel_runs_schedule ON celery_wheel_runs (schedule, namespace, due_us) WHERE schedule IS NOT NULL;
CREATE INDEX celery_wheel_runs_state ON celery_wheel_runs (state, namespace, due_us, id, schedule);
CREATE INDEX celery_wheel_runs_task_id ON celery_wheel_runs (task_id) WHERE task_id IS NOT NULL;
CREATE UNIQUE INDEX celery_wheel_workflow_runs_key ON celery_wheel_workflow_runs ("key", namespace, workflow);
CREATE INDEX celery_wheel_workflow_runs_state ON celery_wheel_workflow_runs (state, namespace, created_us);
CREATE INDEX celery_wheel_workflow_runs_workflow ON celery_wheel_workflow_runs (workflow, namespace, created_us);
CREATE INDEX celery_wheel_spent_pruned ON celery_wheel_spent (pruned_us);
CREATE INDEX celery_wheel_key_locks_used ON celery_wheel_key_locks (used_us);
CREATE INDEX celery_wheel_blackout_uses_blackout ON celery_wheel_blackout_uses (blackout, namespace);
CREATE INDEX celery_wheel_expectations_by ON celery_wheel_expectations (namespace, by_us);
CREATE INDEX celery_wheel_incidents_kind ON celery_wheel_incidents (kind, namespace, at_us);
CREATE INDEX celery_wheel_incidents_gathered ON celery_wheel_incidents (is_gathered, namespace, at_us);
CREATE INDEX celery_wheel_runs_group ON celery_wheel_runs ("group", namespace, due_us) WHERE "group" IS NOT NULL;
CREATE INDEX celery_wheel_workflow_runs_group ON celery_wheel_workflow_runs ("group", namespace, created_us) WHERE "group" IS NOT NULL;
CREATE INDEX celery_wheel_runs_task ON celery_wheel_runs (task, namespace, due_us);
CREATE INDEX celery_wheel_limit_keys_look ON celery_wheel_limit_keys (look_us) WHERE look_us IS NOT NULL;
CREATE INDEX celery_wheel_limit_places_holder ON celery_wheel_limit_places (holder) WHERE holder IS NOT NULL;
CREATE INDEX celery_wheel_limit_places_oldest ON celery_wheel_limit_places (limit_name, namespace, since_us) WHERE limit_name IS NOT NULL;
CREATE INDEX celery_wheel_limit_places_line ON celery_wheel_limit_places (line, rank, round, since_us, ticket) WHERE line IS NOT NULL;
CREATE INDEX celery_wheel_limit_places_lane ON celery_wheel_limit_places (lane, round) WHERE lane IS NOT NULL;
COMMIT;
