//! The state machine alone: no Redis, no runtime and no clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use outpace_core::budget::{Charge, Correction, PauseState, PauseUpdate, Wait};
use outpace_core::model::{
    Amount, BudgetRequest, Kind, Limit, OnFailure, PolicySummary, SharedStore, Time,
};
use outpace_core::testing::{
    MARGIN, START, account, api, claim, millis, rate, request, shared_store,
};
use serde::de::IgnoredAny;

use super::{FailureReport, Job, Members, RedisCall, State, TakeStatus};
use crate::redis::wire::{self, HeartbeatKind, HeartbeatReply, Intent, Presence};
use crate::{StoreError, StoreResult};

const NOTHING: [&str; 0] = [];
const PAUSE: PauseUpdate = PauseUpdate::Pause { span: None, reason: String::new() };

type Node = State;

fn starting(on_failure: OnFailure) -> Node {
    let members = Members::new("own".into(), "secret".into(), PolicySummary::default(), false);
    State::new(&SharedStore { on_failure, ..shared_store(String::new()) }, members, 0)
}

/// One of two nodes.
fn up(on_failure: OnFailure) -> Node {
    let mut node = starting(on_failure);
    heartbeat(&mut node, HeartbeatKind::Check, 2, START);
    reconnect(&mut node, false);
    node
}

/// The other node says that it divides each limit into `parts`. Returns the operations sent before it.
fn heartbeat(node: &mut Node, kind: HeartbeatKind, parts: u32, now: Time) -> Vec<String> {
    node.handle_heartbeat(kind, Box::new(|_| ()), now);
    node.jobs.pop();
    let other = Presence { seen: now, parts, held_for: millis(60_000), ..Presence::default() };
    let others = vec![("other".into(), other)];
    node.handle_heartbeat_reply(
        kind,
        &mut HeartbeatReply { now, stamp: now, others, ..HeartbeatReply::default() },
    );
    sent(node)
}

fn down() -> Node {
    let mut node = up(OnFailure::Share);
    fail(&mut node);
    node
}

/// Returns the operations of the write-back.
fn reconnect(node: &mut Node, may_have_lost_data: bool) -> Vec<String> {
    node.handle_connected(may_have_lost_data, START);
    while node.handle_flushed() {}
    node.replica.complete.insert(api());
    let written = sent(node);
    heartbeat(node, HeartbeatKind::Join, 2, START);
    node.handle_peers_back();
    written
}

/// Loses every job that has not been polled yet.
fn fail(node: &mut Node) -> FailureReport {
    let lost: Vec<Job> = node.poll_jobs().collect();
    node.handle_failure(&StoreError("broken".into()), lost, START)
}

fn sent(node: &mut Node) -> Vec<String> {
    let read = |job: Job| wire::decode::<BTreeMap<String, IgnoredAny>>(&job.operation).unwrap();
    node.poll_jobs().map(read).flat_map(BTreeMap::into_keys).collect()
}

/// Each of two nodes has a share of 5.
fn hourly() -> BudgetRequest {
    request([claim(&Arc::new(rate("a", 10, 3_600_000)), 1)])
}

fn two_slots() -> BudgetRequest {
    request([claim(&Arc::new(Limit::new("a", Kind::Concurrency, Amount::whole(2))), 1)])
}

fn new_call(request: &BudgetRequest) -> RedisCall {
    RedisCall::new(Arc::new(request.clone()), fastrand::u64(..))
}

fn admit(node: &mut Node, call: &mut RedisCall) -> StoreResult<TakeStatus> {
    node.handle_take(call, Intent::Take { max_wait: None }, None, Box::new(|_| ()), START)
}

fn take(node: &mut Node, request: &BudgetRequest) -> StoreResult<TakeStatus> {
    admit(node, &mut new_call(request))
}

