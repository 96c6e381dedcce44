use http::StatusCode;

use super::*;
use crate::model::{Reply, WaitSource};

#[test]
fn a_pattern_picks_an_account_or_a_value_out_of_the_request() {
    let keys = "
account: { header: [Authorization, X-Other], pattern: 'Credential=([^/]+)/' }
accounts: { main: { keys: [AKIA1] } }
values: { family: { json: model, pattern: '^([a-z]+)-', show: true } }
limits: { a: { rate: 1, per: 1s, by: [account, family] } }";
    let scope = |call: &Call| call.budget_request.claims[0].key.scope.to_string();
    let unlisted = format!("account={},family=none", hash("AKIA2"));
    let long = format!("GET / | Authorization: Credential=AKIA1/{}", "x".repeat(20_000));
    let cases = [
        (
            "GET / | Authorization: AWS4 Credential=AKIA1/2027, S=1 | json model=gpt-5",
            "account=main,family=gpt",
        ),
        (
            "GET / | Authorization: Bearer x | X-Other: Credential=AKIA2/9 | json model=o1",
            &unlisted,
        ),
        ("GET / | Authorization: AKIA1", "account=anonymous,family=none"),
        (&long, "account=anonymous,family=none"),
    ];
    check(&with_provider(keys), scope, &cases);
}

#[test]
fn costs_and_rules_take_patterns_items_and_the_largest_term() {
    let policy = policy(&with_provider(
        r"
limits: { a: { rate: 1000, per: 1s, unit: points } }
cost:
  points:
    estimate: [1, { max: [5, { size: true }, { json: shape, pattern: '^(\d+)x' }], weight: 2 }]
    settle: [{ header: Costs, item: 2, member: n }, { json: note, pattern: 'took_(\d+)' }]
throttle:
  rules:
    - when: { header: Costs, pattern: '^(\w+);', matches: first }
      wait: { json: note, pattern: '_(\d+)$' }",
    ));
    for (request, cost) in [("", 11), (" | size 40", 81), (" | size 40 | json shape=64x9", 129)] {
        let call = call(&policy, &format!("POST /{request}")).unwrap();
        assert_eq!(call.budget_request.claims[0].cost.to_string(), cost.to_string());
    }
    let call = call(&policy, "POST /").unwrap();
    let costs = (HeaderName::from_static("costs"), "first;n=1, second;n=20".parse().unwrap());
    let (headers, fields) =
        (HeaderMap::from_iter([costs]), fields("note=took_3", call.cost_fields()));
    let reply = Reply { status: StatusCode::OK, headers: &headers, fields: &fields };
    assert_eq!(call.settled_cost(0, reply).unwrap().to_string(), "23");
    let rule = &call.provider.throttling.rules[0];
    assert!(rule.conditions[0].holds(reply));
    assert!(matches!(&rule.wait[0], WaitSource::Reply(source, _) if source.texts(reply) == ["3"]));
}

#[test]
fn a_source_that_cannot_work_is_refused_with_its_cause() {
    let cost = |term| {
        format!(
            "limits: {{ a: {{ rate: 1, per: 1s, unit: p }} }}\ncost: {{ p: {{ estimate: {term} }} }}"
        )
    };
    let when = |source| format!("throttle: {{ rules: {{ when: {source} }} }}");
    for (keys, cause) in [
        ("account: { header: A, pattern: 'a+' }".into(), "it has 0 captures"),
        ("account: { header: A, pattern: '(a)(b)' }".into(), "it has 2 captures"),
        ("account: { header: A, pattern: '(a' }".into(), "no usable regular expression"),
        ("account: { header: A, pattern: '(a{900}){900}' }".into(), "size limit"),
        (when("{ header: A, item: 0 }"), "position from 1"),
        (when("{ json: a, item: 1 }"), "needs `header`"),
        (when("{ json: a, form: b }"), "not both"),
        ("account: { query: a, member: b }".into(), "go with `header`"),
        (
            "throttle: { rules: { status: 429, wait: { json: a, left: { json: b } } } }".into(),
            "goes with `refill`",
        ),
        ("limits: { a: { rate: 1, per: 1s, only: { modle: a } } }".into(), "unknown scope name"),
        ("refusals: { status: 429 }".into(), "needs `headers` or `json`"),
        ("refusals: { headers: { Retry-After: 1 } }".into(), "sets this itself"),
        ("refusals: { json: { reason: a } }".into(), "sets this itself"),
        ("refusals: { json: { error: slow } }".into(), "sets this itself"),
        ("refusals: { json: { error: { code: 4 } } }".into(), "sets this itself"),
        (cost("{ size: true, pattern: '(a)' }"), "goes with `json`"),
        (cost("{ size: true, max: [1] }"), "a term has one of"),
        (cost("{ max: [1], default: 2 }"), "inside `max`"),
    ] {
        let error = try_policy(&with_provider(&keys)).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
