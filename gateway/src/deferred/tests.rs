//! Both shelves, held to the same rules on a time that the tests supply.

use std::collections::BTreeMap;
use std::path::Path;

use proptest::prelude::*;

use super::shelf::{BATCH, OVERHEAD};
use super::*;
use outpace_clock::Clock;
use outpace_core::model::PolicySummary;
use outpace_core::testing::{START, seeded, shared_store};
use outpace_store::{Embedded, Redis};
use outpace_testkit::RedisServer;

const HOUR: Duration = Duration::from_secs(3600);
const SECRET: &str = "a secret";

fn file_shelf(folder: &Path, now: Time) -> FileShelf {
    FileShelf::open(folder, SECRET.into(), now).unwrap()
}

async fn redis() -> (RedisServer, Arc<Redis>) {
    let server = RedisServer::start().await;
    let settings = shared_store(server.url());
    let store = Redis::open(&settings, PolicySummary::default(), SECRET.into(), Clock::system());
    let store = store.await.unwrap();
    store.pin(START);
    (server, store)
}

async fn eventually(holds: impl AsyncFn() -> bool) {
    for _ in 0..1200 {
        if holds().await {
            return;
        }
        tokio::time::sleep(TEND_GAP).await;
    }
    panic!("gave up waiting");
}

async fn on_each_shelf(test: impl AsyncFn(&dyn Shelf)) {
    let folder = tempfile::tempdir().unwrap();
    test(&file_shelf(folder.path(), START)).await;
    let (_server, store) = redis().await;
    test(&RedisShelf::new(store, SECRET.into()).unwrap()).await;
}

fn backlog() -> Backlog {
    Backlog { provider: "api".into(), key: "backlog".into() }
}

fn new_call(reference: &str) -> NewCall {
    NewCall {
        reference: reference.into(),
        backlog: backlog(),
        about: About::default(),
        proof: vec![0, 255],
        request: vec![255; 10],
        idempotency_key: None,
        supersede_key: None,
        deadline: START + HOUR,
        keep: HOUR,
        max_calls: 1_000_000,
        max_size: 1 << 50,
    }
}

async fn stored(shelf: &dyn Shelf, call: NewCall) -> StoredCall {
    match shelf.submit(call, START).await.unwrap() {
        Submitted::Stored(call, _) => call,
        other => panic!("{other:?}"),
    }
}

async fn running(shelf: &dyn Shelf, call: NewCall, repeatable: bool) -> StoredCall {
    let call = stored(shelf, call).await;
    assert!(shelf.begin(&call, repeatable, START).await.unwrap());
    shelf.find(&call.reference).await.unwrap().unwrap()
}

async fn state(shelf: &dyn Shelf, reference: &str) -> Option<(State, u32)> {
    shelf.find(reference).await.unwrap().map(|call| (call.state, call.attempts))
}

async fn front(shelf: &dyn Shelf) -> Vec<Front> {
    shelf.front(&backlog(), Window { calls: 9, bytes: 1000, held: Vec::new() }).await.unwrap()
}

#[tokio::test]
async fn a_call_is_begun_once_and_never_past_its_deadline() {
    on_each_shelf(async |shelf| {
        let call = stored(shelf, new_call("a")).await;

        assert!(!shelf.begin(&call, true, START + HOUR).await.unwrap());
        assert!(shelf.begin(&call, true, START).await.unwrap());
        assert!(!shelf.begin(&call, true, START).await.unwrap());

        let sent = shelf.find("a").await.unwrap().unwrap();
        shelf.change(Change::of(&sent, State::Waiting, Cause::THROTTLED), START).await.unwrap();
        assert!(!shelf.begin(&call, true, START).await.unwrap(), "that copy is out of date");
    })
    .await;
}

