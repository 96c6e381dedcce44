//! The status page in a headless browser. What the visitor does is in tests/admin.

use futures_util::{StreamExt, stream};
use outpace_testkit::daemon::{self, Daemon};
use outpace_testkit::*;
use serde_json::json;

use crate::scene::{READ_TOKEN, Scene, TOKEN};

const MARKUP: &str = r#"<img src=x onerror="alert(1)">"#;

async fn visit(scene: &Scene, visit: &str, token: &str) {
    browse("chromium", &url_of(&scene.gateway), token, &[visit]).await;
}

async fn browse(browser: &str, url: &str, token: &str, visit: &[&str]) {
    let python = Program::new(project_path("target/tools/python/bin/python")).args(["-B"]);
    let python = python.args([project_path("tests/admin/page.py")]).args([browser, url, token]);
    python.args(visit).run().await.assert_ok();
}

fn url_of(gateway: &Gateway) -> String {
    format!("http://{}/", gateway.admin_address)
}

fn with_token(policy: Policy) -> Policy {
    policy.with(&format!("server: {{ admin_token: {TOKEN} }}"))
}

#[tokio::test]
async fn it_shows_the_scene_in_light_and_dark_and_at_phone_width() {
    let scene = Scene::start().await;
    let long =
        json!({ "provider": "api", "scope": "caller=bot", "reason": "a long reason ".repeat(30) });
    scene.order("/v1/pauses", long).await.assert_ok();
    visit(&scene, "reading.looks", TOKEN).await;
}

#[tokio::test]
async fn it_says_which_provider_is_only_watched() {
    let mut scene = Scene::start().await;
    scene.watch(&Mock::ok(Wire::Plain).await).await;

    visit(&scene, "reading.watched", TOKEN).await;
}

#[tokio::test]
async fn names_with_markup_stay_text() {
    let scene = Scene::start().await;
    scene.call(MARKUP, "acme", "/").header("x-project", MARKUP).await.assert_ok();
    scene.call(MARKUP, "other", "/").header("x-throttle", MARKUP).await.assert_status(429);
    let order = json!({ "provider": "api", "scope": "account=hooli", "reason": MARKUP });
    scene.order("/v1/pauses", order).await.assert_ok();

    visit(&scene, "reading.markup", TOKEN).await;
}

#[tokio::test]
async fn the_keyboard_alone_filters_and_resumes() {
    let scene = Scene::start().await;

    visit(&scene, "acting.keyboard", TOKEN).await;

    scene.released().await;
    assert_eq!(scene.gateway.events("resumed by an operator")[0]["reason"], "it is done");
    scene.call("orders", "globex", "/").await.assert_refused(429, "paused");
}

#[tokio::test]
async fn ending_the_providers_wait_takes_a_tick_and_leaves_the_operators_pause() {
    let scene = Scene::start().await;
    let globex = json!({ "provider": "api", "scope": "account=globex", "reason": "leaked key, do NOT resume" });
    scene.order("/v1/pauses", globex.clone()).await.assert_ok();
    visit(&scene, "acting.force", TOKEN).await;
    scene.call("orders", "globex", "/").await.assert_refused(429, "paused");
    scene.order("/v1/pauses/resume", globex).await.assert_ok();
    scene.call("orders", "globex", "/").await.assert_ok();
    assert_eq!(scene.waited_calls_sent(), 0);
}

#[tokio::test]
async fn a_reader_gets_no_buttons_and_is_told_when_the_page_is_stale() {
    visit(&Scene::start().await, "acting.reader", READ_TOKEN).await;
}

#[tokio::test]
async fn it_shows_the_backlog_and_dismisses_a_call_that_needed_a_person() {
    let scene = Scene::start().await;
    let failing =
        scene.gateway.api().post("/later", "").key("wayne-key").header("x-throttle", 7000);
    failing
        .header("egress-caller", format!("{MARKUP}:"))
        .header("egress-defer", 86_400)
        .await
        .assert_status(202);
    scene.defer_calls(MARKUP).await;

    visit(&scene, "acting.deferred", TOKEN).await;

    assert_eq!(scene.get("/v1/calls").await["backlogs"][0]["review"], 0);
}

#[tokio::test]
async fn an_outage_is_an_alarm() {
    let scene = Scene::start().await;
    scene.begin_outage().await;
    visit(&scene, "reading.outage", TOKEN).await;
}

#[tokio::test]
async fn among_ten_thousand_accounts_the_one_in_trouble_comes_first() {
    let scene = Scene::start().await;
    let api = scene.gateway.api();
    let calls =
        stream::iter(0..10_000).map(|n| api.get("/").key(&format!("key-{n}")).into_future());
    calls.buffer_unordered(32).for_each(async |reply| drop(reply.assert_ok())).await;

    // The forecast follows the present pace, and making those accounts may have taken minutes.
    scene.call("export", "acme", "/").await.assert_ok();
    visit(&scene, "finding.crowd", TOKEN).await;
}

#[tokio::test]
async fn a_caller_and_an_account_are_paused_from_their_rows() {
    let scene = Scene::start().await;
    visit(&scene, "acting.pausing", TOKEN).await;
    let sent = scene.mock.count();
    scene.call("export", "acme", "/").no_wait().await.assert_refused(429, "paused");
    scene.call("orders", "hooli", "/").no_wait().await.assert_refused(429, "paused");
    scene.call("orders", "acme", "/").await.assert_ok();
    assert_eq!(scene.mock.count(), sent + 1);
}

