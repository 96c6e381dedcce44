//! Holds both stores of deferred calls to the same rules, at times that the tests choose.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use outpace_clock::Clock;
use outpace_core::model::PolicySummary;
use outpace_core::model::{SecretKeys, Time};
use outpace_core::testing::{START, seeded, shared_store};
use outpace_store::Opening;
use outpace_store::{Embedded, Redis};
use outpace_testkit::RedisServer;
use proptest::prelude::*;

use super::call::*;
use super::service::MAINTENANCE_GAP;
use super::store::*;
use super::*;
use crate::cipher::{Cipher, Part};

const HOUR: Duration = Duration::from_secs(3600);
const SECRET: &str = "a secret";

fn file_store(folder: &Path, now: Time) -> FileCallStore {
    FileCallStore::open(folder, Opening::Start, SECRET.into(), now).unwrap()
}

async fn redis() -> (RedisServer, Arc<Redis>) {
    let server = RedisServer::start().await;
    let settings = shared_store(server.url());
    let redis_store =
        Redis::open(&settings, PolicySummary::default(), SECRET.into(), Clock::stopped_at(START));
    (server, redis_store.await.unwrap())
}

async fn eventually(holds: impl AsyncFn() -> bool) {
    for _ in 0..1200 {
        if holds().await {
            return;
        }
        tokio::time::sleep(MAINTENANCE_GAP).await;
    }
    panic!("gave up waiting");
}

async fn on_each_store(test: impl AsyncFn(&dyn CallStore)) {
    let folder = tempfile::tempdir().unwrap();
    test(&file_store(folder.path(), START)).await;
    let (_server, redis_store) = redis().await;
    test(&RedisCallStore::new(redis_store).unwrap()).await;
}

fn backlog() -> Backlog {
    Backlog { provider: "api".into(), key: "backlog".into() }
}

fn new_call(reference: &str) -> NewCall {
    NewCall {
        reference: reference.into(),
        backlog: backlog(),
        about: CallSummary::default(),
        owner: Some("owner".into()),
        credential: Some("credential".into()),
        sealed_id: vec![0, 255],
        request: vec![255; 10],
        idempotency_key: None,
        supersede_key: None,
        deadline: START + HOUR,
        keep: HOUR,
        max_calls: 1_000_000,
        max_size: 1 << 50,
    }
}

async fn stored(store: &dyn CallStore, call: NewCall) -> StoredCall {
    match store.submit(call, START).await.unwrap() {
        Submitted::Stored(call, _) => call,
        other => panic!("{other:?}"),
    }
}

async fn running(store: &dyn CallStore, call: NewCall, repeatable: bool) -> StoredCall {
    let call = stored(store, call).await;
    assert!(store.mark_running(&call, repeatable, START).await.unwrap());
    store.find(&call.reference).await.unwrap().unwrap()
}

async fn state(store: &dyn CallStore, reference: &str) -> Option<(State, u32)> {
    store.find(reference).await.unwrap().map(|call| (call.state, call.attempts))
}

async fn window(store: &dyn CallStore) -> Vec<WindowEntry> {
    store.window(&backlog(), WindowQuery { calls: 9, bytes: 1000, held: Vec::new() }).await.unwrap()
}

#[tokio::test]
async fn a_call_is_begun_once_and_never_past_its_deadline() {
    on_each_store(async |store| {
        let call = stored(store, new_call("a")).await;

        assert!(!store.mark_running(&call, true, START + HOUR).await.unwrap());
        assert!(store.mark_running(&call, true, START).await.unwrap());
        assert!(!store.mark_running(&call, true, START).await.unwrap());

        let sent = store.find("a").await.unwrap().unwrap();
        store
            .change(StateChange::of(&sent, State::Waiting, Cause::THROTTLED), START)
            .await
            .unwrap();
        assert!(!store.mark_running(&call, true, START).await.unwrap(), "that copy is out of date");
    })
    .await;
}

