//! Fixtures for the unit tests of this crate and of the crates that use it.

use std::sync::Arc;
use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};

use crate::model::{
    Amount, BudgetRequest, Claim, Kind, Limit, Observe, Partition, Priority, ReserveId, Scope,
    SharedStore, Source, Time, TimeFormat, Timing, Topology,
};

/// Tue, 05 Jan 2027 11:00:00 GMT.
pub const START: Time = Time::from_micros(1_799_146_800_000_000);
pub const MARGIN: Duration = Duration::from_millis(100);

/// The same cases on every run, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` asks for others.
pub fn seeded(cases: u32) -> Config {
    let config = Config::default();
    let set = |name| std::env::var_os(name).is_some();
    Config {
        cases: if set("PROPTEST_CASES") { config.cases } else { cases },
        rng_seed: if set("PROPTEST_RNG_SEED") { config.rng_seed } else { RngSeed::Fixed(1) },
        failure_persistence: None,
        ..config
    }
}

/// `server.store` for a test's own server.
pub fn shared_store(url: String) -> SharedStore {
    SharedStore {
        urls: vec![url],
        password: None,
        ca: None,
        topology: Topology::Server,
        prefix: "outpace".into(),
        timeout: Duration::from_secs(5),
        on_failure: crate::model::OnFailure::Share,
        share_for: Duration::from_secs(60),
        identity: None,
    }
}

pub fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn rate(name: &str, amount: i64, window_millis: u64) -> Limit {
    let kind = Kind::Rate { window: millis(window_millis), spread: false };
    Limit::new(name, kind, Amount::whole(amount))
}

pub fn observed(limit: Limit) -> Limit {
    let count = Source::Header(http::header::WARNING);
    let observe =
        Observe { count, used: false, reset: None, format: TimeFormat::Seconds, when: Vec::new() };
    Limit { observe: Some(observe), ..limit }
}

pub fn account(name: &str) -> Scope {
    Scope::new([("account", name)])
}

pub fn api() -> Partition {
    Partition::new("api")
}

/// A claim on the budget of the account `name`.
pub fn claim_of(name: &str, limit: &Arc<Limit>, cost: i64) -> Claim {
    Claim { key: api().budget(&limit.name, account(name)), ..claim(limit, cost) }
}

pub fn claim(limit: &Arc<Limit>, cost: i64) -> Claim {
    Claim {
        limit: limit.clone(),
        key: api().budget(&limit.name, account("a")),
        listed: false,
        cost: Amount::whole(cost),
        reserve_id: ReserveId::SHARED,
        headroom: Amount::ZERO,
    }
}

/// A call on the account of its first claim. `claims` must be in order of name.
pub fn request(claims: impl IntoIterator<Item = Claim>) -> BudgetRequest {
    let claims: smallvec::SmallVec<[Claim; 2]> = claims.into_iter().collect();
    let scope = claims.first().map_or(account("a"), |claim| claim.key.scope.clone());
    BudgetRequest {
        provider: "api".into(),
        partition: api(),
        caller: "app".into(),
        timing: Timing::Live,
        priority: Priority::Normal,
        claims,
        pause_scopes: [Scope::PROVIDER, scope.clone()].into_iter().collect(),
        operator_scopes: 0,
        queue: scope,
        counted_within: Duration::from_secs(10) + MARGIN,
        margin: MARGIN,
        max_scopes: 1000,
        endpoint: "GET /".into(),
    }
}
