//! Keys that load but have no effect.

use super::*;

#[test]
#[rustfmt::skip]
fn each_draws_one_warning_that_names_it() {
    let hour = "limits: { hour: { rate: 1, per: 1h } }";
    for (keys, path) in [
        ("retry: { budget: 10% }".to_owned(), "retry.budget"),
        ("x_ratelimit_headers: true\nlearn: false".into(), "x_ratelimit_headers"),
        ("cost: { usd: 0.0000004 }".into(), "cost.usd"),
        ("usage: { match: /a, input: a }\nlimits: { a: { quota: 1, per: day, unit: output } }".into(), "limits.a.unit"),
        ("throttle: { pause: [m] }\nvalues: { m: { query: m, aliases: { big: 'x*' } } }\nlimits: { a: { rate: 1, per: 1h, by: [m], overrides: { 'x*': 2 } } }".into(), "limits.a.overrides"),
        ("send_credential: { value: { header: X-Key } }".into(), "send_credential"),
        (format!("{hour}\nplans: {{ gold: {{ hour: 5 }} }}"), "plans.gold"),
        ("values: { model: { query: model } }".into(), "values.model"),
        ("cache: { ttl: 1m, revalidate: true }".into(), "cache.ttl"),
        ("routes: { write: { match: POST /a, cache: true } }".into(), "routes.write.cache"),
        ("routes: { a: { match: GET /a, cache: { methods: [POST] } } }".into(), "routes.a.cache.methods"),
        ("routes: { a: { match: /a, cost: { points: 2 } } }\nlimits: { day: { quota: 1, unit: points, per: day, except_routes: [a] } }".into(), "routes.a.cost.points"),
        ("cost: { points: 0 }\nlimits: { day: { quota: 1, unit: points, per: day } }".into(), "limits.day"),
        ("throttle: { pause: [m] }\nvalues: { m: { query: m } }\nlimits: { a: { rate: 1, per: 1h, by: [m], only: { m: [x] }, overrides: { y: 2 } } }".into(), "limits.a.overrides"),
    ] {
        let warnings: Vec<_> = policy(&with_provider(&keys)).warnings.iter().map(ToString::to_string).collect();

        let expected = format!("providers.p.{path}: this has no effect");
        assert!(warnings.len() == 1 && warnings[0].contains(&expected), "{keys}\n{warnings:?}");
    }
}

#[test]
fn caching_posts_draws_a_warning_only_on_a_graphql_path() {
    for (path, warnings) in [("/v1/embeddings", 0), ("/api/GraphQL", 1)] {
        let route =
            format!("routes: {{ a: {{ match: POST {path}, cache: {{ methods: post }} }} }}");

        assert_eq!(policy(&with_provider(&route)).warnings.len(), warnings, "{path}");
    }
}
