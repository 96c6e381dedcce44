//! Runs `tests/presets/NAME.yaml` for each preset. `tests/presets/README.md` has the format.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::future::join_all;
use regex_lite::Regex;
use serde::Deserialize;

use super::*;

const CALLERS: usize = 120;
const LATENCY: Duration = Duration::from_millis(30);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Description {
    hosts: Vec<String>,
    limits: Vec<Limit>,
    overloads: Vec<Overload>,
    throttles: Vec<Throttle>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Limit {
    calls: String,
    sliding: Option<f64>,
    fixed: Option<f64>,
    seconds: f64,
    bucket: Option<f64>,
    refill: f64,
    concurrency: Option<f64>,
    units_a_call: Option<f64>,
    states: BTreeMap<String, String>,
    refuses: Option<Answer>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Overload {
    calls: Vec<String>,
    accepted: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Throttle {
    call: String,
    answer: Answer,
    pauses: Option<f64>,
    exhausts: Option<f64>,
    stops: Vec<String>,
    spares: Vec<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Answer {
    status: Option<u16>,
    headers: BTreeMap<String, String>,
    json: Option<Value>,
    event: Option<Value>,
}

fn descriptions() -> impl Iterator<Item = (String, Description)> {
    let only = std::env::var("PRESET").ok();
    let names =
        preset_names().into_iter().filter(move |name| only.as_ref().is_none_or(|it| it == name));
    names.map(|name| {
        eprintln!("The preset {name}:");
        let text = std::fs::read_to_string(project_path(&format!("tests/presets/{name}.yaml")));
        let description = serde_yaml::from_str(&text.expect("each preset has a test")).unwrap();
        (name, description)
    })
}

#[tokio::test]
async fn each_preset_covers_its_hosts() {
    for (name, Description { hosts, .. }) in descriptions() {
        let setup =
            Setup::new(&Policy::new(&format!("providers: {{ api: {{ preset: {name} }} }}")));
        assert!(!hosts.is_empty());
        for host in hosts {
            let ran = setup.command(&["explain", "GET", &host, "--json"]).run().await.assert_ok();
            assert_eq!(
                serde_json::from_str::<Value>(&ran.stdout).unwrap()["provider"],
                "api",
                "{host}"
            );
        }
    }
}

#[tokio::test]
async fn each_presets_throttles_pause_what_they_are_about() {
    for (name, description) in descriptions() {
        for Throttle { call, answer, pauses, exhausts, stops, spares } in description.throttles {
            eprintln!("  {call}");
            let mut scene = answered(&name, &call, answer.reply()).await;
            scene = match (pauses, exhausts) {
                (Some(seconds), _) => scene.pauses_for(seconds).await.stops(&call).await,
                (_, Some(seconds)) => scene.exhausts(seconds).await.stops(&call).await,
                (None, None) => {
                    assert_eq!(scene.gateway.incidents().await, [Value::Null; 0]);
                    scene.spares(&call).await
                }
            };
            for call in stops {
                scene = scene.stops(&call).await;
            }
            for call in spares {
                scene = scene.spares(&call).await;
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn under_overload_no_preset_draws_a_throttle() {
    for (name, Description { limits, overloads, .. }) in descriptions() {
        for overload in overloads {
            eprintln!("  {:?}", overload.calls);
            overload.run(&name, &limits).await;
        }
    }
}

impl Overload {
    /// Goes on until the provider has accepted enough, and the gateway has since held calls back.
    async fn run(&self, preset: &str, limits: &[Limit]) {
        let (mock, throttled) = enforcing(limits).await;
        let gateway = under(preset, "queue: { max_wait: 300ms }", &mock).await;
        let (serial, refused, is_done) =
            (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
        let caller = async || {
            while !is_done.load(SeqCst) {
                let serial = serial.fetch_add(1, SeqCst);
                let call =
                    self.calls[serial % self.calls.len()].replace("{n}", &serial.to_string());
                if request(&gateway, &mock, &call).await.status != 200 {
                    refused.fetch_add(usize::from(mock.count() >= self.accepted), SeqCst);
                    tokio::time::sleep(millis(200)).await;
                }
            }
        };
        let watch = async {
            let has_ended = async || refused.load(SeqCst) >= 10 || throttled.load(SeqCst) > 0;
            eventually(&format!("{} accepted calls, then refusals", self.accepted), has_ended)
                .await;
            is_done.store(true, SeqCst);
        };
        tokio::join!(join_all((0..CALLERS).map(|_| caller())), watch);
        assert_eq!(throttled.load(SeqCst), 0, "throttles among {} calls", mock.count());
    }
}

/// A provider with these limits, and how many calls it has throttled.
async fn enforcing(limits: &[Limit]) -> (Mock, Arc<AtomicUsize>) {
    let limits: Vec<_> =
        limits.iter().map(|it| (Regex::new(&it.calls).unwrap(), it.clone())).collect();
    let (budgets, start) = (Mutex::new(HashMap::new()), Instant::now());
    let throttled = Arc::new(AtomicUsize::new(0));
    let count = throttled.clone();
    let mock = Mock::start(Wire::Plain, move |call| {
        let (text, mut budgets) = (text_of(&call), budgets.lock().unwrap());
        let (now, mut answer) =
            (start.elapsed(), Answer { status: Some(200), ..Answer::default() });
        let mut stated = Vec::new();
        for (index, (pattern, limit)) in limits.iter().enumerate() {
            let Some(found) = pattern.captures(&text) else { continue };
            let scope: Vec<_> =
                found.iter().skip(1).flatten().map(|it| it.as_str().to_owned()).collect();
            let budget =
                budgets.entry((index, scope)).or_insert_with(|| Hidden::new(&[limit.rule()], 0));
            if budget.call(now, LATENCY).is_err() {
                count.fetch_add(1, SeqCst);
                answer = limit.refuses.clone().unwrap_or_default();
            }
            stated.extend(limit.headers(budget.standing(now)));
        }
        answer.headers.extend(stated);
        async move {
            tokio::time::sleep(LATENCY).await;
            answer.reply()
        }
    });
    (mock.await, throttled)
}

/// In the form in which a description writes a call.
fn text_of(call: &Arrival) -> String {
    let headers =
        call.headers.iter().map(|(name, value)| format!(" | {name}: {}", value.to_str().unwrap()));
    let body = String::from_utf8_lossy(&call.body);
    format!("{} {}{} | {body}", call.method, call.target, headers.collect::<String>())
}

impl Limit {
    fn rule(&self) -> HiddenRule {
        let window = Duration::from_secs_f64(self.seconds);
        match (self.sliding, self.fixed, self.bucket, self.concurrency) {
            (Some(amount), None, None, None) => HiddenRule::Sliding(amount, window),
            (None, Some(amount), None, None) => HiddenRule::Fixed(amount, window),
            (None, None, Some(size), None) => HiddenRule::Bucket(size, self.refill),
            (None, None, None, Some(cap)) => HiddenRule::Cap(cap),
            _ => panic!("a limit has one of sliding, fixed, bucket and concurrency"),
        }
    }

    fn headers(&self, (amount, left, reset): (f64, f64, Duration)) -> Vec<(String, String)> {
        let units = self.units_a_call.unwrap_or(1.0);
        let figures = [
            ("{amount}", amount * units),
            ("{left}", left * units),
            ("{used}", (amount - left) * units),
            ("{percent}", (100.0 * (amount - left) / amount).floor()),
            ("{reset}", reset.as_secs_f64().ceil()),
            ("{exact_reset}", reset.as_millis() as f64 / 1000.0),
            ("{epoch}", epoch_in(reset.as_secs() + 1) as f64),
        ];
        let fill = |text: &String| {
            figures
                .iter()
                .fold(text.clone(), |text, (name, it)| text.replace(name, &it.to_string()))
        };
        self.states.iter().map(|(name, text)| (name.clone(), fill(text))).collect()
    }
}

impl Answer {
    fn reply(&self) -> MockReply {
        let reply = match (&self.json, &self.event) {
            (_, Some(event)) => {
                let events = format!("data: {{}}\n\ndata: {event}\n\n");
                MockReply::ok(events).header("content-type", "text/event-stream")
            }
            (Some(json), _) => MockReply::status(self.status.unwrap_or(429)).json(json.clone()),
            (None, None) => MockReply::status(self.status.unwrap_or(429)),
        };
        self.headers.iter().fold(reply, |reply, (name, value)| reply.header(name, value))
    }
}
