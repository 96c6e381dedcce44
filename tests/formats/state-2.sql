-- state.db in format 2, after a crash. Never edit this: add a file for each new format.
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
CREATE TABLE learned (
    provider TEXT, name TEXT, scope TEXT, learned TEXT NOT NULL, at INTEGER NOT NULL,
    PRIMARY KEY (provider, name, scope));
PRAGMA user_version = 2;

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
INSERT INTO learned VALUES ('api', 'stated', 'account=a', '{"at": 1799146800000000, "stated": {"amount": 40000000, "window": 60000000, "refill": null}, "pools": {"own": "core", "endpoints": {"2419329048ecdc22": "search"}}}', 1799146800000000);
INSERT INTO learned VALUES ('api', 'inferred', 'account=a', '{"at": 1799146800000000, "stated": {"amount": null, "window": null, "refill": null}, "estimator": {"control": "cap", "value": 8.0, "burst": 8.0, "throttled": 193.0, "accepted": 120.0, "last_episode": 1799146790000000, "resumed": 1799146791000000, "changed": 1799146795000000, "held": 8.0, "failed": 9.0, "failures": 0, "settled": 8.0, "step": 0.05, "trial_calls": 0.0, "needs_long_trials": false, "rest": 60.0, "rests_until": 1799146855000000, "suspected_cap": 0.0, "short_runs": null, "cap_signs": 0, "cap_trials": 0, "ignored": 0, "last_run": {"began": 1799146787000000, "accepted": 112.0, "rate": 28.0, "in_flight": 8.0, "was_trial": true}, "strays": {"episodes": 1.3, "calls": 120.0, "runs": [112.0, 8.0]}}}', 1799146800000000);
