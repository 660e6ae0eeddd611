BEGIN TRANSACTION;
CREATE TABLE alerts (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	"key" VARCHAR NOT NULL, 
	"check" VARCHAR NOT NULL, 
	transition VARCHAR NOT NULL, 
	severity VARCHAR NOT NULL, 
	part VARCHAR NOT NULL, 
	channel VARCHAR, 
	hold_reason VARCHAR NOT NULL, 
	raised_at DATETIME NOT NULL, 
	processed_at DATETIME, 
	incident_id BIGINT, 
	needs_diagnosis BOOLEAN NOT NULL, 
	summary TEXT NOT NULL, 
	quote TEXT NOT NULL, 
	cause TEXT NOT NULL, 
	prompt TEXT NOT NULL, lead_id BIGINT, headline TEXT DEFAULT '' NOT NULL, record_count INTEGER DEFAULT '0' NOT NULL, 
	UNIQUE ("key")
);
INSERT INTO "alerts" VALUES(1,'a','web','opened','error','',NULL,'','2027-01-04 10:00:00.123456',NULL,1,0,'Café ☕ is down: 100% of ''requests'' fail','','','',NULL,'',0);
CREATE TABLE anomaly_detectors (
	"check" VARCHAR NOT NULL, 
	state BLOB NOT NULL, 
	PRIMARY KEY ("check")
);
INSERT INTO "anomaly_detectors" VALUES('web',X'7801AB56CA4D2D29CA4C2E56B2AAAED5512A4ECC2DC8494D894F2C89078A18E819D40200CC310B8A');
CREATE TABLE breakers (
	collector VARCHAR NOT NULL, 
	failed_at DATETIME, 
	failures INTEGER NOT NULL, 
	cause TEXT NOT NULL, 
	PRIMARY KEY (collector)
);
INSERT INTO "breakers" VALUES('mail',NULL,1,'');
CREATE TABLE "button_targets" (
	id VARCHAR NOT NULL, 
	created_at DATETIME NOT NULL, 
	alert_ids JSON NOT NULL, 
	incident_ids JSON NOT NULL, 
	log_patterns JSON NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "button_targets" VALUES('s','2027-01-04 10:00:00.123456','[]','[1]','[]');
CREATE TABLE calls (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	purpose VARCHAR NOT NULL, 
	model VARCHAR NOT NULL, 
	state VARCHAR NOT NULL, 
	started_at DATETIME NOT NULL, 
	wake_id BIGINT, 
	input_tokens BIGINT NOT NULL, 
	output_tokens BIGINT NOT NULL, 
	usd FLOAT, 
	routine BOOLEAN NOT NULL
);
INSERT INTO "calls" VALUES(1,'diagnosis','m','reserved','2027-01-04 10:00:00.123456',NULL,0,0,0.0123,0);
CREATE TABLE "channel_queue_states" (
	channel VARCHAR NOT NULL, 
	address VARCHAR NOT NULL, 
	last_sent DATETIME, 
	throttled_until DATETIME, 
	replies_throttled_until DATETIME, 
	failing_since DATETIME, 
	retry_at DATETIME, 
	failures INTEGER NOT NULL, 
	permanent BOOLEAN NOT NULL, 
	error TEXT NOT NULL, 
	PRIMARY KEY (channel, address)
);
INSERT INTO "channel_queue_states" VALUES('ops','',NULL,NULL,NULL,NULL,NULL,2,0,'');
CREATE TABLE check_five_minutes (
	"check" VARCHAR NOT NULL, 
	start DATETIME NOT NULL, 
	last_at DATETIME NOT NULL, 
	probes INTEGER NOT NULL, 
	failures INTEGER NOT NULL, 
	worst VARCHAR NOT NULL, 
	metrics JSON NOT NULL, 
	ranges JSON DEFAULT '{}' NOT NULL, 
	up_s FLOAT DEFAULT '0' NOT NULL, 
	down_s FLOAT DEFAULT '0' NOT NULL, 
	maintenance_s FLOAT DEFAULT '0' NOT NULL, 
	PRIMARY KEY ("check", start)
)
 WITHOUT ROWID

;
INSERT INTO "check_five_minutes" VALUES('web','2027-01-04 10:00:00.000000','2027-01-04 10:00:00.123456',3,1,'error','{"ms":0.1}','{}',0.0,0.0,0.0);
CREATE TABLE check_hours (
	"check" VARCHAR NOT NULL, 
	start DATETIME NOT NULL, 
	worst VARCHAR NOT NULL, 
	last_at DATETIME NOT NULL, 
	probes INTEGER NOT NULL, 
	failures INTEGER NOT NULL, 
	metrics JSON NOT NULL, ranges JSON DEFAULT '{}' NOT NULL, up_s FLOAT DEFAULT '0' NOT NULL, down_s FLOAT DEFAULT '0' NOT NULL, maintenance_s FLOAT DEFAULT '0' NOT NULL, 
	PRIMARY KEY ("check", start)
)
 WITHOUT ROWID

;
INSERT INTO "check_hours" VALUES('web','2027-01-04 10:00:00.000000','error','2027-01-04 10:00:00.123456',3,1,'{"ms":0.1}','{}',0.0,0.0,0.0);
CREATE TABLE check_samples (
	"check" VARCHAR NOT NULL, 
	time DATETIME NOT NULL, 
	status VARCHAR NOT NULL, 
	metrics JSON NOT NULL, 
	PRIMARY KEY ("check", time)
)
 WITHOUT ROWID

;
INSERT INTO "check_samples" VALUES('web','2027-01-04 10:00:00.123456','error','{"ms":0.1}');
CREATE TABLE check_states (
	name VARCHAR NOT NULL, 
	type VARCHAR NOT NULL, 
	checked_at DATETIME NOT NULL, 
	since DATETIME NOT NULL, 
	every DATETIME NOT NULL, 
	reading JSON NOT NULL, 
	confirmation JSON NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "check_states" VALUES('web','http','2027-01-04 10:00:00.123456','2027-01-04 10:00:00.123456','1970-01-01 00:01:00.000000','{"status":"error","message":"Café ☕ is down: 100% of ''requests'' fail","data":{},"metrics":{},"cause":"","parts":[]}','{"pending_transition":"","streak":0,"started_at":null,"recent_results":"","required_count":3}');
CREATE TABLE collections (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	collector VARCHAR NOT NULL, 
	result VARCHAR NOT NULL, 
	digest VARCHAR NOT NULL, 
	started_at DATETIME NOT NULL, 
	day DATE NOT NULL, 
	attempts INTEGER NOT NULL, 
	found INTEGER NOT NULL, 
	seconds FLOAT NOT NULL, 
	private BOOLEAN NOT NULL, 
	cause TEXT NOT NULL
);
INSERT INTO "collections" VALUES(1,'mail','ok','','2027-01-04 10:00:00.123456','2027-01-04',0,0,0.0,0,'');
CREATE TABLE commitments (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	channel VARCHAR NOT NULL, 
	address VARCHAR NOT NULL, 
	due_at DATETIME NOT NULL, 
	created_at DATETIME NOT NULL, 
	reminded_at DATETIME, 
	snoozed_until DATETIME, 
	done_at DATETIME, 
	reminders INTEGER NOT NULL, 
	all_day BOOLEAN NOT NULL, 
	text TEXT NOT NULL
);
INSERT INTO "commitments" VALUES(1,'','','2027-01-04 10:00:00.123456','2027-01-04 10:00:00.123456',NULL,NULL,NULL,0,0,'Café ☕ is down: 100% of ''requests'' fail');
CREATE TABLE decisions (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	module_id VARCHAR NOT NULL, 
	decided_at DATETIME NOT NULL, 
	event_count INTEGER NOT NULL, 
	confidence FLOAT NOT NULL, 
	question TEXT NOT NULL, 
	triggering_events JSON NOT NULL, 
	signal_ids JSON NOT NULL
);
INSERT INTO "decisions" VALUES(1,'code','2027-01-04 10:00:00.123456',1,0.9,'Café ☕ is down: 100% of ''requests'' fail','[{"source":"filesystem","location":"/srv/app.py","delta_type":"modified","magnitude":1.0,"timestamp":1799056800.123456,"features":{}}]','[]');
CREATE TABLE diagnoses (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	"check" VARCHAR NOT NULL, 
	signature VARCHAR NOT NULL, 
	created_at DATETIME NOT NULL, 
	incident_id BIGINT, 
	text TEXT NOT NULL
);
INSERT INTO "diagnoses" VALUES(1,'web','','2027-01-04 10:00:00.123456',NULL,'Café ☕ is down: 100% of ''requests'' fail');
CREATE TABLE "diagnosis_requests" (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	outcome VARCHAR NOT NULL, 
	claimed_by VARCHAR, 
	created_at DATETIME NOT NULL, 
	finished_at DATETIME, 
	claimed_until DATETIME, 
	attempts INTEGER NOT NULL, 
	answer TEXT NOT NULL, 
	alert_ids JSON NOT NULL
);
INSERT INTO "diagnosis_requests" VALUES(1,'',NULL,'2027-01-04 10:00:00.123456',NULL,NULL,0,'','[1]');
CREATE TABLE event_subjects (
	subject VARCHAR NOT NULL, 
	event_id BIGINT NOT NULL, 
	PRIMARY KEY (subject, event_id)
)
 WITHOUT ROWID

;
INSERT INTO "event_subjects" VALUES('web',2);
INSERT INTO "event_subjects" VALUES('web',3);
CREATE TABLE events (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	type VARCHAR NOT NULL, 
	time DATETIME NOT NULL, 
	text TEXT NOT NULL, 
	subjects JSON NOT NULL, 
	data JSON NOT NULL
);
INSERT INTO "events" VALUES(2,'sample.made','2027-01-04 10:00:00.123456','Café ☕ is down: 100% of ''requests'' fail','["web"]','{}');
INSERT INTO "events" VALUES(3,'alert.opened','2027-01-04 10:00:00.123456','Café ☕ is down: 100% of ''requests'' fail','["web"]','{"check":"web","severity":"error","incident_id":1,"alert":1}');
CREATE TABLE hub_conversations (
	id VARCHAR NOT NULL, 
	type VARCHAR NOT NULL, 
	status VARCHAR NOT NULL, 
	resume_reason VARCHAR, 
	created_at DATETIME NOT NULL, 
	updated_at DATETIME NOT NULL, 
	parked_at DATETIME, 
	resume_at DATETIME, 
	resumed_at DATETIME, 
	participants JSON, 
	metadata JSON, 
	PRIMARY KEY (id)
)
 WITHOUT ROWID

;
INSERT INTO "hub_conversations" VALUES('talk','request','active',NULL,'2027-01-08 13:12:58.280226','2027-01-08 13:12:58.280226',NULL,NULL,NULL,NULL,NULL);
CREATE TABLE hub_messages (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	message_id VARCHAR NOT NULL, 
	conversation_id VARCHAR, 
	direction VARCHAR NOT NULL, 
	peer VARCHAR NOT NULL, 
	sender VARCHAR NOT NULL, 
	recipient VARCHAR NOT NULL, 
	type VARCHAR NOT NULL, 
	state VARCHAR NOT NULL, 
	created_at DATETIME NOT NULL, 
	settled_at DATETIME, 
	is_round BOOLEAN NOT NULL, 
	envelope TEXT NOT NULL
);
INSERT INTO "hub_messages" VALUES(1,'msg_01a2f56e-54a8-7d18-82d9-a13c06c7e8af','talk','out','far','near','far','request','queued','2027-01-08 13:12:58.280226',NULL,1,'{"protocol":"pulse/1.0","id":"msg_01a2f56e-54a8-7d18-82d9-a13c06c7e8af","conversationId":"talk","from":"near","to":"far","type":"request","timestamp":"2027-01-08T13:12:58.280Z","payload":{"body":"Caf\u00e9 \u2615 is down: 100% of ''requests'' fail"}}');
CREATE TABLE inbox (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	"key" VARCHAR NOT NULL, 
	channel VARCHAR NOT NULL, 
	address VARCHAR NOT NULL, 
	post_id VARCHAR NOT NULL, 
	thread_key VARCHAR NOT NULL, 
	reply_thread VARCHAR NOT NULL, 
	claimed_by VARCHAR, 
	received_at DATETIME NOT NULL, 
	done_at DATETIME, 
	claimed_until DATETIME, 
	attempts INTEGER NOT NULL, 
	notification_id BIGINT, 
	answer TEXT NOT NULL, 
	event JSON NOT NULL, 
	command JSON, 
	UNIQUE ("key")
);
INSERT INTO "inbox" VALUES(1,'q','ops','','','','',NULL,'2027-01-04 10:00:00.123456',NULL,NULL,0,NULL,'','{"key":"q","conversation":"C1","is_direct":false,"post_id":"","thread":"","user":"U1","user_name":"","text":"Café ☕ is down: 100% of ''requests'' fail","mentions_bot":false,"is_forwarded":false,"action":"","sent_at":"2027-01-04T10:00:00.123456Z"}',NULL);
CREATE TABLE incidents (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	"check" VARCHAR NOT NULL, 
	severity VARCHAR NOT NULL, 
	opened_at DATETIME NOT NULL, 
	notified_at DATETIME NOT NULL, 
	closed_at DATETIME, 
	acked_at DATETIME, 
	snoozed_until DATETIME, 
	transitions INTEGER NOT NULL, 
	reminders INTEGER NOT NULL, 
	recovery_delay_s FLOAT NOT NULL, 
	flapping BOOLEAN NOT NULL, 
	message TEXT NOT NULL, 
	cause TEXT NOT NULL, 
	note TEXT NOT NULL, 
	notified_conditions JSON NOT NULL
, lead_id BIGINT);
INSERT INTO "incidents" VALUES(1,'web','error','2027-01-04 10:00:00.123456','2027-01-04 10:00:00.123456',NULL,NULL,NULL,0,0,0.0,0,'Café ☕ is down: 100% of ''requests'' fail','503','','{}',NULL);
CREATE TABLE "key_values" (
	"key" VARCHAR NOT NULL, 
	value JSON NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "key_values" VALUES('sample/number',1799056800.1234567);
INSERT INTO "key_values" VALUES('sample/nothing','null');
INSERT INTO "key_values" VALUES('sample/digits','"42"');
INSERT INTO "key_values" VALUES('sample/nested','{"a":[1,true]}');
CREATE TABLE known_files (
	path BLOB NOT NULL, 
	size BIGINT NOT NULL, 
	modified_ns BIGINT NOT NULL, 
	inode BIGINT NOT NULL, 
	PRIMARY KEY (path)
)
 WITHOUT ROWID

;
INSERT INTO "known_files" VALUES(X'2F7372762FFF',1,4611686018427387904,3);
CREATE TABLE labels (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	module VARCHAR NOT NULL, 
	created_at DATETIME NOT NULL, 
	signal_id BIGINT, 
	useful BOOLEAN NOT NULL, 
	prediction_correct BOOLEAN, 
	example JSON NOT NULL, 
	UNIQUE (signal_id)
);
INSERT INTO "labels" VALUES(1,'code','2027-01-04 10:00:00.123456',1,1,1,'{"signal":{"source":"filesystem","location":"/srv/app.py","delta_type":"modified","magnitude":1.0,"timestamp":1799056800.123456,"features":{}},"before":[],"useful":true}');
CREATE TABLE log_counts (
	slot DATETIME NOT NULL, 
	"check" VARCHAR NOT NULL, 
	kind VARCHAR NOT NULL, 
	records BIGINT NOT NULL, 
	PRIMARY KEY (slot, "check", kind)
)
 WITHOUT ROWID

;
INSERT INTO "log_counts" VALUES('2027-01-04 10:00:00.000000','log','k',7);
CREATE TABLE "log_patterns" (
	"check" VARCHAR NOT NULL, 
	id VARCHAR NOT NULL, 
	reason VARCHAR NOT NULL, 
	first_seen DATETIME NOT NULL, 
	last_seen DATETIME NOT NULL, 
	notified_at DATETIME, 
	level INTEGER NOT NULL, 
	recurrence_count INTEGER NOT NULL, 
	count BIGINT NOT NULL, 
	notified_rate BIGINT NOT NULL, 
	minute BIGINT NOT NULL, 
	minute_count BIGINT NOT NULL, 
	system BOOLEAN NOT NULL, 
	muted BOOLEAN NOT NULL, 
	template TEXT NOT NULL, 
	sample TEXT NOT NULL, 
	position TEXT NOT NULL, notified_scope JSON DEFAULT '{}' NOT NULL, 
	PRIMARY KEY ("check", id)
);
INSERT INTO "log_patterns" VALUES('log','k','new','2027-01-04 10:00:00.123456','2027-01-04 10:00:00.123456',NULL,2,0,0,0,0,0,0,0,'*','Café ☕ is down: 100% of ''requests'' fail','','{}');
CREATE TABLE memories (
	namespace VARCHAR NOT NULL, 
	"key" VARCHAR NOT NULL, 
	changed_at DATETIME NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY (namespace, "key")
);
INSERT INTO "memories" VALUES('home','door','2027-01-04 10:00:00.123456','Café ☕ is down: 100% of ''requests'' fail');
CREATE TABLE notes (
	vault VARCHAR NOT NULL, 
	path VARCHAR NOT NULL, 
	written_at DATETIME NOT NULL, 
	digests JSON NOT NULL, 
	PRIMARY KEY (vault, path)
);
INSERT INTO "notes" VALUES('/vault','today.md','2027-01-04 10:00:00.123456','["abc"]');
CREATE TABLE "notifications" (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	"key" VARCHAR NOT NULL, 
	channel VARCHAR NOT NULL, 
	purpose VARCHAR NOT NULL, 
	failover_from VARCHAR NOT NULL, 
	address VARCHAR NOT NULL, 
	thread VARCHAR NOT NULL, 
	state VARCHAR NOT NULL, 
	claimed_by VARCHAR, 
	created_at DATETIME NOT NULL, 
	not_before DATETIME NOT NULL, 
	sent_at DATETIME, 
	claimed_until DATETIME, 
	attempts INTEGER NOT NULL, 
	wake_id BIGINT, 
	parent_id BIGINT, 
	failover_handled BOOLEAN NOT NULL, 
	rejected BOOLEAN NOT NULL, 
	error TEXT NOT NULL, 
	message JSON NOT NULL, 
	checks JSON NOT NULL, 
	incident_ids JSON NOT NULL, 
	post_ids JSON NOT NULL, 
	UNIQUE ("key", channel)
);
INSERT INTO "notifications" VALUES(1,'n','ops','alert','','','','pending',NULL,'2027-01-04 10:00:00.123456','2027-01-04 10:00:00.123456',NULL,NULL,0,NULL,NULL,0,0,'','{"title":"Café ☕ is down: 100% of ''requests'' fail","severity":null,"sections":[],"footer":"","url":"","buttons":[]}','[]','[1]','["C1/1.0"]');
CREATE TABLE posts (
	post_id VARCHAR NOT NULL, 
	notification_id BIGINT NOT NULL, 
	PRIMARY KEY (post_id, notification_id)
)
 WITHOUT ROWID

;
INSERT INTO "posts" VALUES('C1/1.0',1);
CREATE TABLE pulse_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT pulse_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "pulse_version" VALUES('0006');
CREATE TABLE session_notes (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	transcript VARCHAR NOT NULL, 
	project VARCHAR NOT NULL, 
	directory VARCHAR NOT NULL, 
	branch VARCHAR NOT NULL, 
	path VARCHAR NOT NULL, 
	ended_at DATETIME NOT NULL, 
	turns INTEGER NOT NULL, 
	turns_left_out INTEGER NOT NULL, 
	takeaways JSON NOT NULL, 
	fingerprints JSON NOT NULL
);
INSERT INTO "session_notes" VALUES(1,'/talks/1','app','/srv','main','','2027-01-04 10:00:00.123456',2,0,'{"title":"Café ☕ is down: 100% of ''requests'' fail","summary":"","decisions":[],"lessons":[],"open_ends":[]}','[]');
CREATE TABLE signals (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	module VARCHAR NOT NULL, 
	stage VARCHAR NOT NULL, 
	received_at DATETIME NOT NULL, 
	scored_at DATETIME, 
	decision_id BIGINT, 
	value FLOAT, 
	threshold FLOAT, 
	is_copy BOOLEAN NOT NULL, 
	location TEXT NOT NULL, 
	signal JSON NOT NULL, 
	score JSON
);
INSERT INTO "signals" VALUES(1,'code','high','2027-01-04 10:00:00.123456','2027-01-04 10:00:00.123456',NULL,0.9,0.65,0,'/srv/app.py','{"source":"filesystem","location":"/srv/app.py","delta_type":"modified","magnitude":1.0,"timestamp":1799056800.123456,"features":{}}','{"value":0.9,"reasons":[]}');
INSERT INTO "signals" VALUES(2,'code','waiting','2027-01-04 10:00:00.123456',NULL,NULL,NULL,NULL,0,'/srv/app.py','{"source":"filesystem","location":"/srv/app.py","delta_type":"modified","magnitude":1.0,"timestamp":1799056800.123456,"features":{}}',NULL);
CREATE TABLE threads (
	incident_id BIGINT NOT NULL, 
	channel VARCHAR NOT NULL, 
	notification_id BIGINT NOT NULL, 
	PRIMARY KEY (incident_id, channel)
);
INSERT INTO "threads" VALUES(1,'ops',1);
CREATE TABLE transcripts (
	transcript VARCHAR NOT NULL, 
	claimed_by VARCHAR, 
	claimed_until DATETIME, 
	attempts INTEGER NOT NULL, 
	size BIGINT NOT NULL, 
	read_to BIGINT NOT NULL, 
	PRIMARY KEY (transcript)
);
INSERT INTO "transcripts" VALUES('/talks/1',NULL,NULL,0,8589934592,8589934592);
CREATE TABLE weights (
	module VARCHAR NOT NULL, 
	last_label_id BIGINT NOT NULL, 
	content BLOB NOT NULL, 
	PRIMARY KEY (module)
);
INSERT INTO "weights" VALUES('code',1,X'000102030405060708090A0B0C0D0E0F101112131415161718191A1B1C1D1E1F202122232425262728292A2B2C2D2E2F303132333435363738393A3B3C3D3E3F404142434445464748494A4B4C4D4E4F505152535455565758595A5B5C5D5E5F606162636465666768696A6B6C6D6E6F707172737475767778797A7B7C7D7E7F808182838485868788898A8B8C8D8E8F909192939495969798999A9B9C9D9E9FA0A1A2A3A4A5A6A7A8A9AAABACADAEAFB0B1B2B3B4B5B6B7B8B9BABBBCBDBEBFC0C1C2C3C4C5C6C7C8C9CACBCCCDCECFD0D1D2D3D4D5D6D7D8D9DADBDCDDDEDFE0E1E2E3E4E5E6E7E8E9EAEBECEDEEEFF0F1F2F3F4F5F6F7F8F9FAFBFCFDFEFF');
CREATE TABLE windows (
	collector VARCHAR NOT NULL, 
	day DATE NOT NULL, 
	result VARCHAR NOT NULL, 
	settings_hash VARCHAR NOT NULL, 
	note VARCHAR NOT NULL, 
	collected_at DATETIME NOT NULL, 
	private BOOLEAN NOT NULL, 
	cause TEXT NOT NULL, 
	warnings JSON NOT NULL, 
	items JSON NOT NULL, 
	PRIMARY KEY (collector, day)
);
INSERT INTO "windows" VALUES('mail','2027-01-04','ok','','','2027-01-04 10:00:00.123456',0,'','[]','[{"id":"1","kind":"task","title":"Café ☕ is down: 100% of ''requests'' fail","detail":"","who":"","where":"","url":"","start":null,"end":null,"all_day":false,"busy":true,"due":null,"priority":"normal","bulk":false}]');
CREATE INDEX ix_alerts_incident_id ON alerts (incident_id);
CREATE INDEX ix_calls_started_at ON calls (started_at);
CREATE INDEX ix_collections_collector ON collections (collector);
CREATE INDEX ix_commitments_done_at ON commitments (done_at);
CREATE INDEX ix_decisions_module_id_id ON decisions (module_id, id);
CREATE INDEX ix_diagnoses_check_id ON diagnoses ("check", id);
CREATE INDEX ix_diagnoses_signature ON diagnoses (signature);
CREATE INDEX ix_events_time ON events (time);
CREATE INDEX ix_events_type_id ON events (type, id);
CREATE INDEX ix_hub_messages_conversation ON hub_messages (conversation_id, id);
CREATE UNIQUE INDEX ix_hub_messages_once ON hub_messages (message_id, peer, direction);
CREATE INDEX ix_hub_messages_unsettled ON hub_messages (peer, state, id) WHERE state = 'queued' OR state = 'hooked';
CREATE INDEX ix_inbox_done_at ON inbox (done_at);
CREATE INDEX ix_incidents_check_id ON incidents ("check", id);
CREATE INDEX ix_incidents_closed_at ON incidents (closed_at);
CREATE INDEX ix_known_files_inode ON known_files (inode);
CREATE INDEX ix_labels_module_id ON labels (module, id);
CREATE INDEX ix_session_notes_project ON session_notes (project);
CREATE INDEX ix_signals_module_id ON signals (module, id);
CREATE INDEX ix_signals_stage_module_id ON signals (stage, module, id);
CREATE INDEX ix_alerts_processed_at ON alerts (processed_at);
CREATE INDEX ix_inbox_post_id ON inbox (post_id);
CREATE INDEX ix_inbox_thread_key ON inbox (thread_key);
CREATE INDEX ix_log_patterns_check_last_seen ON log_patterns ("check", last_seen);
CREATE INDEX ix_notifications_claimed ON notifications (claimed_by) WHERE notifications.claimed_by IS NOT NULL;
CREATE INDEX ix_notifications_pending ON notifications (channel, id) WHERE notifications.state = 'pending';
CREATE INDEX ix_notifications_wake_id ON notifications (wake_id);
CREATE INDEX ix_diagnosis_requests_finished_at ON diagnosis_requests (finished_at);
CREATE INDEX ix_incidents_lead_id ON incidents (lead_id);
CREATE INDEX ix_alerts_lead_id ON alerts (lead_id);
CREATE INDEX ix_diagnosis_requests_created_at ON diagnosis_requests (created_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',3);
INSERT INTO "sqlite_sequence" VALUES('incidents',1);
INSERT INTO "sqlite_sequence" VALUES('alerts',1);
INSERT INTO "sqlite_sequence" VALUES('diagnosis_requests',1);
INSERT INTO "sqlite_sequence" VALUES('notifications',1);
INSERT INTO "sqlite_sequence" VALUES('calls',1);
INSERT INTO "sqlite_sequence" VALUES('diagnoses',1);
INSERT INTO "sqlite_sequence" VALUES('inbox',1);
INSERT INTO "sqlite_sequence" VALUES('signals',2);
INSERT INTO "sqlite_sequence" VALUES('labels',1);
INSERT INTO "sqlite_sequence" VALUES('decisions',1);
INSERT INTO "sqlite_sequence" VALUES('commitments',1);
INSERT INTO "sqlite_sequence" VALUES('collections',1);
INSERT INTO "sqlite_sequence" VALUES('session_notes',1);
INSERT INTO "sqlite_sequence" VALUES('hub_messages',1);
COMMIT;
