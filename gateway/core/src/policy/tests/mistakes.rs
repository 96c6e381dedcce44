//! A broken example of each mistake.

use super::*;

/// Each text must be refused on that line, for a cause that has those words.
#[track_caller]
fn check_refused(wrap: impl Fn(&str) -> String, cases: &[(&str, usize, &str)]) {
    let wrong = cases.iter().filter_map(|(text, line, words)| {
        let said =
            try_policy(&wrap(text)).map_or_else(|error| error.to_string(), |_| "loads".into());
        let right = said.starts_with(&format!("p.yaml:{line}: ")) && said.contains(words);
        (!right || said.contains(SECRET)).then(|| format!("{text:.200}\n  {said}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

/// As `check_refused`, for mistakes on one line inside a provider.
#[track_caller]
fn check_in_provider(wrap: impl Fn(&str) -> String, cases: &[(&str, &str)]) {
    let cases: Vec<_> = cases.iter().map(|(text, words)| (*text, 4, *words)).collect();
    check_refused(|text| with_provider(&wrap(text)), &cases);
}

#[test]
fn an_error_has_file_line_path_and_the_nearest_key() {
    let text = with_provider("limits:\n  second:\n    per: 1s\n    rte: 10");
    assert_eq!(
        try_policy(&text).err().unwrap().to_string(),
        "p.yaml:7: providers.p.limits.second.rte: unknown setting `rte`; did you mean `rate`?"
    );
    assert!(try_policy("# nothing\n").err().unwrap().cause.contains("is empty"));
}

#[test]
#[rustfmt::skip]
fn in_the_yaml() {
    let aliases = (1..12).map(|n| format!("a{n}: &a{n} [{}]", format!("*a{}, ", n - 1).repeat(9)));
    let bomb = format!("a0: &a0 x\n{}", aliases.collect::<Vec<_>>().join("\n"));
    let chain: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1)).collect();
    check_refused(str::to_owned, &[
        ("version: 1\nserver: {}\nversion: 1", 3, "`version` is there twice"),
        ("version: 1\nVersion: 1", 1, "duplicate field `version`"),
        ("server:\n  secret: a: b", 2, "not valid YAML"),
        ("server: { secret: ${A} }", 1, "needs quotes"),
        ("server:\n  secret: !abc", 2, "needs quotes"),
        ("version: 1\n---\nversion: 1", 3, "one YAML document"),
        ("a: &a [*a]", 1, "refers to what holds it"),
        ("a: { <<: 1 }", 1, "<< takes a map"),
        ("version: 1\n\0\nunmatched: deny", 2, "unprintable character"),
        ("version: 1\n# \x07", 2, "control characters"),
        ("server:\n  secret: {{ secret }}", 2, "needs quotes"),
        ("unmatched:\u{a0}deny", 1, "the colon after `unmatched` is followed by a no-break space (U+00A0)"),
        ("server:\n  threads:\u{a0}1\n  drain: 1s", 2, "the colon after `threads` is followed by a no-break"),
        ("server:\n  drain: 1s\n  threads:\u{a0}1", 3, "the colon after `threads` is followed by a no-break"),
        ("server:\u{a0}\n  threads: 1", 1, "the colon after `server` is followed by a no-break"),
        ("server: { drain: 1s, threads:\u{202f}1 }", 1, "`threads` is followed by a no-break space (U+202F)"),
        ("server: { drain: 1s,\u{a0}threads: 1 }", 1, "a name on this line begins with a no-break"),
        ("server:\n  threads\u{a0}: 1", 2, "`threads` is followed by a no-break space (U+00A0); delete"),
        ("providers:\n  crm\u{200b}: {}", 2, "`crm` is followed by an invisible character (U+200B)"),
        ("server:\n\u{a0}\u{a0}threads: 1", 2, "indented with a no-break space"),
        ("- a", 1, "but found a list"),
        (&"- ".repeat(100_000), 1, "nested more than 32"),
        (&format!("a0: &a0 x\n{chain}"), 33, "nested more than 32"),
        (&bomb, 7, "with aliases expanded"),
        ("server:\n  secret: ${UNSET}", 2, "UNSET is not set"),
        ("server:\n  secret: ${A", 2, "never closed"),
        ("server:\n  secret: ${A:-b}", 2, "is written ${NAME}"),
        ("server:\n  secret: ${file:no-such-file}", 2, "no-such-file"),
    ]);
}

#[test]
#[rustfmt::skip]
fn at_the_top() {
    check_refused(str::to_owned, &[
        ("version: 2", 1, "version 1 only"),
        ("unmatched: dney", 1, "did you mean `deny`?"),
        ("server:\n  listen: 8080", 2, "such as 127.0.0.1:8080"),
        ("server:\n  listen: 0.0.0.0:8080", 2, "needs `callers` or `server.allow_from`"),
        ("server:\n  admin: 0.0.0.0:8081", 2, "needs `server.admin_token`"),
        ("server:\n  listen: 127.0.0.1:8081", 1, "the same address"),
        ("server:\n  admin_read_token: a", 2, "needs an `admin_token`"),
        ("server:\n  admin_token: ''", 2, "it is empty"),
        ("server:\n  allow_from: []", 2, "the list is empty"),
        ("server:\n  allow_from:\n    - 10.0.0.0/8\n    - 10.0.0.0/33", 4, "`10.0.0.0/33` is not"),
        ("server:\n  max_metric_lines: 999", 2, "at least 1000"),
        ("server:\n  threads: 0", 2, "at least 1"),
        ("server:\n  threads: 9999", 2, "at most 1024"),
        ("server:\n  cache_size: 1 parsec", 2, "not a size"),
        ("server:\n  cache_disk: 10", 2, "at least 1MiB"),
        ("server:\n  cache_size: 0\n  cache_disk: 1GiB", 3, "through memory"),
        ("providers:\n  p:\n    base_url: https://a.example\n    cache: { methods: POST }", 4, "only a route"),
        ("providers:\n  p:\n    base_url: https://a.example\n    routes:\n      a: { match: /a, cache: { methods: PUT } }", 5, "cannot be cached"),
        ("providers:\n  p:\n    base_url: https://a.example\n    routes:\n      a: { match: /a, idempotent: false, cache: { methods: POST } }", 5, "idempotent: false"),
        ("server:\n  names: [a b]", 2, "not a host name"),
        ("server:\n  ca: { cert: a }", 2, "`key` is required"),
        ("callers:\n  a:", 2, "`password` is required"),
        ("callers:\n  'a:b': { password: p }", 2, "cannot be a name"),
        ("callers: { orders: { password: p } }\nproviders:\n  p: { hosts: a, callers: order }", 3, "did you mean `orders`?"),
        ("providers:\n  p:", 2, "needs `hosts` or a `base_url`"),
        ("providers:\n  p: { hosts: 'https://a' }", 2, "is not a host"),
        ("providers:\n  p: { hosts: 'a*.b' }", 2, "is not a host"),
        ("providers:\n  p: { hosts: a }\n  q: { base_url: 'https://A./x' }", 3, "`p` has the same host"),
        ("providers:\n  p: { hosts: a, callers: [c] }\n  q: { hosts: a, callers: [c, d] }", 3, "`p` has the same host"),
        ("providers:\n  p:\n    preset: shpo", 3, "did you mean `shop`?"),
        ("providers:\n  p:\n    preset: shop\n    limits: { secnd: null }", 4, "did you mean `second`?"),
        ("providers:\n  p:\n    preset: shop\n    routes: { search: null }", 2, "unknown route `search`"),
        ("providers:\n  p:\n    preset: shop\n    cost: { points: 3 }", 4, "unknown unit"),
    ]);
}

#[test]
#[rustfmt::skip]
fn in_a_provider() {
    check_in_provider(str::to_owned, &[
        ("base_url: api.example", "write it like https://"),
        ("base_url: https://me:${SECRET}@api.example", "with no user"),
        ("base_url: https://api.example/a/../b", "dot segments"),
        ("docs: { url: 'javascript:x' }", "http or https URL"),
        ("docs: { reviewed: 2026-02-30 }", "not a date"),
        ("margin: 100", "not a duration"),
        ("margin: -1s", "not a duration"),
        ("margin: 1,000ms", "not a duration"),
        ("timeout: { connect: 0 }", "at least 1ms"),
        ("retry: { attempts: 0 }", "from 1 to 100"),
        ("retry: { budget: 10 }", "not a percentage"),
        ("breaker: sometimes", "not true or false"),
        ("breaker: { after: 0 }", "at least 1"),
        ("breaker: { afer: 3 }", "did you mean `after`?"),
        ("breaker: { on: [] }", "the list is empty"),
        ("breaker: { on: [conect] }", "`conect` is not connect, timeout"),
        ("breaker: { on: [429] }", "a server's error such as 5xx"),
        ("latency_credit: maybe", "not true or false"),
        ("account: Authorization", "expected a map with settings from header"),
        ("account: {}", "it needs `header`"),
        ("account: { path: shop }", "unknown capture `shop`"),
        ("accounts: { a: {} }", "needs `keys` or `callers`"),
        ("accounts: { a: { keys: k } }", "need `account`"),
        ("accounts: { a: { keys: '${SECRET}' }, b: { keys: '${SECRET}' } }\naccount: { header: K }", "`a` has this one too"),
        ("accounts: { a: { callers: c }, b: { callers: c } }", "`a` has this one too"),
        ("accounts: { default: { limits: { k: 1 } } }\nlimits: { l: { concurrency: 1 } }", "did you mean `l`?"),
        ("accounts: { default: { limits: { l: 1 } } }\nlimits: { l: { concurrency: 1, by: [] } }", "does not have `account`"),
        ("values: { host: { json: a } }", "built in"),
        ("values: { v: { header: X-Api-Key, show: true } }", "cannot be shown"),
        ("values: { v: { json: 'a..b' } }", "not a JSON path"),
        ("cache: { ignore_headers: [Cookie] }", "must not ignore it"),
        ("cache: { ignore_headers: [X-Org] }\naccount: { header: x-org }", "must not ignore it"),
        ("routes: { a: { match: '/{x}' }, b: { match: '/*/' } }", "ties with a pattern of the route `a`"),
        ("routes: { a: {} }", "needs `match`"),
        ("throttle: { pause: group }\nroutes: { a: { match: '/{group}' } }", "rename the capture"),
        ("throttle: { backoff: { first: 2s, max: 1s } }", "less than `first`"),
        ("throttle: { backoff: { first: 0 } }", "at least 1ms"),
    ]);
    check_in_provider(|pattern| format!("routes: {{ r: {{ match: '{pattern}' }} }}"), &[
        ("GET", "write it like"),
        ("GET items/1", "begin with a slash"),
        ("GTE /a", "method is unknown"),
        ("/a?b=c", "no query"),
        ("/**/a", "last segment"),
        ("/{a}-{b}", "one * or one {name}"),
        ("/{a}/{a}", "have one name"),
    ]);
}

#[test]
#[rustfmt::skip]
fn in_a_limit() {
    let wrap = |keys: &str| format!("limits: {{ l: {{ {keys} }} }}\nroutes: {{ search: {{ match: /s }} }}");
    check_in_provider(wrap, &[
        ("per: 1s", "one of `rate`"),
        ("rate: 1, quota: 1, per: day", "one of `rate`"),
        ("rate: 1", "`rate` needs `per`"),
        ("rate: -1, per: 1s", "not a number"),
        ("rate: .inf, per: 1s", "not a number"),
        ("rate: '1,5', per: 1s", "not a number"),
        ("rate: 12,000, per: 1s", "write it like 12_000"),
        ("rate: 0.5, per: 1s", "calls are whole"),
        ("rate: 1, per: 0s", "at least 1ms"),
        ("rate: 1, per: month", "use a quota"),
        ("rate: 1, per: 1s, timezone: UTC", "does not go with `rate`"),
        ("bucket: 1, per: 1s", "needs `refill`"),
        ("bucket: 1, per: 1s, refill: 0", "more than 0"),
        ("quota: 1, per: 24h", "unknown calendar period"),
        ("quota: 1, per: day, timezone: Mars/Base", "not a time zone"),
        ("quota: 1, per: day, start_day: 1", "only a week or a month"),
        ("quota: 1, per: month, start_day: 32", "from 1 to 31"),
        ("quota: 1, per: week, start_day: munday", "did you mean `monday`?"),
        ("concurrency: 1, unit: points", "does not apply"),
        ("concurrency: 1, routes: serach", "did you mean `search`?"),
        ("concurrency: 1, routes: []", "the list is empty"),
        ("concurrency: 1, routes: search, except_routes: search", "not both"),
        ("concurrency: 1, by: acount", "did you mean `account`?"),
        ("concurrency: 1, reserve: { a: 1, b: 1 }", "more than the limit"),
        ("concurrency: 1, headroom: { low: 2 }", "shared amount"),
        ("concurrency: 1, headroom: { low: 101% }", "up to 100%"),
        ("concurrency: 1, overrides: { acme: 2 }", "unknown account `acme`"),
        ("concurrency: 1, overrides: { default: { rate: 2 } }", "another kind"),
        ("concurrency: 1, overrides: { default: 2, account=default: 3 }", "an amount already"),
        ("concurrency: 1, by: [], overrides: { a: 2 }", "no value to override"),
        ("concurrency: 1, by: [host, route], overrides: { a: 2 }", "as in host=a"),
        ("concurrency: 1, by: route, overrides: { rout=a: 2 }", "did you mean `route`?"),
        ("rate: auto, per: 1m, observe: { limit: L, part_of: 1m }", "longer than `per`"),
        ("rate: 1, per: 1s, observe: { part_of: 1m }", "needs `limit`"),
        ("rate: auto, per: 1s, observe: { limit: L, used: U, part_of: 1m }", "about the longer period"),
        ("bucket: auto, per: 1s, observe: { limit: L, part_of: 1m }", "only a rate"),
        ("rate: 1, per: 1s, observe: { reset: R }", "`remaining` or `used`"),
        ("rate: 1, per: 1s, observe: { used: U, format: epoch }", "needs `reset`"),
        ("rate: 1, per: 1s, observe: { used: { member: m } }", "needs `header`"),
    ]);
}

#[test]
#[rustfmt::skip]
fn in_a_cost_or_a_rule() {
    let limits = "limits: { l: { rate: 1, per: 1s, unit: points }, c: { concurrency: 1 }, \
                  t: { rate: 1, per: 1s, unit: seconds } }";
    check_in_provider(|cost| format!("cost: {{ {cost} }}\n{limits}"), &[
        ("pionts: 1", "did you mean `points`?"),
        ("requests: 2", "counts each call once"),
        ("points: {}", "needs `estimate` or `settle`"),
        
        ("points: { estimate: { json: a, size: true } }", "a term has one of"),
        ("points: { settle: { size: true } }", "unknown setting `size`"),
        ("points: { settle: { json: a, weight: { by: model, values: {}, default: 1 } } }", "unknown scope name"),
        ("points: { settle: { json: a, weight: { by: route, values: {} } } }", "`default` is required"),
        ("seconds: { settle: { json: a } }", "time spent upstream"),
    ]);
    check_in_provider(|rule| format!("throttle: {{ rules: [{{ {rule} }}] }}\n{limits}"), &[
        ("outcome: ignore", "needs `status` or `when`"),
        ("status: 600", "not a status"),
        ("status: 429, probe: 1m", "needs `outcome: exhausted`"),
        ("status: 429, outcome: ignore, wait: 1s", "pauses nothing"),
        ("status: 429, routes: r", "unknown route `r`"),
        ("status: 429, wait: { reset: ll }", "did you mean `l`?"),
        ("status: 429, wait: { reset: c }", "never resets"),
        ("status: 429, wait: { reset: l, json: a }", "stands alone"),
    ]);
}

#[test]
fn no_error_shows_what_a_variable_held() {
    let templates = [
        "margin: @",
        "preset: @",
        "account: { path: @ }",
        "account: { header: K, unlisted: @ }",
        "limits: { l: { rate: @ } }",
        "limits: { l: { rate: 1, per: @ } }",
        "limits: { l: { quota: 1, per: @ } }",
        "limits: { l: { concurrency: 1, by: @ } }",
        "routes: { r: { match: @ } }",
        "limits: @",
    ];
    for template in templates {
        let error =
            try_policy(&with_provider(&template.replace('@', "'${SECRET}'"))).err().unwrap();
        assert!(!format!("{error} {error:?}").contains(SECRET), "{error}");
    }
    check_in_provider(str::to_owned, &[("margin: ${SECRET}s", "`${SECRET}s` is not a duration")]);
}

#[test]
#[rustfmt::skip]
fn in_top_level_limits() {
    let policy = |keys: &str| format!("limits: {{ cap: {{ quota: 9, per: month, {keys} }} }}\n{}", with_provider(""));
    check_refused(policy, &[
        ("unit: usd", 1, "no provider has a `cost` in `usd`"),
        ("providers: [q]", 1, "provider `q`"),
        ("providers: [p], unit: usd", 1, "this provider has no `cost`"),
        ("routes: [chat]", 1, "route `chat`"),
        ("by: [model]", 1, "scope name `model`"),
        ("by: [provider], overrides: { q: 1 }", 1, "provider `q`"),
        ("observe: { remaining: X-Left }", 1, "type its amount"),
        ("refund: [7xx]", 1, "7xx"),
    ]);
}
