-- Who may list the call: `caller=NAME` or `credential=HASH`.
ALTER TABLE calls ADD COLUMN owner TEXT;
-- A keyed hash that the calls with one caller, provider and credential share.
ALTER TABLE calls ADD COLUMN credential TEXT;
-- Grows with each call that ends.
ALTER TABLE calls ADD COLUMN end_number INTEGER;
UPDATE calls SET owner = 'caller=' || json_extract(about, '$.caller');
UPDATE calls SET end_number = ended_calls.number
    FROM (SELECT serial, row_number() OVER (ORDER BY ended, serial) AS number
          FROM calls WHERE ended IS NOT NULL) AS ended_calls
    WHERE calls.serial = ended_calls.serial;
CREATE TABLE ends (last INTEGER NOT NULL);
INSERT INTO ends SELECT count(*) FROM calls;

DROP INDEX calls_waiting;
CREATE INDEX calls_waiting ON calls (backlog, serial)
    WHERE state = 'waiting' AND reason != 'credential_rejected';
CREATE INDEX calls_held ON calls (provider, backlog)
    WHERE state = 'waiting' AND reason = 'credential_rejected';
CREATE INDEX calls_by_credential ON calls (credential, serial) WHERE state = 'waiting';
CREATE INDEX calls_ended ON calls (owner, end_number) WHERE end_number IS NOT NULL;

-- The credentials that have lately drawn a 401. See `Rejections`.
CREATE TABLE rejections (
    credential TEXT PRIMARY KEY, count INTEGER NOT NULL, swept_to INTEGER, probe INTEGER,
    next_check INTEGER NOT NULL, kept_until INTEGER NOT NULL, due INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX rejections_due ON rejections (due);
