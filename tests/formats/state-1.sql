-- state.db in format 1, after a crash. Never edit this: add a file for each new format.
CREATE TABLE run (running INTEGER NOT NULL, crashed_at INTEGER);
CREATE TABLE meters (
    provider TEXT, name TEXT, scope TEXT,
    meter TEXT NOT NULL, prepaid INTEGER NOT NULL, idle_at INTEGER NOT NULL,
    PRIMARY KEY (provider, name, scope));
CREATE TABLE gates (
    provider TEXT, scope TEXT, gate TEXT NOT NULL, idle_at INTEGER NOT NULL,
    PRIMARY KEY (provider, scope));
CREATE INDEX gates_by_end ON gates (idle_at);
CREATE TABLE incidents (id TEXT NOT NULL UNIQUE, incident TEXT NOT NULL);
PRAGMA user_version = 1;

INSERT INTO run VALUES (1, NULL);
INSERT INTO meters VALUES ('api', 'a', 'account=a', '{
    "shape": 86400000000,
    "log": {"entries": [[1799233200000000, 0, 3000000]], "usage": [[0, 3000000]]},
    "deficit": {"lanes": [[0, 0.0]], "at": 1799146800000000},
    "next_turn": 0,
    "watch": {
        "flying": {"entries": [], "usage": []},
        "seen": {"remaining": 7000000, "until": 1799150400000000, "received": 1799146800000000,
                 "resets_at": 1799150400000000, "dated": 1799146800000000}}
}', 1000000, 1799233200000000);
INSERT INTO gates VALUES ('api', 'account=b', '{
    "pause": {"since": 1799146800000000, "until": 1799147400000000, "exhausted": false,
              "held": false, "doublings": 0, "replies": 1, "probe": null},
    "ramp": {"since": 1799146700000000, "until": 1799146703000000, "next_turn": 1799146700000000,
             "sent": 1, "answered": 1},
    "operator": {"since": 1799146800000000, "until": 9000000000000000, "reason": "migration"}
}', 9000000000000000);
INSERT INTO incidents VALUES ('06645081e9ac00000001', '{
    "id": "06645081e9ac00000001", "received_at": "2027-01-05T11:00:00Z", "policy_revision": "r",
    "provider": "api", "account": "b", "caller": "app", "method": "GET",
    "route": "GET /items/{id}", "query": ["page"],
    "observed": {"status": 429, "retry_after": ["600"], "read_as": "seconds", "wait_seconds": 600.0,
                 "date": "Tue, 05 Jan 2027 11:00:00 GMT", "calls_per_second": 2.0, "in_flight": 1,
                 "queue_oldest_seconds": 0.0},
    "decided": {"rule": null, "exhausted": false, "scope": "account=b", "scope_declared": false,
                "decision": "defer", "review": false, "resume_at": "2027-01-05T11:10:00Z"}
}');