#[tokio::test]
async fn a_call_superseded_while_it_runs_is_not_tried_again() {
    on_each_store(async |store| {
        let keyed = |reference| NewCall { supersede_key: Some("k".into()), ..new_call(reference) };
        let older = running(store, keyed("older"), true).await;
        stored(store, keyed("newer")).await;

        store
            .change(StateChange::of(&older, State::Waiting, Cause::THROTTLED), START)
            .await
            .unwrap();
        stored(store, keyed("newest")).await;

        assert_eq!(state(store, "older").await, Some((State::Superseded, 1)));
        assert_eq!(state(store, "newer").await, Some((State::Superseded, 0)));
    })
    .await;
}

#[tokio::test]
async fn more_calls_than_a_batch_expire_and_are_then_forgotten() {
    on_each_store(async |store| {
        let calls = (0..=BATCH).map(|n| stored(store, new_call(&n.to_string())));
        futures_util::future::join_all(calls).await;
        let maintain = async |now| while store.maintain(now).await.unwrap().next <= now {};

        maintain(START + HOUR).await;
        let provider_totals = store.totals(0).await.unwrap().remove(0);
        let calls = BATCH as u64 + 1;
        assert_eq!(
            (provider_totals.count(State::Expired), provider_totals.bytes),
            (calls, calls * OVERHEAD)
        );

        maintain(START + 2 * HOUR).await;
        assert!(store.totals(0).await.unwrap().is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_dead_nodes_calls_pass_to_another_once_its_lease_has_lapsed() {
    let (_server, redis_store) = redis().await;
    let [dead, heir] = [(); 2].map(|()| RedisCallStore::new(redis_store.clone()).unwrap());
    let write = running(&dead, new_call("write"), false).await;
    running(&dead, new_call("read"), true).await;
    stored(&heir, new_call("waiting")).await;

    // The heir has been away too, so it does not judge at once.
    let later = |seconds| START + HOUR / 2 + Duration::from_secs(seconds);
    for seconds in 0..3 {
        assert_eq!(heir.maintain(later(seconds)).await.unwrap().backlogs, []);
        assert_eq!(window(&heir).await, []);
    }
    assert_eq!(heir.maintain(later(3)).await.unwrap().backlogs, [backlog()]);

    assert_eq!(state(&heir, "write").await, Some((State::Unknown, 1)));
    assert_eq!((window(&heir).await.len(), window(&dead).await.len()), (2, 0));
    // It was only slow, and knows better.
    dead.change(StateChange::of(&write, State::Done, Cause::ANSWERED), later(4)).await.unwrap();
    assert_eq!(state(&heir, "write").await, Some((State::Done, 1)));
    assert_eq!(heir.totals(0).await.unwrap()[0].review, 0);
}

#[tokio::test]
async fn a_begin_whose_answer_was_lost_is_taken_back() {
    let (server, redis_store) = redis().await;
    let store = RedisCallStore::new(redis_store.clone()).unwrap();
    let call = stored(&store, new_call("write")).await;

    server.freeze().await;
    assert!(store.mark_running(&call, false, START).await.is_err());
    server.thaw().await;
    let has_begun = |call: Option<StoredCall>| call.unwrap().state == State::Running;
    eventually(async || store.find("write").await.is_ok_and(has_begun)).await;
    eventually(async || store.maintain(START).await.is_ok_and(|it| it.backlogs == [backlog()]))
        .await;

    assert_eq!(state(&store, "write").await, Some((State::Waiting, 0)));
}

#[tokio::test]
async fn a_call_that_redis_has_evicted_is_not_due_for_ever() {
    let (server, redis_store) = redis().await;
    let store = RedisCallStore::new(redis_store).unwrap();
    stored(&store, new_call("a")).await;
    assert_eq!(server.query::<u8>(&["HDEL", "outpace:2:{*calls}:calls", "a"]).await, 1);

    let now = START + 2 * HOUR;

    assert!(store.maintain(now).await.unwrap().next > now);
}

#[tokio::test]
async fn a_node_with_another_secret_touches_nothing() {
    let (_server, redis_store) = redis().await;
    let store = RedisCallStore::new(redis_store.clone()).unwrap();
    stored(&store, new_call("a")).await;
    redis_store.set_secret("another".into());

    let error = store.maintain(START + 9 * HOUR).await.unwrap_err();

    assert!(error.0.contains("another server.secret"), "{error}");
    assert!(store.submit(new_call("b"), START).await.is_err());
    assert_eq!(state(&store, "a").await, Some((State::Waiting, 0)));
}

#[tokio::test]
async fn a_rejected_credential_is_probed_each_minute_and_any_other_status_releases_its_calls() {
    on_each_store(async |store| {
        let calls = BATCH + 10;
        for n in 0..calls {
            stored(store, new_call(&n.to_string())).await;
        }
        let at = |seconds| START + Duration::from_secs(seconds);
        let answer = async |reference: &str, status, now| {
            let call = store.find(reference).await.unwrap().unwrap();
            assert!(store.mark_running(&call, false, now).await.unwrap());
            let call = store.find(reference).await.unwrap().unwrap();
            let change = StateChange::of(&call, State::Done, Cause::ANSWERED);
            store
                .change(
                    StateChange {
                        status: Some(status),
                        is_rejected: Some(status == 401),
                        ..change
                    },
                    now,
                )
                .await
                .unwrap();
        };
        let held_at = async |now| {
            while store.maintain(now).await.unwrap().next <= now {}
            store.totals(0).await.unwrap()[0].held as usize
        };

        for (reference, status) in
            ["0", "1", "2", "3", "4"].into_iter().zip([401, 401, 404, 401, 401])
        {
            answer(reference, status, START).await;
        }
        assert_eq!(held_at(START).await, 0);
        answer("5", 401, START).await;
        assert_eq!((held_at(at(59)).await, window(store).await.len()), (calls - 6, 0));

        assert_eq!((held_at(at(60)).await, window(store).await.len()), (calls - 7, 1));
        answer("6", 401, at(60)).await;
        assert_eq!(
            (held_at(at(119)).await, state(store, "6").await),
            (calls - 6, Some((State::Waiting, 0)))
        );

        assert_eq!(held_at(at(120)).await, calls - 7);
        answer("7", 500, at(120)).await;
        assert_eq!((held_at(at(120)).await, store.totals(0).await.unwrap()[0].review), (0, 0));
    })
    .await;
}

#[derive(Clone, Debug)]
enum Act {
    Submit { idempotency: Option<u8>, supersede: Option<u8>, size: usize, minutes: u32 },
    MarkRunning(usize),
    End(usize, State, Option<usize>),
    Unprocessed(usize, u32),
    Rewrite(usize),
    Dismiss(usize),
    MakeEligible,
    Wait(u32),
}

fn act() -> impl Strategy<Value = Act> {
    let (key, call) = (|| prop::option::of(0..4_u8), || 0..12_usize);
    let states = vec![State::Waiting, State::Done, State::Failed, State::Cancelled];
    prop_oneof![
            4 => (key(), key(), 1..2000_usize, 1..90_u32).prop_map(|(idempotency, supersede, size, minutes)| {
                Act::Submit { idempotency, supersede, size, minutes }
            }),
            4 => call().prop_map(Act::MarkRunning),
            4 => (call(), prop::sample::select(states), prop::option::of(1..4000_usize))
                .prop_map(|(call, to, reply)| Act::End(call, to, reply)),
            3 => (call(), 0..2_u32).prop_map(|(call, requeues)| Act::Unprocessed(call, requeues)),
    1 => call().prop_map(Act::Dismiss),
            1 => call().prop_map(Act::Rewrite),
            1 => Just(Act::MakeEligible),
            1 => (1..50_u32).prop_map(Act::Wait),
        ]
}

/// All that the store says along the way.
async fn play(store: &dyn CallStore, acts: &[Act]) -> Vec<String> {
    let (mut now, mut said, mut submitted, provider) = (START, Vec::new(), 0, backlog().provider);
    let key = |purpose, key: Option<u8>| key.map(|key| format!("{purpose}{key}").into());
    for act in acts {
        let find = async |n: usize| store.find(&n.to_string()).await.unwrap();
        said.push(match *act {
            Act::Submit { idempotency, supersede, size, minutes } => {
                let call = NewCall {
                    idempotency_key: key("i", idempotency),
                    supersede_key: key("s", supersede),
                    request: vec![200; size],
                    deadline: now + HOUR / 60 * minutes,
                    max_calls: 5,
                    max_size: 9000,
                    ..new_call(&submitted.to_string())
                };
                let answer = store.submit(call, now).await.unwrap();
                submitted += usize::from(matches!(answer, Submitted::Stored(..)));
                format!("{answer:?}")
            }
            Act::MarkRunning(n) if let Some(call) = find(n).await => {
                format!("{:?}", store.mark_running(&call, true, now).await.unwrap())
            }
            Act::End(n, to, reply)
                if let Some(call) = find(n).await.filter(|call| !call.state.is_final()) =>
            {
                let reply = reply.filter(|_| to.is_final()).map(|size| vec![201; size]);
                let change = StateChange::of(&call, to, Cause::ANSWERED);
                let uncounts = call.state == State::Running && to == State::Waiting && n % 2 == 0;
                let change = StateChange {
                    reply,
                    uncount_attempt_at: uncounts.then_some(call.requeues),
                    max_total_size: 9000,
                    is_rejected: (call.state == State::Running).then_some(n % 6 > 0),
                    eligible: now + HOUR,
                    ..change
                };
                let changed = store.change(change, now).await.unwrap();
                format!("{changed:?} {:?}", store.content(&call).await.unwrap())
            }
            Act::Unprocessed(n, requeues)
                if let Some(call) = find(n).await.filter(|call| call.state == State::Running) =>
            {
                let change = StateChange::of(&call, State::Waiting, Cause::UNPROCESSED);
                let change = StateChange { uncount_attempt_at: Some(requeues), ..change };
                let changed = store.change(change, now).await.unwrap();
                let expected = (requeues == call.requeues).then(|| call.attempts - 1);
                assert_eq!(changed.as_ref().map(|call| call.attempts), expected);
                format!("{changed:?}")
            }
            Act::Dismiss(n) => {
                let only = (n > 3).then(|| (n - 4).to_string());
                store.dismiss(&provider, only.as_deref()).await.unwrap().to_string()
            }
            Act::Rewrite(n) => {
                let (reference, owner, credential) =
                    (n.to_string().into(), "owner".into(), "another".into());
                store
                    .rewrite(Rewrite { reference, owner, credential, request: vec![202; 30] })
                    .await
                    .unwrap()
                    .to_string()
            }
            Act::MakeEligible => {
                format!("{:?}", store.make_eligible(&provider, now).await.unwrap())
            }
            Act::Wait(minutes) => {
                now = now + HOUR / 60 * minutes;
                store.maintain(now).await.map(|_| String::new()).unwrap()
            }
            Act::MarkRunning(_) | Act::End(..) | Act::Unprocessed(..) => String::new(),
        });
        let review = store.list(&provider, ListFilter::Review, 0, 9).await.unwrap();
        let totals = store.totals(1).await.unwrap();
        let (ended, size) =
            (store.ended("owner", 0, 99).await, store.backlog_size(&backlog()).await);
        said.push(format!("{totals:?} {:?} {review:?} {ended:?} {size:?}", window(store).await));
    }
    said
}

#[test]
fn the_stores_agree() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (server, redis_store) = runtime.block_on(redis());
    proptest!(seeded(24), |(acts in prop::collection::vec(act(), 1..60))| {
        let folder = tempfile::tempdir().unwrap();
        let (file, redis) = runtime.block_on(async {
            for key in server.query::<Vec<String>>(&["KEYS", "*calls*"]).await {
                server.query::<()>(&["DEL", &key]).await;
            }
            let redis = RedisCallStore::new(redis_store.clone()).unwrap();
            (play(&file_store(folder.path(), START), &acts).await, play(&redis, &acts).await)
        });
        for (file, redis) in file.into_iter().zip(redis) {
            prop_assert_eq!(file, redis);
        }
    });
}

#[test]
fn what_is_sealed_opens_only_unchanged_and_as_what_it_was() {
    let [own, other] =
        [b"one", b"two"].map(|secret| Cipher::for_deferred_calls(&SecretKeys::new(secret)));
    let sealed = own.seal(Part::Reply, "a", &[b"head", b""]).unwrap();
    let opens = |seal: &Cipher, part, reference, mut sealed: Vec<u8>| {
        seal.open::<2>(part, reference, &mut sealed).map(|pieces| pieces.concat())
    };

    assert_eq!(opens(&own, Part::Reply, "a", sealed.clone()).unwrap(), b"head");
    assert_eq!(opens(&other, Part::Reply, "a", sealed.clone()), None);
    assert_eq!(opens(&own, Part::Request, "a", sealed.clone()), None);
    assert_eq!(opens(&own, Part::Reply, "b", sealed.clone()), None);
    for at in 0..sealed.len() {
        let mut changed = sealed.clone();
        changed[at] ^= 1;
        assert_eq!(opens(&own, Part::Reply, "a", changed), None);
        assert_eq!(opens(&own, Part::Reply, "a", sealed[..at].into()), None);
    }
}

fn released_format(folder: &Path, more: &str) {
    let sql = include_str!("../../../tests/formats/calls-1.sql");
    let database = rusqlite::Connection::open(folder.join("calls.db")).unwrap();
    database.execute_batch(&format!("{sql} {more}")).unwrap();
}

#[tokio::test]
async fn the_released_format_is_read() {
    let folder = tempfile::tempdir().unwrap();
    released_format(folder.path(), "");
    let keys = SecretKeys::new(b"the secret of this fixture");
    let store =
        Arc::new(FileCallStore::open(folder.path(), Opening::Start, keys.id(), START).unwrap());
    let deferred = Deferred::new(store.clone(), Embedded::in_memory(Clock::system()), &keys);
    let find_by_id = async |id| deferred.find_by_id(id).await.unwrap().unwrap().call;

    let done = find_by_id("c55e87dba948b295f28d0ae6bc3c699e").await;
    assert_eq!(deferred.reply(&done).await.unwrap().unwrap().body, "made");
    assert_eq!(find_by_id("c44f32efe43ca54008a82cd44112357c").await.state, State::Unknown);
    let waiting = find_by_id("7646bc6ca9e2b8ca27ad97002a76153d").await;
    let sealed = store.content(&waiting).await.unwrap().unwrap();
    let request = deferred.open_request(&waiting, sealed).unwrap();
    assert_eq!((&*request.url.target, &request.message.body[..]), ("/api/waiting", &b"body"[..]));
    let ended = store.ended(&format!("caller={}", done.about.caller), 0, 9).await.unwrap();
    assert!(ended.len() == 2 && ended[0] == done, "{ended:?}");
    assert_eq!(store.maintain(waiting.submitted).await.unwrap().backlogs, [waiting.backlog]);
}

#[tokio::test]
async fn redis_holds_format_2() {
    let (server, redis_store) = redis().await;
    let store = RedisCallStore::new(redis_store).unwrap();
    let (idempotency_key, supersede_key) = (Some("i".into()), Some("s".into()));
    for (reference, to) in [("failed", State::Failed), ("waiting", State::Waiting)] {
        let call = running(&store, new_call(reference), true).await;
        store.change(StateChange::of(&call, to, Cause::THROTTLED), START).await.unwrap();
    }
    running(&store, NewCall { idempotency_key, supersede_key, ..new_call("running") }, false).await;

    let mut lines = Vec::new();
    for key in server.query::<Vec<String>>(&["KEYS", "*calls*"]).await {
        let values = match server.query::<String>(&["TYPE", &key]).await.as_str() {
            "zset" => {
                let members: Vec<(String, String)> =
                    server.query(&["ZRANGE", &key, "0", "-1", "WITHSCORES"]).await;
                members
                    .iter()
                    .map(|(member, score)| format!("{} {score}", member.escape_debug()))
                    .collect()
            }
            "hash" => {
                let fields: BTreeMap<String, Vec<u8>> = server.query(&["HGETALL", &key]).await;
                let show = |bytes: &[u8]| match rmp_serde::from_slice::<
                    BTreeMap<String, serde_json::Value>,
                >(bytes)
                {
                    Ok(call) => serde_json::to_string(&call).unwrap(),
                    Err(_) => bytes.escape_ascii().to_string(),
                };
                fields.iter().map(|(name, value)| format!("{name} {}", show(value))).collect()
            }
            _ => vec![format!("{:?}", server.query::<Vec<u8>>(&["GET", &key]).await)],
        };
        lines.extend(values.iter().map(|value: &String| format!("{key} {value}\n")));
    }
    let node = server.query::<Vec<String>>(&["ZRANGE", "outpace:2:{*calls}:nodes", "0", "0"]).await;
    lines.sort();

    let stored = lines.concat().replace(&node[0], "NODE");
    let sample = include_str!("../../../tests/formats/redis-calls-2.txt");
    assert!(sample.split_once('\n').unwrap().1 == stored, "Redis holds:\n{stored}");
}

#[tokio::test]
async fn calls_of_format_1_in_redis_open_whole() {
    let (server, redis_store) = redis().await;
    let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    for line in include_str!("../../../tests/formats/redis-calls-1.txt").lines().skip(1) {
        let (key, value) = line.split_once(' ').unwrap();
        let mut commands = redis::pipe();
        match serde_json::from_str::<serde_json::Value>(value) {
            Ok(call) if key.contains(":call:") => {
                commands.set(key, rmp_serde::to_vec(&call).unwrap())
            }
            Ok(bytes) if bytes.is_array() => {
                commands.set(key, serde_json::from_value::<Vec<u8>>(bytes).unwrap())
            }
            Ok(fields) => commands
                .cmd("HSET")
                .arg(key)
                .arg(serde_json::from_value::<BTreeMap<String, String>>(fields).unwrap()),
            Err(_) if value == "api backlog" => commands.sadd(key, value),
            Err(_) => commands.cmd("ZADD").arg(key).arg(value.rsplit(' ').collect::<Vec<_>>()),
        };
        commands.exec(&mut connection).unwrap();
    }

    let store = RedisCallStore::new(redis_store).unwrap();

    assert_eq!(state(&store, "failed").await, Some((State::Failed, 1)));
    let [WindowEntry::New(waiting, request)] = &window(&store).await[..] else {
        panic!("no call waits")
    };
    assert_eq!((&*waiting.reference, request), ("waiting", &Some(vec![255; 10])));
    let again = NewCall { idempotency_key: Some("i".into()), ..new_call("again") };
    assert!(
        matches!(store.submit(again, START).await, Ok(Submitted::Known(call)) if call.reference == "running")
    );
    assert_eq!(stored(&store, new_call("next")).await.serial, 4);
    for seconds in 0..8 {
        store.maintain(START + Duration::from_secs(seconds)).await.unwrap();
    }
    assert_eq!(state(&store, "running").await, Some((State::Unknown, 1)));
    assert_eq!(server.query::<Vec<String>>(&["KEYS", "outpace:1:{\\*calls}*"]).await, [""; 0]);
}

#[test]
fn a_later_format_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    released_format(folder.path(), "PRAGMA user_version = 3;");

    let error =
        FileCallStore::open(folder.path(), Opening::Start, SECRET.into(), START).err().unwrap();

    assert!(error.0.contains("format 3, from a later release"), "{error}");
}
