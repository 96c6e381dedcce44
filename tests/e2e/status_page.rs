//! The status page in headless Chromium. What the visitor does is in tests/admin/page.py.

use futures_util::{StreamExt, stream};
use outpace_testkit::*;
use serde_json::json;

use crate::scene::{READ_TOKEN, Scene, TOKEN};

const MARKUP: &str = r#"<img src=x onerror="alert(1)">"#;

async fn visit(scene: &Scene, visit: &str, token: &str) {
    let python = Program::new(project_path("target/tools/python/bin/python"));
    let url = format!("http://{}/", scene.gateway.admin_address);
    let python = python.args([project_path("tests/admin/page.py")]).args([visit, &url, token]);
    python.run().await.assert_ok();
}

#[tokio::test]
async fn it_shows_the_scene_in_light_and_dark_and_at_phone_width() {
    visit(&Scene::start().await, "looks", TOKEN).await;
}

#[tokio::test]
async fn it_says_which_provider_is_only_watched() {
    let mut scene = Scene::start().await;
    scene.watch(&Mock::ok(Wire::Plain).await).await;

    visit(&scene, "watched", TOKEN).await;
}

#[tokio::test]
async fn names_with_markup_stay_text() {
    let scene = Scene::start().await;
    scene.call(MARKUP, "acme", "/").header("x-project", MARKUP).await.assert_ok();
    scene.call(MARKUP, "other", "/").header("x-throttle", MARKUP).await.assert_status(429);
    let order = json!({ "provider": "api", "scope": "account=hooli", "reason": MARKUP });
    scene.order("/v1/pauses", order).await.assert_ok();

    visit(&scene, "markup", TOKEN).await;
}

#[tokio::test]
async fn the_keyboard_alone_filters_and_resumes() {
    let scene = Scene::start().await;

    visit(&scene, "keyboard", TOKEN).await;

    scene.released().await;
    assert_eq!(scene.gateway.events("resumed by an operator")[0]["reason"], "it is done");
    scene.call("orders", "globex", "/").await.assert_refused(429, "paused");
}

#[tokio::test]
async fn ending_the_providers_wait_takes_a_tick() {
    let scene = Scene::start().await;

    visit(&scene, "force", TOKEN).await;

    scene.call("orders", "globex", "/").await.assert_ok();
    assert_eq!(scene.waited_calls_sent(), 0);
}

#[tokio::test]
async fn a_reader_gets_no_buttons_and_is_told_when_the_page_is_stale() {
    visit(&Scene::start().await, "reader", READ_TOKEN).await;
}

#[tokio::test]
async fn it_shows_the_backlog_and_dismisses_a_call_that_needed_a_person() {
    let scene = Scene::start().await;
    scene.defer_calls(MARKUP).await;

    visit(&scene, "deferred", TOKEN).await;

    assert_eq!(scene.get("/v1/calls").await["backlogs"][0]["review"], 0);
}

#[tokio::test]
async fn an_outage_is_an_alarm() {
    let scene = Scene::start().await;
    scene.begin_outage().await;
    visit(&scene, "outage", TOKEN).await;
}

#[tokio::test]
async fn among_ten_thousand_accounts_the_one_in_trouble_comes_first() {
    let scene = Scene::start().await;
    let api = scene.gateway.api();
    let calls =
        stream::iter(0..10_000).map(|n| api.get("/").key(&format!("key-{n}")).into_future());
    calls.buffer_unordered(32).for_each(async |reply| drop(reply.assert_ok())).await;

    visit(&scene, "crowd", TOKEN).await;
}