#[tokio::test]
async fn a_call_superseded_while_it_runs_is_not_tried_again() {
    on_each_shelf(async |shelf| {
        let keyed = |reference| NewCall { supersede_key: Some("k".into()), ..new_call(reference) };
        let older = running(shelf, keyed("older"), true).await;
        stored(shelf, keyed("newer")).await;

        shelf.change(Change::of(&older, State::Waiting, Cause::THROTTLED), START).await.unwrap();
        stored(shelf, keyed("newest")).await;

        assert_eq!(state(shelf, "older").await, Some((State::Superseded, 1)));
        assert_eq!(state(shelf, "newer").await, Some((State::Superseded, 0)));
    })
    .await;
}

#[tokio::test]
async fn more_calls_than_a_batch_expire_and_are_then_forgotten() {
    on_each_shelf(async |shelf| {
        let calls = (0..=BATCH).map(|n| stored(shelf, new_call(&n.to_string())));
        futures_util::future::join_all(calls).await;
        let tend = async |now| while shelf.tend(now).await.unwrap().next <= now {};

        tend(START + HOUR).await;
        let tally = shelf.tallies(0).await.unwrap().remove(0);
        let calls = BATCH as u64 + 1;
        assert_eq!((tally.count(State::Expired), tally.bytes), (calls, calls * OVERHEAD));

        tend(START + 2 * HOUR).await;
        assert!(shelf.tallies(0).await.unwrap().is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_dead_nodes_calls_pass_to_another_once_its_lease_has_lapsed() {
    let (_server, store) = redis().await;
    let [dead, heir] = [(); 2].map(|()| RedisShelf::new(store.clone(), SECRET.into()).unwrap());
    let write = running(&dead, new_call("write"), false).await;
    running(&dead, new_call("read"), true).await;
    stored(&heir, new_call("waiting")).await;

    // The heir has been away too, so it does not judge at once.
    let later = |seconds| START + HOUR / 2 + Duration::from_secs(seconds);
    for seconds in 0..3 {
        assert_eq!(heir.tend(later(seconds)).await.unwrap().backlogs, []);
        assert_eq!(front(&heir).await, []);
    }
    assert_eq!(heir.tend(later(3)).await.unwrap().backlogs, [backlog()]);

    assert_eq!(state(&heir, "write").await, Some((State::Unknown, 1)));
    assert_eq!((front(&heir).await.len(), front(&dead).await.len()), (2, 0));
    // It was only slow, and knows better.
    dead.change(Change::of(&write, State::Done, Cause::ANSWERED), later(4)).await.unwrap();
    assert_eq!(state(&heir, "write").await, Some((State::Done, 1)));
    assert_eq!(heir.tallies(0).await.unwrap()[0].review, 0);
}

#[tokio::test]
async fn a_begin_whose_answer_was_lost_is_taken_back() {
    let (server, store) = redis().await;
    let shelf = RedisShelf::new(store.clone(), SECRET.into()).unwrap();
    let call = stored(&shelf, new_call("write")).await;

    server.freeze().await;
    assert!(shelf.begin(&call, false, START).await.is_err());
    server.thaw().await;
    let has_begun = |call: Option<StoredCall>| call.unwrap().state == State::Running;
    eventually(async || shelf.find("write").await.is_ok_and(has_begun)).await;
    eventually(async || shelf.tend(START).await.is_ok_and(|it| it.backlogs == [backlog()])).await;

    assert_eq!(state(&shelf, "write").await, Some((State::Waiting, 0)));
}

#[tokio::test]
async fn a_call_that_redis_has_evicted_is_not_due_for_ever() {
    let (server, store) = redis().await;
    let shelf = RedisShelf::new(store, SECRET.into()).unwrap();
    stored(&shelf, new_call("a")).await;
    assert_eq!(server.query::<u8>(&["DEL", "outpace:1:{*calls}:call:a"]).await, 1);

    let now = START + 2 * HOUR;

    assert!(shelf.tend(now).await.unwrap().next > now);
}

#[tokio::test]
async fn a_node_with_another_secret_touches_nothing() {
    let (_server, store) = redis().await;
    let own = RedisShelf::new(store.clone(), SECRET.into()).unwrap();
    let other = RedisShelf::new(store, "another".into()).unwrap();
    stored(&own, new_call("a")).await;

    let error = other.tend(START + 9 * HOUR).await.unwrap_err();

    assert!(error.0.contains("another server.secret"), "{error}");
    assert!(other.submit(new_call("b"), START).await.is_err());
    assert_eq!(state(&own, "a").await, Some((State::Waiting, 0)));
}

#[derive(Clone, Debug)]
enum Act {
    Submit { idempotency: Option<u8>, supersede: Option<u8>, size: usize, minutes: u32 },
    Begin(usize),
    End(usize, State, Option<usize>),
    Dismiss(usize),
    Hasten,
    Pass(u32),
}

fn act() -> impl Strategy<Value = Act> {
    let (key, call) = (|| prop::option::of(0..4_u8), || 0..12_usize);
    let states = vec![State::Waiting, State::Done, State::Failed, State::Cancelled];
    prop_oneof![
        4 => (key(), key(), 1..2000_usize, 1..90_u32).prop_map(|(idempotency, supersede, size, minutes)| {
            Act::Submit { idempotency, supersede, size, minutes }
        }),
        4 => call().prop_map(Act::Begin),
        4 => (call(), prop::sample::select(states), prop::option::of(1..4000_usize))
            .prop_map(|(call, to, reply)| Act::End(call, to, reply)),
        1 => call().prop_map(Act::Dismiss),
        1 => Just(Act::Hasten),
        1 => (1..50_u32).prop_map(Act::Pass),
    ]
}

/// All that the shelf says along the way.
async fn play(shelf: &dyn Shelf, acts: &[Act]) -> Vec<String> {
    let (mut now, mut said, mut submitted, provider) = (START, Vec::new(), 0, backlog().provider);
    let key = |purpose, key: Option<u8>| key.map(|key| format!("{purpose}{key}").into());
    for act in acts {
        let find = async |n: usize| shelf.find(&n.to_string()).await.unwrap();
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
                let answer = shelf.submit(call, now).await.unwrap();
                submitted += usize::from(matches!(answer, Submitted::Stored(..)));
                format!("{answer:?}")
            }
            Act::Begin(n) if let Some(call) = find(n).await => {
                format!("{:?}", shelf.begin(&call, true, now).await.unwrap())
            }
            Act::End(n, to, reply)
                if let Some(call) = find(n).await.filter(|call| !call.state.is_final()) =>
            {
                let reply = reply.filter(|_| to.is_final()).map(|size| vec![201; size]);
                let change = Change::of(&call, to, Cause::ANSWERED);
                let change = Change { reply, room: 9000, eligible: now + HOUR, ..change };
                let changed = shelf.change(change, now).await.unwrap();
                format!("{changed:?} {:?}", shelf.content(&call).await.unwrap())
            }
            Act::Dismiss(n) => {
                let only = (n > 3).then(|| (n - 4).to_string());
                shelf.dismiss(&provider, only.as_deref()).await.unwrap().to_string()
            }
            Act::Hasten => format!("{:?}", shelf.hasten(&provider, now).await.unwrap()),
            Act::Pass(minutes) => {
                now = now + HOUR / 60 * minutes;
                shelf.tend(now).await.map(|_| String::new()).unwrap()
            }
            Act::Begin(_) | Act::End(..) => String::new(),
        });
        let review = shelf.list(&provider, View::Review, 0, 9).await.unwrap();
        let tallies = shelf.tallies(1).await.unwrap();
        said.push(format!("{tallies:?} {:?} {review:?}", front(shelf).await));
    }
    said
}

#[test]
fn the_shelves_agree() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (server, store) = runtime.block_on(redis());
    proptest!(seeded(24), |(acts in prop::collection::vec(act(), 1..60))| {
        let folder = tempfile::tempdir().unwrap();
        let (file, redis) = runtime.block_on(async {
            for key in server.query::<Vec<String>>(&["KEYS", "*calls*"]).await {
                server.query::<()>(&["DEL", &key]).await;
            }
            let redis = RedisShelf::new(store.clone(), SECRET.into()).unwrap();
            (play(&file_shelf(folder.path(), START), &acts).await, play(&redis, &acts).await)
        });
        for (file, redis) in file.into_iter().zip(redis) {
            prop_assert_eq!(file, redis);
        }
    });
}

