//! What is stored under a format's version never changes: another layout takes another version, another
//! file here, and a way to get from the old one to the new.

use outpace_core::budget::Ends;
use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::tz::TimeZone;
use outpace_core::budget::{Observation, PauseState, PauseUpdate};
use outpace_core::model::{Amount, Calendar, Kind, Limit, PauseKey, Period, ReserveId};
use outpace_core::testing::{START, account, api, claim, millis, observed, rate, request};
use serde_yaml::Value;

use super::{Call, Rig, Server, throttle};
use crate::Store;
use outpace_core::learn::Control;

#[test]
fn format_2_opens_whole() {
    let server = Server::start();
    let sample = include_str!("../../../../tests/formats/redis-2.txt");
    for line in sample.lines().filter(|line| !line.starts_with('#')) {
        run(&server, redis::Cmd::new().arg(line.split(' ').map(unescape).collect::<Vec<_>>()));
    }
    assert_holds_the_sample(&server, &mut server.rig("outpace"), 4);
}

/// Compares the pauses, and the first `limits` limits.
fn assert_holds_the_sample(server: &Server, opened: &mut Rig, limits: usize) {
    let mut same = server.rig("fresh");
    let _held = spend_as_in_the_samples(&mut same);
    for limit in &sample_limits()[..limits] {
        let readings = opened.readings(limit);
        assert!(readings.len() == 1 && readings == same.readings(limit), "{readings:?}");
    }
    assert_eq!(pauses(opened), pauses(&same));
}

fn pauses(rig: &Rig) -> Vec<(PauseKey, PauseState)> {
    rig.runtime.block_on(rig.nodes[0].pauses()).unwrap()
}

#[test]
fn format_1_opens_whole_and_its_nodes_are_shut_out() {
    let server = Server::start();
    let sample: BTreeMap<String, Value> =
        serde_yaml::from_str(include_str!("../../../../tests/formats/redis-1.yaml")).unwrap();
    sample
        .iter()
        .filter(|(key, _)| !key.ends_with(":nodes"))
        .for_each(|(key, value)| write(&server, key, value));

    let mut upgraded = server.rig("outpace");

    // The calls that held slots have ended with their nodes.
    assert_holds_the_sample(&server, &mut upgraded, 3);
    assert_eq!(server.query::<String>(&["TYPE", "outpace:1:{*}:nodes"]), "string");

    // A node that starts later copies nothing again.
    upgraded.update_pause(PauseUpdate::Resume { force: true, ends: Ends::Both });
    assert!(pauses(&server.rig("outpace")).iter().all(|(_, pause)| pause.operator.is_none()));
}

fn sample_limits() -> [Limit; 4] {
    let day = Calendar { period: Period::Day, zone: TimeZone::get("Europe/Madrid").unwrap() };
    let reserves = vec![(ReserveId::of("orders"), Amount::whole(2))];
    [
        Limit::new(
            "bucket",
            Kind::Bucket { refill: Amount::ONE, per: millis(1000) },
            Amount::whole(5),
        ),
        Limit { reserves, ..Limit::new("day", Kind::Quota(day), Amount::whole(10)) },
        observed(rate("minute", 10, 60_000)),
        Limit::new("slots", Kind::Concurrency, Amount::ONE),
    ]
}

/// Returns the call, which still holds its slot.
fn spend_as_in_the_samples(rig: &mut Rig) -> Call {
    let request = request(sample_limits().map(|limit| claim(&Arc::new(limit), 1)));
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

    call
}

#[test]
fn what_was_learned_opens_whole() {
    let server = Server::start();
    let sample = include_str!("../../../../tests/formats/redis-learned-1.txt");
    for line in sample.lines().filter(|line| !line.starts_with('#')) {
        let (field, value) = line.split_once(' ').unwrap();
        server.query::<u64>(&["HSET", "outpace:2:{budgets}:api:learned", field, value]);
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

/// Stores a value of the sample of format 1.
fn write(server: &Server, key: &str, value: &Value) {
    let mut command = redis::cmd(if value.is_sequence() { "ZADD" } else { "SET" });
    command.arg(key);
    for line in value.as_sequence().into_iter().flatten() {
        let (score, member) = line.as_str().unwrap().split_once(' ').unwrap();
        command.arg(score).arg(unescape(member));
    }
    run(server, command.arg((!value.is_sequence()).then(|| rmp_serde::to_vec(value).unwrap())));
}

fn run(server: &Server, command: &redis::Cmd) {
    command
        .exec(&mut redis::Client::open(server.redis.url()).unwrap().get_connection().unwrap())
        .unwrap();
}

/// In the samples, `\x1f` stands for that byte.
fn unescape(text: &str) -> Vec<u8> {
    let mut parts = text.split("\\x");
    let mut bytes = parts.next().unwrap().as_bytes().to_vec();
    for part in parts {
        bytes.push(u8::from_str_radix(&part[..2], 16).unwrap());
        bytes.extend(&part.as_bytes()[2..]);
    }
    bytes
}