fn take_from_share(node: &mut Node, request: &BudgetRequest) -> Option<(RedisCall, Charge)> {
    let mut call = new_call(request);
    match admit(node, &mut call).unwrap() {
        TakeStatus::Granted(granted) => Some((call, granted.taken.charges[0])),
        TakeStatus::Blocked(_) => None,
        _ => panic!("the share was not asked"),
    }
}

fn spend_share(node: &mut Node) -> usize {
    std::iter::from_fn(|| take_from_share(node, &hourly())).take(99).count()
}

/// Corrects the call's only claim to `cost`.
fn settle(node: &mut Node, (call, from): &(RedisCall, Charge), cost: i64) {
    let cost = Amount::whole(cost);
    let debt = (cost > from.amount()).then(|| (cost - from.amount(), from.end));
    let correction = Correction { to: from.reduced_to(cost), debt, ..Correction::of(*from) };
    node.handle_correction((call, 0, &correction), false, START);
}

#[test]
fn a_take_is_sent_while_up_shared_while_down_and_waits_in_between() {
    let node = &mut up(OnFailure::Share);
    assert!(matches!(take(node, &hourly()), Ok(TakeStatus::Sent { .. })));
    assert_eq!(sent(node), ["take"]);

    fail(node);
    assert_eq!(spend_share(node), 5);
    assert_eq!(sent(node), NOTHING);

    node.handle_connected(false, START);
    assert!(matches!(take(node, &hourly()), Ok(TakeStatus::Joining)));
    while node.handle_flushed() {}
    assert!(matches!(take(node, &hourly()), Ok(TakeStatus::Joining)));
    assert_eq!((sent(node), node.trouble()), (vec!["write_back".into()], Some("broken".into())));
    node.handle_peers_back();
    assert_eq!(node.trouble(), None);
}

#[test]
fn takes_are_refused_without_a_share() {
    for mut node in [up(OnFailure::Refuse), starting(OnFailure::Share)] {
        assert!(!fail(&mut node).uses_share);
        assert_eq!(take(&mut node, &hourly()).err().unwrap().0, "broken");
    }
}

#[test]
fn a_failure_hands_back_each_waiting_take_and_is_new_only_once() {
    let node = &mut up(OnFailure::Share);
    take(node, &hourly()).unwrap();
    let (first, second) = (fail(node), fail(node));
    assert_eq!((first.unanswered.len(), first.was_up, first.is_new), (1, true, true));
    assert_eq!((second.unanswered.len(), second.was_connected, second.is_new), (0, false, false));
}

#[test]
fn a_correction_goes_to_the_share_or_to_redis_but_not_to_both() {
    let node = &mut down();
    let [first, second] = [(); 2].map(|()| take_from_share(node, &hourly()).unwrap());
    settle(node, &first, 0);
    assert_eq!(sent(node), NOTHING);
    assert_eq!(spend_share(node), 4);

    node.handle_connected(false, START);
    settle(node, &second, 0);
    assert_eq!(sent(node), ["revise"]);
    fail(node);
    assert_eq!(spend_share(node), 0);
}

#[test]
fn a_debt_that_may_be_lost_is_charged_to_the_share_and_not_sent_again() {
    let node = &mut down();
    let call = take_from_share(node, &hourly()).unwrap();
    reconnect(node, false);
    settle(node, &call, 4);
    fail(node);
    assert_eq!(spend_share(node), 5 - 3);
    assert_eq!(reconnect(node, false), ["write_back"]);
}

#[test]
fn an_interrupted_write_back_is_sent_again_once() {
    let node = &mut down();
    spend_share(node);
    node.handle_failed_pause_update(&api().pause(account("a")), &PAUSE, START);
    node.handle_connected(true, START);
    assert!(node.handle_flushed());
    fail(node);
    assert_eq!(reconnect(node, true), ["write_back", "merge_pause"]);
}

