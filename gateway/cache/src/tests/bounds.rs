use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn the_reply_used_longest_ago_goes_first() {
    let (fixture, body) = (Fixture::new(), "x".repeat(50_000));
    for n in 0..100 {
        fixture.store(&get(&format!("/{n}")).at(n), "cache-control: max-age=999", &body);
        assert!(fixture.has(&get("/0").at(n + 1)));
    }
    assert!(!fixture.has(&get("/1").at(100)) && fixture.has(&get("/99").at(100)));
    assert!(fixture.cache.usage().evictions >= 79);
}

#[test]
fn keys_and_headers_count() {
    let (fixture, padding) = (Fixture::new(), "x".repeat(5000));
    for n in 0..500 {
        fixture.store(
            &get(&format!("/{n}/{padding}")),
            &format!("{FRESH} | x-padding: {padding}"),
            "",
        );
    }
    assert!((50..105).contains(&fixture.cache.usage().entries), "{:?}", fixture.cache.usage());
}

#[test]
fn a_body_counts_until_its_last_reader_has_it() {
    let fixture = Fixture::holding(&get("/"), FRESH, &"x".repeat(50_000));
    let body = fixture.hit(&get("/")).unwrap().body;
    fixture.cache.resize(0);
    assert_eq!(fixture.cache.usage().entries, 0);
    assert!(fixture.cache.usage().bytes >= 50_000);
    drop(body);
    assert_eq!(fixture.cache.usage().bytes, 0);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(5), ..Default::default() })]

    #[test]
    fn bodies_being_filled_and_stored_stay_within_the_bound(
        sizes in prop::collection::vec((0..40_000usize, any::<bool>(), any::<bool>()), 1..60),
    ) {
        const CAPACITY: u64 = 256 << 10;
        let fixture = Fixture { cache: Cache::new(CAPACITY, &keys(), None) };
        let body = |n: usize| -> Vec<u8> { (0..sizes[n].0).map(|at| (at / 7 + n) as u8).collect() };
        let calls: Vec<_> = (0..sizes.len()).map(|n| get(&format!("/{n}"))).collect();
        let mut open = Vec::new();
        for (n, (size, content_length, at_once)) in sizes.iter().enumerate() {
            let head = if *content_length { format!("{FRESH} | content-length: {size}") } else { FRESH.into() };
            if let ReplyAction::Store(mut writer) = calls[n].head(fixture.fetch(&calls[n]), 200, &head) {
                body(n).chunks(3000).for_each(|chunk| writer.push(chunk));
                match at_once {
                    true => writer.finish(None, time(0)),
                    false => open.push(writer),
                }
            }
            prop_assert!(fixture.cache.usage().bytes <= CAPACITY);
        }
        for mut writer in open {
            writer.finish(None, time(0));
        }

        let mut held = 0;
        for (n, reply) in calls.iter().enumerate().filter_map(|(n, call)| Some((n, fixture.hit(call)?))) {
            prop_assert_eq!(&reply.body, &body(n));
            held += reply.body.len() as u64;
        }
        prop_assert!((held..=CAPACITY).contains(&fixture.cache.usage().bytes));
        fixture.cache.resize(0);
        prop_assert_eq!(fixture.cache.usage().bytes, 0);
    }
}
