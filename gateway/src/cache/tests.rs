//! Memory and a real file together.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use http::{HeaderMap, Method, StatusCode};
use outpace_cache::{
    Cache, CacheRequest, CachedReply, Lookup, Purge, ReceivedHead, ReplyAction, Sharing,
};
use outpace_clock::Clock;
use outpace_core::model::{CacheRule, Origin, Priority, SecretKeys};
use tempfile::TempDir;

use super::disk::Disk;
use super::local::LocalCache;

const MEMORY: u64 = 1 << 20;

fn origin() -> Origin {
    Origin::parse("api.example", true).unwrap()
}

fn open(folder: &Path, keys: &SecretKeys) -> Arc<LocalCache> {
    let disk = Arc::new(Disk::open(folder, 1 << 20, keys).unwrap());
    Arc::new(LocalCache { memory: Cache::new(MEMORY, keys, Some(disk.clone())), disk: Some(disk) })
}

/// A copy of the files, as a crash at this moment would leave them.
fn crash(folder: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    // The count goes first, since the gateway may commit again during the copy.
    for name in ["cache.db-commits", "cache.db", "cache.db-wal"] {
        std::fs::copy(folder.join(name), copy.path().join(name)).unwrap();
    }
    copy
}

/// A GET by `client`, which the reply varies on. On a miss, the provider answers `body`.
async fn get(cache: &Arc<LocalCache>, target: &str, client: u8, body: &str) -> Option<CachedReply> {
    let header = |(name, value): (&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    let (clock, mut read) = (Clock::system(), Vec::new());
    let request = CacheRequest {
        provider: "api",
        rule: &CacheRule::default(),
        method: &Method::GET,
        origin: &origin(),
        target,
        headers: &HeaderMap::from_iter([header(("user-agent", &client.to_string()))]),
        body: None,
        credential: None,
        priority: Priority::Normal,
        arrived: clock.now(),
    };
    let fetch = loop {
        match cache.memory.lookup(&request, Sharing::Alone, &read, clock.now()) {
            Lookup::Hit(reply) => return Some(reply),
            Lookup::Fetch(fetch) => break fetch,
            Lookup::Read(missing) => {
                read.push(missing.key);
                cache.read(missing, &clock).await;
            }
            _ => panic!("the call is neither a hit nor a miss"),
        }
    };
    let headers = [("cache-control", "max-age=2000000000"), ("vary", "user-agent")];
    let (headers, now) = (&HeaderMap::from_iter(headers.map(header)), clock.now());
    let head =
        ReceivedHead { status: StatusCode::OK, headers, sent: now, received: now, limits: &[] };
    let ReplyAction::Store(mut writer) = fetch.receive(&request, &head) else {
        panic!("not stored")
    };
    writer.push(body.as_bytes());
    writer.finish(Some([("usd".into(), 0.5)].into()), now);
    None
}

#[tokio::test]
async fn no_mix_of_writes_purges_evictions_and_crashes_serves_an_old_reply() {
    let keys = SecretKeys::new(b"secret");
    for seed in 0..4 {
        let (mut random, mut folder) = (fastrand::Rng::with_seed(seed), TempDir::new().unwrap());
        let (mut cache, mut versions, mut hits) = (open(folder.path(), &keys), HashMap::new(), 0);
        for step in 1..400 {
            let target = format!("/{}", random.u8(..8));
            match random.u8(..30) {
                0 | 1 => {
                    versions.insert(target.clone(), step);
                    cache.memory.invalidate(cache.memory.outdated_by(&origin(), &target, None)[0]);
                    cache.sync().await;
                }
                2 => {
                    let prefix = format!("https://api.example{target}");
                    versions.insert(target, step);
                    cache.purge(&Purge::new(None, Some(&prefix)).unwrap()).await;
                }
                3 => {
                    folder = crash(folder.path());
                    cache = open(folder.path(), &keys);
                    cache.flush().await;
                }
                4..8 => {
                    cache.memory.resize(0);
                    cache.memory.resize(MEMORY);
                }
                _ => {
                    let client = random.u8(..3);
                    let body = format!("{target} {client} {:?}", versions.get(&target));
                    if let Some(hit) = get(&cache, &target, client, &body).await {
                        assert_eq!(hit.body, body, "seed {seed}, step {step}");
                        hits += 1;
                    }
                }
            }
        }
        assert!(hits > 50, "seed {seed}: {hits} hits");
    }
}

#[tokio::test]
async fn a_log_that_has_lost_its_end_brings_back_no_removed_reply() {
    let (folder, keys) = (TempDir::new().unwrap(), SecretKeys::new(b"secret"));
    let cache = open(folder.path(), &keys);
    get(&cache, "/a", 0, "old").await;
    cache.flush().await;
    let before = crash(folder.path());
    cache.memory.invalidate(cache.memory.outdated_by(&origin(), "/a", None)[0]);
    cache.sync().await;

    let damaged = crash(folder.path());
    std::fs::copy(before.path().join("cache.db-wal"), damaged.path().join("cache.db-wal")).unwrap();

    assert!(get(&open(before.path(), &keys), "/a", 0, "").await.is_some());
    assert!(get(&open(damaged.path(), &keys), "/a", 0, "").await.is_none());
}

#[tokio::test]
async fn a_full_cache_drops_its_oldest_replies() {
    let (folder, body) = (TempDir::new().unwrap(), "x".repeat(20_000));
    let cache = open(folder.path(), &SecretKeys::new(b"secret"));
    for number in 0..200 {
        get(&cache, &format!("/{number}"), 0, &body).await;
    }
    cache.flush().await;
    cache.memory.resize(0);
    cache.memory.resize(MEMORY);

    assert!(
        get(&cache, "/170", 0, "").await.is_some() && get(&cache, "/100", 0, "").await.is_none()
    );
    let file = rusqlite::Connection::open(folder.path().join("cache.db")).unwrap();
    let pages: u32 = file.pragma_query_value(None, "page_count", |row| row.get(0)).unwrap();
    assert!((200..270).contains(&pages), "{pages} pages of 4 KiB");
}

#[tokio::test]
async fn format_1_opens_under_its_secret_and_under_no_other() {
    let rotated = SecretKeys::of_list(b"new", &["secret".into()]);
    for (keys, opens) in
        [(SecretKeys::new(b"secret"), true), (rotated, true), (SecretKeys::new(b"other"), false)]
    {
        let folder = TempDir::new().unwrap();
        let file = rusqlite::Connection::open(folder.path().join("cache.db")).unwrap();
        file.execute_batch(include_str!("../../../tests/formats/cache-1.sql")).unwrap();
        drop(file);
        std::fs::write(folder.path().join("cache.db-commits"), 1_u64.to_le_bytes()).unwrap();

        let hit = get(&open(folder.path(), &keys), "/a?page=1", 0, "").await;

        assert_eq!(hit.is_some(), opens);
        assert!(hit.is_none_or(|it| it.body == "kept" && it.used.unwrap()[0].1 == 0.5));
    }
}