#[test]
fn what_is_sealed_opens_only_unchanged_and_as_what_it_was() {
    let [own, other] = [b"one", b"two"].map(|secret| Seal::new(&Keys::new(secret)));
    let sealed = own.close(Part::Reply, "a", &[b"head", b""]).unwrap();
    let opens = |seal: &Seal, part, reference, mut sealed: Vec<u8>| {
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
    let keys = Keys::new(b"the secret of this fixture");
    let shelf = Arc::new(FileShelf::open(folder.path(), keys.id(), START).unwrap());
    let deferred = Deferred::new(shelf.clone(), Embedded::in_memory(Clock::system()), &keys);
    let claim = async |id| deferred.claim(id).await.unwrap().unwrap().call;

    let done = claim("c55e87dba948b295f28d0ae6bc3c699e").await;
    assert_eq!(deferred.reply(&done).await.unwrap().unwrap().body, "made");
    assert_eq!(claim("c44f32efe43ca54008a82cd44112357c").await.state, State::Unknown);
    let waiting = claim("7646bc6ca9e2b8ca27ad97002a76153d").await;
    let sealed = shelf.content(&waiting).await.unwrap().unwrap();
    let request = deferred.open_request(&waiting, sealed).unwrap();
    assert_eq!((&*request.target, &request.message.body[..]), ("/api/waiting", &b"body"[..]));
    assert_eq!(shelf.tend(waiting.submitted).await.unwrap().backlogs, [waiting.backlog]);
}

#[tokio::test]
async fn redis_holds_the_released_format() {
    let (server, store) = redis().await;
    let shelf = RedisShelf::new(store, SECRET.into()).unwrap();
    let (idempotency_key, supersede_key) = (Some("i".into()), Some("s".into()));
    for (reference, to) in [("failed", State::Failed), ("waiting", State::Waiting)] {
        let call = running(&shelf, new_call(reference), true).await;
        shelf.change(Change::of(&call, to, Cause::THROTTLED), START).await.unwrap();
    }
    running(&shelf, NewCall { idempotency_key, supersede_key, ..new_call("running") }, false).await;

    let mut lines = Vec::new();
    for key in server.query::<Vec<String>>(&["KEYS", "*calls*"]).await {
        let words = async |command: &[&str]| server.query::<Vec<String>>(command).await;
        let value = match server.query::<String>(&["TYPE", &key]).await.as_str() {
            "zset" => words(&["ZRANGE", &key, "0", "-1", "WITHSCORES"]).await.join(" "),
            "set" => words(&["SMEMBERS", &key]).await.join(" "),
            "hash" => {
                format!("{:?}", server.query::<BTreeMap<String, String>>(&["HGETALL", &key]).await)
            }
            _ => {
                let bytes: Vec<u8> = server.query(&["GET", &key]).await;
                let call = rmp_serde::from_slice::<BTreeMap<String, serde_json::Value>>(&bytes);
                call.map_or(format!("{bytes:?}"), |call| serde_json::to_string(&call).unwrap())
            }
        };
        lines.push(format!("{key} {value}\n"));
    }
    let node = server.query::<Vec<String>>(&["ZRANGE", "outpace:1:{*calls}:nodes", "0", "0"]).await;
    lines.sort();

    let stored = lines.concat().replace(&node[0], "NODE");
    let released = include_str!("../../../tests/formats/redis-calls-1.txt");
    assert!(released.split_once('\n').unwrap().1 == stored, "Redis holds:\n{stored}");
}

#[test]
fn a_later_format_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    released_format(folder.path(), "PRAGMA user_version = 2;");

    let error = FileShelf::open(folder.path(), SECRET.into(), START).err().unwrap();

    assert!(error.0.contains("format 2, from a later release"), "{error}");
}
