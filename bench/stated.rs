//! Amounts that the provider states and the policy does not, from a cold start.

use std::time::Duration;

use futures_util::future::join_all;
use outpace_testkit::HiddenRule::{Bucket, Fixed};
use outpace_testkit::{Hidden, MockReply, secs};

use crate::report::{Report, Target};
use crate::unknown::{Contender, LATENCY, Stating, Unknown, seeds};

const WINDOW: Duration = secs(2);
const LENGTH: Duration = secs(24);
const CHANGE: Duration = secs(12);
const AUTO: &str = "limits: { calls: { rate: auto, per: 2s, observe: { limit: X-Limit, remaining: X-Left, reset: X-Reset } } }";
const IN_BODY: &str = "limits: { calls: { bucket: auto, per: 1s, observe: { limit: { json: size }, refill: { json: refill }, remaining: { json: left } } } }";

pub async fn run(report: &mut Report) {
    let each: Stating = |reply, (amount, left, reset)| {
        reply
            .header("x-limit", amount)
            .header("x-left", left)
            .header("x-reset", reset.as_secs_f64())
    };
    let openai: Stating = |reply, (amount, left, reset)| {
        let reply = reply
            .header("x-ratelimit-limit-requests", amount)
            .header("x-ratelimit-remaining-requests", left);
        let reply = reply
            .header("x-ratelimit-limit-tokens", 1_000_000)
            .header("x-ratelimit-remaining-tokens", 999_000);
        reply.header("x-ratelimit-reset-requests", format!("{}ms", reset.as_millis()))
    };
    let packed: Stating = |reply, (amount, left, reset)| {
        let reply = reply.header("ratelimit-policy", format!("\"calls\";q={amount};w=2"));
        reply.header("ratelimit", format!("\"calls\";r={left};t={}", reset.as_secs_f64().ceil()))
    };
    let in_body: Stating = |reply: MockReply, (size, left, _)| {
        let body = format!(r#"{{"size": {size}, "refill": {}, "left": {left}}}"#, size / 2.0);
        reply.header("content-type", "application/json").body(body)
    };
    let amount = f64::from(fastrand::Rng::with_seed(seeds(1).start).u32(40..120));
    for (case, rule, stating, provider, factor) in [
        ("A header for each figure", Fixed(amount, WINDOW), each, AUTO, 1.0),
        ("`preset: openai`", Bucket(6.0 * amount, amount / 10.0), openai, "preset: openai", 1.0),
        ("Packed in a header, with `learn`", Fixed(amount, WINDOW), packed, "learn: true", 1.0),
        ("In a JSON body", Bucket(amount, amount / 2.0), in_body, IN_BODY, 1.0),
        ("The amount halves", Fixed(amount, WINDOW), each, AUTO, 0.5),
        ("The amount doubles", Fixed(amount, WINDOW), each, AUTO, 2.0),
    ] {
        let mut hidden = Hidden::new(&[rule], 0);
        hidden.change = Some((CHANGE, factor));
        let unknown = Unknown { hidden, stating, provider, path: "/v1/embeddings", length: LENGTH };
        let contenders = [Contender::NoGateway, Contender::Adaptive, Contender::Outpace];
        let seen = join_all(contenders.map(|contender| unknown.play(contender))).await;
        for (contender, hidden) in contenders.into_iter().zip(seen) {
            report.case(&format!("{case}: {}", contender.name()));
            let target = |target| (contender == Contender::Outpace).then_some(target);
            let from = if factor == 1.0 { Duration::ZERO } else { CHANGE + WINDOW };
            let (used, _) = hidden.score(from, LENGTH, LATENCY);
            report.rounds("Allowance used", &[used], "%", target(Target::AtLeast(95.0)));
            // When the amount falls, a whole window's calls may already be in flight.
            let most =
                if factor < 1.0 { Target::Under(amount + 1.0) } else { Target::Exactly(0.0) };
            report.rounds(
                "429s from the provider",
                &[hidden.throttled.len() as f64],
                "",
                target(most),
            );
        }
    }
}
