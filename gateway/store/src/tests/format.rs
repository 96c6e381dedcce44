//! Nodes of two releases share a store during an upgrade. So what is stored under a format's
//! version never changes: another layout takes another version, and another file here.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::tz::TimeZone;
use outpace_core::budget::{Observation, PauseUpdate};
use outpace_core::model::{Amount, Calendar, Kind, Limit, Period, ReserveId};
use outpace_core::testing::{START, account, api, claim, millis, observed, rate, request};
use serde_yaml::Value;

use super::{Server, throttle};
use crate::Store;
use outpace_core::learn::Control;

#[test]
fn what_redis_holds_is_format_1() {
    let server = Server::start();
    let mut rig = server.rig("outpace");
    let day = Calendar { period: Period::Day, zone: TimeZone::get("Europe/Madrid").unwrap() };
    let reserves = vec![(ReserveId::of("orders"), Amount::whole(2))];
    let limits = [
        Limit::new(
            "bucket",
            Kind::Bucket { refill: Amount::ONE, per: millis(1000) },
            Amount::whole(5),
        ),
        Limit { reserves, ..Limit::new("day", Kind::Quota(day), Amount::whole(10)) },
        observed(rate("minute", 10, 60_000)),
        Limit::new("slots", Kind::Concurrency, Amount::ONE),
    ];
    let request = request(limits.map(|limit| claim(&Arc::new(limit), 1)));
    let mut call = rig.take_at(0, &request, None).unwrap();
    let (remaining, lasts) = (Amount::whole(7), millis(30_000));
    let seen = Observation {
        remaining,
        lasts,
        reset_stated: true,
        resets_at: START + lasts,
        dated: START,
        admitted: START,
    };
    rig.revise(&mut call, |claim, correction| {
        correction.to.end = claim.limit.end_of(START.into());
        correction.observation = correction.to.in_flight_until.take().map(|_| seen);
    });
    assert!(rig.take_at(0, &request, Some(millis(1000))).is_none());
    rig.update_pause(PauseUpdate::Throttle(throttle(600_000), None));
    rig.update_pause(PauseUpdate::Pause { span: None, reason: "migration".into() });

    let keys: Vec<String> = server.query(&["KEYS", "*"]);
    let stored: BTreeMap<_, _> = keys.iter().map(|key| (key, read(&server, key))).collect();
    let stored = serde_yaml::to_string(&stored).unwrap().replace(rig.shared[0].node(), "NODE");
    let parse = |text| serde_yaml::from_str::<Value>(text).unwrap();
    let released = parse(include_str!("../../../../tests/formats/redis-1.yaml"));
    assert!(parse(&stored) == released, "Redis holds:\n{stored}");
}

#[test]
fn what_was_learned_in_format_1_opens_whole() {
    let server = Server::start();
    let sample = include_str!("../../../../tests/formats/redis-learned-1.txt");
    for line in sample.lines().filter(|line| !line.starts_with('#')) {
        let (field, value) = line.split_once(' ').unwrap();
        server.query::<u64>(&["HSET", "outpace:1:{api}:learned", field, value]);
    }
    assert_knows_the_sample(&*server.rig("outpace").nodes[0]);
}

/// The samples of both stores hold the same learned amounts.
pub fn assert_knows_the_sample(store: &dyn Store) {
    let learned = |limit: &str| {
        let learner = store.learners().find(&api().budget(limit, account("a"))).unwrap();
        learner.lock().learned().clone()
    };
    let (stated, estimator) = (learned("stated"), learned("inferred").estimator.unwrap());
    assert_eq!(
        (stated.stated.amount, stated.stated.window()),
        (Some(Amount::whole(40)), Some(millis(60_000)))
    );
    assert_eq!(stated.pools.unwrap().of("GET /search/code").unwrap(), "search");
    assert_eq!(
        (estimator.control, estimator.value, estimator.throttled),
        (Control::Cap, 8.0, 193.0)
    );
}

fn read(server: &Server, key: &str) -> Value {
    match server.query::<String>(&["TYPE", key]).as_str() {
        "string" => rmp_serde::from_slice(&server.query::<Vec<u8>>(&["GET", key])).unwrap(),
        "zset" => {
            let members: Vec<(Vec<u8>, f64)> =
                server.query(&["ZRANGE", key, "0", "-1", "WITHSCORES"]);
            let show =
                |(member, score): &(Vec<u8>, f64)| format!("{score} {}", member.escape_ascii());
            members.iter().map(show).collect()
        }
        // The nodes report on real time, so only the names of their fields can be pinned.
        _ => {
            let reports: Vec<Vec<u8>> = server.query(&["HVALS", key]);
            let report: BTreeMap<String, Value> = rmp_serde::from_slice(&reports[0]).unwrap();
            // An older node ignores this member, and a newer one does without it.
            report.into_keys().filter(|name| name != "share").collect()
        }
    }
}
