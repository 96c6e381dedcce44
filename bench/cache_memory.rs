//! The gateway's memory while ten times `cache_size` of cacheable replies pass through it.

use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::future::join_all;
use outpace_testkit::{Body, Gateway, Mock, MockReply, Policy, Wire};

use crate::report::{Report, Target};

const MIB: usize = 1 << 20;
const CALLERS: usize = 16;

struct Case {
    name: &'static str,
    cache_mib: usize,
    /// The size of the body of each call, by its number.
    size: fn(usize) -> usize,
}

const CASES: [Case; 3] = [
    Case { name: "1 KiB replies, 32 MiB cache", cache_mib: 32, size: |_| 1 << 10 },
    Case { name: "2 KiB to 1 MiB replies, 256 MiB cache", cache_mib: 256, size: mixed },
    Case { name: "4 MiB replies, 256 MiB cache", cache_mib: 256, size: |_| 4 * MIB },
];

pub async fn run(report: &mut Report) {
    for case in CASES {
        report.case(case.name);
        measure(report, case).await;
    }
}

async fn measure(report: &mut Report, Case { cache_mib, size, .. }: Case) {
    let filler = Bytes::from(vec![b'x'; 4 * MIB]);
    let mock = Mock::answering(Wire::Plain, move |call| {
        let number: usize = call.path().trim_start_matches('/').parse().expect("a number");
        let answer =
            MockReply::status(200).header("cache-control", "max-age=3600").header("etag", number);
        // Half of the replies declare their length.
        match number % 2 {
            0 => answer.body(filler.slice(..size(number))),
            _ => answer.stream(Body::filler(size(number) as u64)),
        }
    })
    .await;
    let policy = Policy::api(&mock, "").with(&format!("server: {{ cache_size: {cache_mib}MiB }}"));
    let gateway = Gateway::start(&policy).await;

    let (client, next, passed) = (gateway.api(), AtomicUsize::new(0), AtomicUsize::new(0));
    let caller = async || {
        while passed.load(Ordering::Relaxed) < 10 * cache_mib * MIB {
            let number = next.fetch_add(1, Ordering::Relaxed);
            let reply = client.get(&format!("/{number}")).key("secret").await.assert_ok();
            assert_eq!(reply.body.len(), size(number));
            passed.fetch_add(size(number), Ordering::Relaxed);
        }
    };
    join_all((0..CALLERS).map(|_| caller())).await;

    let peak = gateway.memory("VmHWM") as f64 / MIB as f64;
    let bound = cache_mib as f64 * 1.25 + 40.0;
    report.check("peak resident memory", peak, "MiB", Target::Under(bound));

    // A cache that kept nothing would meet the bound too, so ask it for the latest replies.
    let calls = next.into_inner();
    let mut held = 0;
    for number in calls - calls / 8..calls {
        let call = client.call("HEAD", &format!("/{number}")).key("secret");
        if call.header("cache-control", "only-if-cached").await.status == 200 {
            held += size(number);
        }
    }
    let share = 100.0 * held as f64 / (cache_mib * MIB) as f64;
    report.check("bodies held, of cache_size", share, "%", Target::AtLeast(25.0));
    report.note("calls", calls as f64, "");
}

/// Spread evenly over the powers of two, and between them.
fn mixed(number: usize) -> usize {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let low = 2048 << random.usize(..9);
    random.usize(low..2 * low)
}