#[test]
fn a_slot_is_declared_before_it_is_given_back() {
    let node = &mut down();
    let call = take_from_share(node, &two_slots()).unwrap();
    assert!(take_from_share(node, &two_slots()).is_none());
    node.handle_connected(false, START);
    settle(node, &call, 0);
    assert_eq!(sent(node), ["hold", "revise"]);
}

#[test]
fn redis_hears_nothing_of_a_slot_that_was_taken_and_given_back_without_it() {
    let node = &mut down();
    let call = take_from_share(node, &two_slots()).unwrap();
    settle(node, &call, 0);
    assert_eq!(reconnect(node, false), NOTHING);
}

#[test]
fn a_holding_is_renewed_when_due_until_its_calls_end() {
    let node = &mut down();
    let call = take_from_share(node, &two_slots()).unwrap();
    reconnect(node, false);
    let renewals = |node: &mut Node, after| {
        heartbeat(node, HeartbeatKind::Stay, 2, START + millis(after)).len()
    };
    assert_eq!([renewals(node, 2999), renewals(node, 3000), renewals(node, 3001)], [0, 1, 0]);
    settle(node, &call, 0);
    sent(node);
    assert_eq!(renewals(node, 9000), 0);
}

#[test]
fn a_new_node_has_no_share_until_the_others_have_made_room_for_it() {
    for (their_parts, has_share) in [(1, false), (2, true)] {
        let node = &mut starting(OnFailure::Share);
        heartbeat(node, HeartbeatKind::Check, their_parts, START);
        node.handle_connected(false, START);
        node.replica.complete.insert(api());
        heartbeat(node, HeartbeatKind::Join, their_parts, START);
        node.handle_peers_back();
        fail(node);
        assert_eq!(take(node, &hourly()).is_ok(), has_share);
    }
}

#[test]
fn past_share_for_one_setting_goes_on_sharing_and_the_other_refuses() {
    for (on_failure, goes_on) in [(OnFailure::Share, true), (OnFailure::ShareThenRefuse, false)] {
        let node = &mut up(on_failure);
        fail(node);
        let request = request([claim(&Arc::new(rate("a", 100, 60_000)), 1)]);
        let mut admits = |after| {
            let (call, intent) = (&mut new_call(&request), Intent::Take { max_wait: None });
            node.handle_take(call, intent, None, Box::new(|_| ()), START + millis(after)).is_ok()
        };
        assert_eq!([admits(59_999), admits(60_000)], [true, goes_on]);
    }
}

#[test]
fn a_published_pause_replaces_nothing_before_the_write_back() {
    let (node, key) = (&mut down(), api().pause(account("a")));
    let own = node.handle_failed_pause_update(&key, &PAUSE, START);
    node.handle_connected(false, START);
    assert!(!node.handle_pause_changed(&key, PauseState::default(), START));
    assert_eq!(node.replica.pauses[&key], own);
    while node.handle_flushed() {}
    assert!(node.handle_pause_changed(&key, PauseState::default(), START));
}

#[test]
fn an_old_pause_is_written_back_only_if_redis_may_have_lost_it() {
    for (may_have_lost_data, jobs) in [(false, 0), (true, 1)] {
        let (node, mut pause) = (&mut up(OnFailure::Share), PauseState::default());
        pause.apply(&PAUSE, Time::ZERO);
        node.handle_pause_changed(&api().pause(account("a")), pause, START - millis(60_000));
        fail(node);
        assert_eq!(reconnect(node, may_have_lost_data).len(), jobs);
    }
}

#[test]
fn a_short_window_counts_as_full_after_an_outage() {
    let node = &mut down();
    reconnect(node, false);
    let request = request([claim(&Arc::new(rate("a", 10, 1000)), 1)]);
    let Ok(TakeStatus::Sent { full_windows }) = take(node, &request) else { panic!("not sent") };
    assert_eq!(full_windows[0].1.wait, Some(Wait::AtLeast(MARGIN + millis(1000))));
}
