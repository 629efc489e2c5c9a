BEGIN TRANSACTION;
CREATE TABLE images (
        task_id INTEGER PRIMARY KEY,
        state TEXT NOT NULL DEFAULT 'waiting',  -- or embedded, unreadable, deleted
        row INTEGER UNIQUE,                     -- in the features file; kept for good
        due REAL DEFAULT 0,                     -- when to embed it; NULL for never
        place INTEGER NOT NULL,                 -- in the shuffle
        failures INTEGER NOT NULL DEFAULT 0,
        reason TEXT,
        stamp TEXT NOT NULL DEFAULT '',         -- of the file on disk when it was embedded
        browser_url TEXT,                       -- set where a browser can show the original
        created_at TEXT NOT NULL,               -- of the task
        url TEXT NOT NULL
    );
INSERT INTO "images" VALUES(1,'embedded',11,NULL,259193653882888,0,NULL,'246-1000000000','/data/local-files/?d=1.bmp','1970-01-01T00:00:01+00:00','/data/local-files/?d=1.bmp');
INSERT INTO "images" VALUES(2,'embedded',0,NULL,5378010965929,0,NULL,'246-2000000000','/data/local-files/?d=2.bmp','1970-01-01T00:00:02+00:00','/data/local-files/?d=2.bmp');
INSERT INTO "images" VALUES(3,'embedded',9,NULL,211353148797039,0,NULL,'246-3000000000','/data/local-files/?d=3.bmp','1970-01-01T00:00:03+00:00','/data/local-files/?d=3.bmp');
INSERT INTO "images" VALUES(4,'embedded',12,NULL,272489757839199,0,NULL,'246-4000000000','/data/local-files/?d=4.bmp','1970-01-01T00:00:04+00:00','/data/local-files/?d=4.bmp');
INSERT INTO "images" VALUES(5,'embedded',10,NULL,248764494795751,0,NULL,'246-5000000000','/data/local-files/?d=5.bmp','1970-01-01T00:00:05+00:00','/data/local-files/?d=5.bmp');
INSERT INTO "images" VALUES(6,'deleted',6,NULL,188459624148522,0,NULL,'246-6000000000','/data/local-files/?d=6.bmp','1970-01-01T00:00:06+00:00','/data/local-files/?d=6.bmp');
INSERT INTO "images" VALUES(7,'deleted',7,NULL,193394755715080,0,NULL,'246-7000000000','/data/local-files/?d=7.bmp','1970-01-01T00:00:07+00:00','/data/local-files/?d=7.bmp');
INSERT INTO "images" VALUES(8,'embedded',3,NULL,110291368485641,0,NULL,'246-8000000000','/data/local-files/?d=8.bmp','1970-01-01T00:00:08+00:00','/data/local-files/?d=8.bmp');
INSERT INTO "images" VALUES(9,'embedded',4,NULL,115275592417899,0,NULL,'246-8000000000','/data/local-files/?d=9.bmp','1970-01-01T00:00:09+00:00','/data/local-files/?d=9.bmp');
INSERT INTO "images" VALUES(10,'embedded',8,NULL,200044300931514,0,NULL,'246-10000000000','/data/local-files/?d=10.bmp','1970-01-01T00:00:10+00:00','/data/local-files/?d=10.bmp');
INSERT INTO "images" VALUES(11,'embedded',5,NULL,144593771089284,0,NULL,'',NULL,'1970-01-01T00:16:41+00:00','http://server.test/11.bmp');
INSERT INTO "images" VALUES(12,'embedded',1,NULL,7208308437817,0,NULL,'',NULL,'1970-01-01T00:16:42+00:00','http://server.test/12.bmp');
INSERT INTO "images" VALUES(13,'embedded',2,NULL,7880561375154,0,NULL,'',NULL,'1970-01-01T00:16:43+00:00','http://server.test/13.bmp');
INSERT INTO "images" VALUES(14,'embedded',13,NULL,228186516916326,0,NULL,'246-7000000000','/data/local-files/?d=7.bmp','1970-01-01T00:16:44+00:00','/data/local-files/?d=7.bmp');
CREATE TABLE meta (key TEXT PRIMARY KEY, value NOT NULL);
INSERT INTO "meta" VALUES('width',12);
INSERT INTO "meta" VALUES('updated_at','1970-01-01T00:16:44+00:00');
INSERT INTO "meta" VALUES('field','image');
CREATE TABLE reused (task_id INTEGER PRIMARY KEY, created_at TEXT NOT NULL);
CREATE TABLE tally (state TEXT PRIMARY KEY, images INTEGER NOT NULL DEFAULT 0);
INSERT INTO "tally" VALUES('waiting',0);
INSERT INTO "tally" VALUES('embedded',12);
INSERT INTO "tally" VALUES('unreadable',0);
CREATE INDEX images_due ON images (due, place) WHERE due IS NOT NULL;
CREATE INDEX images_unreadable ON images (task_id) WHERE state = 'unreadable';
CREATE INDEX images_removed ON images (row) WHERE state != 'embedded' AND row IS NOT NULL;
CREATE TRIGGER tally_insert AFTER INSERT ON images BEGIN
        UPDATE tally SET images = images + 1 WHERE state = new.state;
    END;
CREATE TRIGGER tally_update AFTER UPDATE OF state ON images BEGIN
        UPDATE tally SET images = images - 1 WHERE state = old.state;
        UPDATE tally SET images = images + 1 WHERE state = new.state;
    END;
COMMIT;
PRAGMA user_version = 1;
