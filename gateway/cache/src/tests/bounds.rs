use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn the_reply_used_longest_ago_goes_first() {
    let (rig, body) = (Rig::new(), "x".repeat(50_000));
    for n in 0..100 {
        rig.store(&get(&format!("/{n}")).at(n), "cache-control: max-age=999", &body);
        assert!(rig.has(&get("/0").at(n + 1)));
    }
    assert!(!rig.has(&get("/1").at(100)) && rig.has(&get("/99").at(100)));
    assert!(rig.cache.usage().evictions >= 79);
}

#[test]
fn keys_and_headers_count() {
    let (rig, padding) = (Rig::new(), "x".repeat(5000));
    for n in 0..500 {
        rig.store(&get(&format!("/{n}/{padding}")), &format!("{FRESH} | x-padding: {padding}"), "");
    }
    assert!((50..105).contains(&rig.cache.usage().entries), "{:?}", rig.cache.usage());
}

#[test]
fn a_body_counts_until_its_last_reader_has_it() {
    let rig = Rig::holding(&get("/"), FRESH, &"x".repeat(50_000));
    let body = rig.hit(&get("/")).unwrap().body;
    rig.cache.resize(0);
    assert_eq!(rig.cache.usage().entries, 0);
    assert!(rig.cache.usage().bytes >= 50_000);
    drop(body);
    assert_eq!(rig.cache.usage().bytes, 0);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(5), ..Default::default() })]

    #[test]
    fn bodies_being_filled_and_stored_stay_within_the_bound(
        sizes in prop::collection::vec((0..40_000usize, any::<bool>(), any::<bool>()), 1..60),
    ) {
        const CAPACITY: u64 = 256 << 10;
        let rig = Rig { cache: Cache::new(CAPACITY) };
        let body = |n: usize| -> Vec<u8> { (0..sizes[n].0).map(|at| (at / 7 + n) as u8).collect() };
        let calls: Vec<_> = (0..sizes.len()).map(|n| get(&format!("/{n}"))).collect();
        let mut open = Vec::new();
        for (n, (size, announced, at_once)) in sizes.iter().enumerate() {
            let head = if *announced { format!("{FRESH} | content-length: {size}") } else { FRESH.into() };
            if let Verdict::Store(mut fill) = calls[n].head(rig.fetch(&calls[n]), 200, &head) {
                body(n).chunks(3000).for_each(|chunk| fill.push(chunk));
                match at_once {
                    true => fill.finish(time(0)),
                    false => open.push(fill),
                }
            }
            prop_assert!(rig.cache.usage().bytes <= CAPACITY);
        }
        open.into_iter().for_each(|mut fill| fill.finish(time(0)));

        let mut held = 0;
        for (n, answer) in calls.iter().enumerate().filter_map(|(n, call)| Some((n, rig.hit(call)?))) {
            prop_assert_eq!(&answer.body, &body(n));
            held += answer.body.len() as u64;
        }
        prop_assert!((held..=CAPACITY).contains(&rig.cache.usage().bytes));
        rig.cache.resize(0);
        prop_assert_eq!(rig.cache.usage().bytes, 0);
    }
}
