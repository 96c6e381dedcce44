use super::*;

fn route(call: &Call) -> String {
    call.route.as_ref().map_or("-".into(), |route| route.name.to_string())
}

#[test]
fn an_exact_host_beats_the_longest_wildcard_which_beats_the_star() {
    let policy = policy(
        "
providers:
  exact: { hosts: [API.a.example., '[::1]:9000'] }
  own: { hosts: api.a.example, callers: [scraper] }
  based: { base_url: 'HTTPS://b.example/v1/' }
  long: { hosts: ['*.a.example', '*.a.example:8443'] }
  short: { hosts: '*.example' }
  star: { hosts: '*', callers: [scraper] }
",
    );
    for (host, port, caller, expected) in [
        ("api.a.example", 443, "", Some(("exact", true))),
        ("api.a.example", 80, "scraper", Some(("own", true))),
        ("api.a.example", 8443, "", Some(("long", false))),
        ("x.y.a.example", 443, "", Some(("long", false))),
        ("a.example", 443, "", Some(("short", false))),
        ("b.example", 80, "", Some(("based", true))),
        ("::1", 9000, "", Some(("exact", true))),
        ("b.example", 444, "", None),
        ("notexample", 443, "", None),
        ("other.test", 1234, "scraper", Some(("star", false))),
    ] {
        let found = policy.provider_for(host, port, &policy.caller_named(caller).unwrap());
        let found = found.map(|found| (found.provider.name.as_str(), found.exact));
        assert_eq!(found, expected, "{host}:{port}");
    }
    assert_eq!(policy.provider("based").unwrap().base_url.as_ref().unwrap().path, "/v1");
    let serves = |name| policy.provider("own").unwrap().serves(&policy.caller_named(name).unwrap());
    assert!(serves("scraper") && !serves("other"));
}

#[test]
fn the_most_specific_route_wins() {
    let routes = with_provider(
        "
routes:
  all: { match: '/items/**' }
  any: { match: '/items/{id}' }
  item: { match: 'get /items/{id}' }
  json: { match: 'GET /items/{id}.json' }
  new: { match: GET /items/new }
  parts: { match: 'GET /items/*/parts' }
  write: { match: ['PUT|DELETE /items/*', POST /items] }
  chat: { match: '/api/chat.*' }
  post: { match: '/api/chat.post*' }
  batch: { match: POST /$batch }
  cafe: { match: /café }
",
    );
    let cases = [
        ("GET /items/new", "new"),
        ("HEAD /items/new", "new"),
        ("GET /items/7", "item"),
        ("GET /items/7.json", "json"),
        ("GET /items/.json", "item"),
        ("GET /items/éé.jsoné", "item"),
        ("PATCH /items/7", "any"),
        ("DELETE /items/new", "write"),
        ("POST /items", "write"),
        ("GET /items", "all"),
        ("GET /items/new/parts", "parts"),
        ("GET /items/7/other/deep", "all"),
        ("GET //items//%6eew/", "new"),
        ("GET /x/../items/./new?a=b", "new"),
        ("GET /api/chat.update", "chat"),
        ("GET /api/chat.postMessage", "post"),
        ("POST /$batch", "batch"),
        ("POST /%24batch", "batch"),
        ("POST /%2524batch", "-"),
        ("GET /items/a%2fb", "item"),
        ("GET /caf%c3%a9", "cafe"),
        ("GET /Items/7", "-"),
        ("GET /", "-"),
    ];
    check(&routes, route, &cases);
}

#[test]
fn a_route_or_a_header_overrides_what_the_method_says_of_repeating() {
    let text = with_provider(
        "
retry: { idempotency_header: Idempotency-Key }
routes:
  upsert: { match: /upsert, idempotent: true }
  send: { match: /send, idempotent: false, cache: { ttl: 1s } }
",
    );
    let show = |call: &Call| format!("{} {}", call.idempotent, call.cache_rule().is_some());
    let cases = [
        ("PUT /", "true true"),
        ("POST /", "false true"),
        ("POST / | Idempotency-Key: 1", "true true"),
        ("POST /upsert", "true true"),
        ("GET /send | Idempotency-Key: 1", "false false"),
    ];
    check(&text, show, &cases);
}

#[test]
fn a_routes_cache_settings_are_laid_over_the_providers() {
    let routes = "
routes:
  off: { match: /off, cache: false }
  own: { match: /own, cache: { revalidate: true } }";
    let show = |call: &Call| format!("{:?}", call.cache_rule().map(|c| (c.ttl, c.revalidate)));
    let cases = [
        ("GET /", "Some((Some(30s), false))"),
        ("GET /own", "Some((Some(30s), true))"),
        ("GET /off", "None"),
    ];
    check(&with_provider(&format!("cache: {{ ttl: 30s }}{routes}")), show, &cases);
    let cases = [("GET /", "None"), ("GET /own", "Some((None, true))")];
    check(&with_provider(&format!("cache: false{routes}")), show, &cases);
}

#[test]
fn a_route_outside_the_base_url_gives_a_warning() {
    let routes = "routes:\n  good: { match: /v2/a }\n  short: { match: /a }\n  all: { match: /** }";
    let policy = policy(&with_provider(&format!("base_url: https://api.example/v2\n{routes}")));
    assert_eq!(policy.warnings.len(), 1);
    assert!(policy.warnings[0].starts_with("p.yaml:7: providers.p.routes.short: no call"));
}

#[test]
fn a_thousand_providers_and_a_thousand_routes_load_and_match() {
    let lines = |line: fn(usize) -> String| (0..1000).map(line).collect::<String>();
    let routes = lines(|n| format!("  r{n}: {{ match: 'GET /r{n}/{{id}}' }}\n"));
    let limits = lines(|n| format!("  l{n}: {{ rate: {n}1, per: 1s, routes: r{n} }}\n"));
    let others = lines(|n| format!("  p{n}: {{ preset: shop, hosts: h{n}.example }}\n"));
    let text = with_provider(&format!("routes:\n{routes}limits:\n{limits}")) + &others;
    let cases = [
        ("GET /r777/1", "l777[account=default] 1/7771"),
        ("GET h999.example/", "second[account=anonymous] 1/10"),
    ];
    check(&text, claims, &cases);
}
