use http::StatusCode;

use super::*;
use crate::model::Reply;

const METERED: &str = "
values: { model: { json: model } }
cost: { points: 2 }
limits:
  points: { rate: 1000, per: 1m, unit: Points, by: [] }
  time: { rate: 60, per: 1m, unit: seconds, by: [] }
routes:
  free: { match: /free, cost: { points: 0, seconds: 3 } }
  batch:
    match: /batch
    cost: { points: { estimate: [1, { length: items, weight: 0.5 }], settle: { header: Cost } } }
  chat:
    match: /chat
    cost:
      points:
        estimate: [{ size: true, weight: 0.25 }, { json: [most, max], default: 100 }]
        settle:
          - { json: usage.in, weight: { by: model, values: { small: 0.0000005 }, default: 2 } }
          - { json: 'usage.out[]', default: 0 }
";

#[test]
fn a_cost_is_estimated_from_the_request() {
    let show = |call: &Call| {
        call.budget_request
            .claims
            .iter()
            .map(|claim| claim.cost.to_string())
            .collect::<Vec<_>>()
            .join(" ")
    };
    let cases = [
        ("GET /", "2 0.000001"),
        ("GET /free", "3"),
        ("POST /batch | json items=[9]", "5.5 0.000001"),
        ("POST /batch | json items=text", "1.5 0.000001"),
        ("POST /batch", "1 0.000001"),
        ("POST /chat | size 40", "110 0.000001"),
        ("POST /chat | size 40 | json max=7 most=5", "15 0.000001"),
        ("POST /chat | json most=-5 max=7", "7 0.000001"),
        ("POST /chat | json max=NaN", "100 0.000001"),
        ("POST /chat | json max=0", "0.000001 0.000001"),
        ("POST /chat | json max=1001", "1000 0.000001"),
    ];
    check(&with_provider(METERED), show, &cases);
}

#[test]
fn a_cost_is_settled_only_from_a_reply_that_states_it() {
    let policy = policy(&with_provider(METERED));
    let headers = HeaderMap::from_iter([(HeaderName::from_static("cost"), 7.into())]);
    for (request, json, expected) in [
        ("POST /batch", "", Some("7")),
        ("POST /chat", "usage.in=10 usage.out[]=1 usage.out[]=2", Some("23")),
        ("POST /chat | json model=small", "usage.in=1000", Some("0.0005")),
        ("POST /chat", "usage.out[]=1", None),
        ("POST /chat", "", None),
        ("POST /", "usage.in=10", None),
    ] {
        let call = call(&policy, request).unwrap();
        let fields = fields(json, call.cost_fields());
        let reply = Reply { status: StatusCode::OK, headers: &headers, fields: &fields };
        let settled = call.settled_cost(0, reply).map(|cost| cost.to_string());
        assert_eq!(settled.as_deref(), expected, "{request}: {json}");
        assert_eq!(call.settled_cost(1, reply), None);
    }
}

#[test]
fn only_a_fixed_cost_can_be_too_high() {
    let keys = "limits: { a: { rate: 10, per: 1s, unit: p } }\ncost: { p: 11 }\n\
                routes: { guessed: { match: /guessed, cost: { p: { estimate: 11 } } } }";
    let cost = |call: &Call| call.budget_request.claims[0].cost.to_string();
    check(&with_provider(keys), cost, &[("GET /", "cost_too_high"), ("GET /guessed", "10")]);
}