#[tokio::test]
async fn a_learned_amount_and_a_providers_count_are_forgotten_from_their_rows() {
    let scene = Scene::start().await;
    let stating = Mock::answering(Wire::Plain, |_| {
        MockReply::ok("").header("ratelimit-policy", "\"a\";q=9;w=60")
    })
    .await;
    scene.gateway.reload(&scene.policy.clone().provider("watched", &stating, "learn: true")).await;
    scene.gateway.base_url("watched").get("/").await.assert_ok();
    visit(&scene, "acting.forgetting", TOKEN).await;
    assert_eq!(scene.get("/v1/budgets?q=acme+daily").await["budgets"][0]["used"], 35.0);
}

#[tokio::test]
async fn signing_out_and_wrong_tokens_lead_back_to_the_form() {
    let scene = Scene::start().await;
    browse("chromium", &url_of(&scene.gateway), TOKEN, &["acting.session", TOKEN]).await;
}

#[tokio::test]
async fn the_figures_are_exact_and_a_budget_that_refuses_calls_is_spent() {
    clear_of_midnight("UTC").await;
    let mock = Mock::ok(Wire::Plain).await;
    let daily = "{ defer: true, cost: { points: 300 }, limits: { daily: { quota: 1000, per: day, unit: points } } }";
    let (large, small) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let policy = Policy::api(&mock, daily)
        .provider("large", &large, "limits: { monthly: { quota: 5000000, per: month } }")
        .provider("small", &small, "limits: { fresh: { rate: 200, per: 1d } }");
    let gateway = Gateway::start(&with_token(policy)).await;
    for call in 0..203 {
        let call = if call < 3 {
            gateway.api().get("/")
        } else {
            gateway.api().get("/").header("egress-defer", 200_000)
        };
        assert!(call.await.status < 300);
    }
    gateway.api().get("/").no_wait().await.assert_refused(429, "limit");
    for _ in 0..137 {
        gateway.base_url("large").get("/").await.assert_ok();
    }
    gateway.base_url("small").get("/").await.assert_ok();
    browse("chromium", &url_of(&gateway), TOKEN, &["reading.figures"]).await;
}

#[tokio::test]
async fn a_gateway_that_hangs_shows_as_stale_within_five_seconds() {
    let scene = Scene::start().await;
    browse(
        "chromium",
        &url_of(&scene.gateway),
        TOKEN,
        &["reading.hang", &scene.gateway.pid().to_string()],
    )
    .await;
}

#[tokio::test]
async fn a_node_that_starts_without_its_store_does_not_say_that_nothing_is_paused() {
    let (mock, mut redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    redis.kill().await;
    let policy = Policy::api(&mock, "limits: { hour: { rate: 12, per: 1h } }").sharing(&redis);
    let gateway = Gateway::start(&with_token(policy)).await;
    browse("chromium", &url_of(&gateway), TOKEN, &["reading.no_store"]).await;
}

#[tokio::test]
async fn it_goes_on_through_a_sentinels_failover() {
    let (mock, servers) = (Mock::ok(Wire::Plain).await, Sentinel::start().await);
    let policy =
        Policy::api(&mock, "limits: { hour: { rate: 12, per: 1h } }").sharing(&servers.sentinel);
    let policy =
        policy.with("server: { store: { sentinel: { master: main, password: watchword } } }");
    let [node] = Gateway::nodes(&with_token(policy)).await;
    for _ in 0..3 {
        node.api().get("/").await.assert_ok();
    }
    node.operate(&["pause", "api", "--reason", "audit", "--token", TOKEN]).run().await.assert_ok();
    browse(
        "chromium",
        &url_of(&node),
        TOKEN,
        &["reading.failover", &servers.primary.pid().to_string()],
    )
    .await;
    node.api().get("/").await.assert_ok();
}

#[tokio::test]
async fn it_works_behind_a_reverse_proxy_under_a_prefix() {
    let scene = Scene::start().await;
    let nginx = Daemon::start(daemon::command("nginx"), |command, site| {
        let location =
            format!("location /ops/outpace/ {{ proxy_pass {}; }}", url_of(&scene.gateway));
        daemon::nginx(command, site, &format!("server {{ listen {}; {location} }}", site.address))
    })
    .await;
    browse(
        "chromium",
        &format!("http://{}/ops/outpace/", nginx.address),
        TOKEN,
        &["acting.pausing_a_provider"],
    )
    .await;
    scene.call("orders", "acme", "/").no_wait().await.assert_refused(429, "paused");
}

#[tokio::test]
async fn it_works_in_firefox() {
    let scene = Scene::start().await;
    browse("firefox", &url_of(&scene.gateway), TOKEN, &["finding.views"]).await;
    scene.call("orders", "acme", "/").no_wait().await.assert_refused(429, "paused");
}

#[tokio::test]
async fn every_view_passes_an_accessibility_check() {
    let scene = Scene::start().await;
    scene.defer_calls("orders").await;
    visit(&scene, "reading.accessible", TOKEN).await;
}

#[tokio::test]
async fn a_filter_shows_what_applies_to_an_account_or_a_caller() {
    let scene = Scene::start().await;
    scene.defer_calls("orders").await;
    scene.order("/v1/pauses", json!({ "provider": "api", "reason": "audit" })).await.assert_ok();
    visit(&scene, "finding.related", TOKEN).await;
}

#[tokio::test]
async fn a_reader_finds_an_account_by_its_key_which_no_address_or_log_gets() {
    let scene = Scene::start().await;
    visit(&scene, "finding.by_key", READ_TOKEN).await;
    assert!(!scene.gateway.log().contains("-key"));
}

#[tokio::test]
async fn usage_is_grouped_plotted_and_downloaded() {
    clear_of_midnight("UTC").await;
    visit(&Scene::start().await, "finding.usage", TOKEN).await;
}
