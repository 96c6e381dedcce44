-- The secret under which the calls that have not ended are sealed.
CREATE TABLE secret (id TEXT NOT NULL);
INSERT INTO secret VALUES ('');

CREATE TABLE calls (
    serial INTEGER PRIMARY KEY AUTOINCREMENT,
    reference TEXT NOT NULL UNIQUE,
    provider TEXT NOT NULL,
    backlog TEXT NOT NULL,
    about TEXT NOT NULL,
    proof BLOB NOT NULL,
    idempotency_key TEXT,
    supersede_key TEXT,
    -- Times and spans are in microseconds.
    submitted INTEGER NOT NULL,
    eligible INTEGER NOT NULL,
    deadline INTEGER NOT NULL,
    keep INTEGER NOT NULL,
    ended INTEGER,
    -- When a waiting call expires, or an ended one is forgotten.
    due INTEGER,
    state TEXT NOT NULL,
    reason TEXT NOT NULL,
    detail TEXT NOT NULL DEFAULT '',
    attempts INTEGER NOT NULL DEFAULT 0,
    setbacks INTEGER NOT NULL DEFAULT 0,
    status INTEGER,
    size INTEGER NOT NULL,
    repeatable INTEGER NOT NULL DEFAULT 0,
    -- A newer call took its supersede key while it ran.
    outdated INTEGER NOT NULL DEFAULT 0,
    review INTEGER NOT NULL DEFAULT 0);
CREATE INDEX calls_waiting ON calls (backlog, serial) WHERE state = 'waiting';
CREATE INDEX calls_by_state ON calls (state, provider, serial);
CREATE INDEX calls_for_review ON calls (provider, serial) WHERE review;
CREATE INDEX calls_due ON calls (due) WHERE due IS NOT NULL;
CREATE UNIQUE INDEX calls_by_idempotency_key ON calls (idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE UNIQUE INDEX calls_by_supersede_key ON calls (supersede_key) WHERE supersede_key IS NOT NULL;

-- The sealed request, and once the call has ended the sealed reply.
CREATE TABLE contents (serial INTEGER PRIMARY KEY, sealed BLOB NOT NULL);

-- These two follow calls, so that nothing has to count them.
CREATE TABLE tallies (
    provider TEXT, state TEXT, calls INTEGER NOT NULL, size INTEGER NOT NULL,
    PRIMARY KEY (provider, state)) WITHOUT ROWID;
CREATE TABLE backlogs (
    provider TEXT, backlog TEXT, calls INTEGER NOT NULL,
    PRIMARY KEY (provider, backlog)) WITHOUT ROWID;

CREATE VIEW counted AS SELECT provider, backlog, state, 0 AS calls, size FROM calls;
CREATE TRIGGER count INSTEAD OF INSERT ON counted BEGIN
    INSERT INTO tallies VALUES (new.provider, new.state, new.calls, new.size)
        ON CONFLICT DO UPDATE SET calls = calls + new.calls, size = size + new.size;
    INSERT INTO backlogs SELECT new.provider, new.backlog, new.calls WHERE new.state = 'waiting'
        ON CONFLICT DO UPDATE SET calls = calls + new.calls;
    DELETE FROM backlogs WHERE provider = new.provider AND backlog = new.backlog AND calls = 0;
END;
CREATE TRIGGER added AFTER INSERT ON calls BEGIN
    INSERT INTO counted VALUES (new.provider, new.backlog, new.state, 1, new.size);
END;
CREATE TRIGGER moved AFTER UPDATE OF state, size ON calls BEGIN
    INSERT INTO counted VALUES (old.provider, old.backlog, old.state, -1, -old.size);
    INSERT INTO counted VALUES (new.provider, new.backlog, new.state, 1, new.size);
END;
CREATE TRIGGER forgotten AFTER DELETE ON calls BEGIN
    INSERT INTO counted VALUES (old.provider, old.backlog, old.state, -1, -old.size);
    DELETE FROM contents WHERE serial = old.serial;
END;
