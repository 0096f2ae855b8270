BEGIN TRANSACTION;
CREATE TABLE records (
    key TEXT PRIMARY KEY, operator TEXT NOT NULL, config TEXT NOT NULL,
    seconds REAL NOT NULL, heuristic_seconds REAL NOT NULL
);
INSERT INTO "records" VALUES('0920a5d0ab86e2241baae7ff6c0a6486','matmul(float32[48, 64], float32[64, 40])','{"choices": {"0.contraction.0": {"columns": 1024, "depth": 768, "packs_once": false, "rows": 24, "tile_rows": 6, "tile_vectors": 2}, "0.layout.0": {"depth_parts": 1, "swapped": false}}, "version": 1}',1.57899999919663969194e-05,1.57899999919663969194e-05);
CREATE TABLE trials (
    key TEXT NOT NULL, compiler TEXT NOT NULL, config TEXT NOT NULL, ratio REAL,
    PRIMARY KEY (key, config)
);
INSERT INTO "trials" VALUES('0920a5d0ab86e2241baae7ff6c0a6486','61bcda0d757c2adb847fced1255beddb','{"choices": {"0.contraction.0": {"columns": 1024, "depth": 768, "packs_once": false, "rows": 24, "tile_rows": 5, "tile_vectors": 2}, "0.layout.0": {"depth_parts": 1, "swapped": false}}, "version": 1}',1.00430560471458329985e+00);
INSERT INTO "trials" VALUES('0920a5d0ab86e2241baae7ff6c0a6486','61bcda0d757c2adb847fced1255beddb','{"choices": {"0.contraction.0": {"columns": 32, "depth": 768, "packs_once": false, "rows": 1152, "tile_rows": 5, "tile_vectors": 2}, "0.layout.0": {"depth_parts": 1, "swapped": true}}, "version": 1}',1.00557996639046121067e+00);
INSERT INTO "trials" VALUES('0920a5d0ab86e2241baae7ff6c0a6486','61bcda0d757c2adb847fced1255beddb','{"choices": {"0.contraction.0": {"columns": 1024, "depth": 768, "packs_once": false, "rows": 24, "tile_rows": 6, "tile_vectors": 1}, "0.layout.0": {"depth_parts": 1, "swapped": false}}, "version": 1}',1.19584325927620693796e+00);
COMMIT;
PRAGMA user_version = 1;
