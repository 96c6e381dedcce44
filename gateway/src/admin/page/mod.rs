//! The status page. Its files hold no data, so they are served without a token. The page asks the
//! user for the token before it calls the API.

use std::sync::Arc;

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

use super::state::Admin;

const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! file {
    ($name:literal, $content_type:expr) => {
        (concat!("/page/", $name), $content_type, include_str!($name))
    };
}

const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    file!("style.css", "text/css; charset=utf-8"),
    file!("icon.svg", "image/svg+xml"),
    file!("actions.js", SCRIPT),
    file!("api.js", SCRIPT),
    file!("budgets.js", SCRIPT),
    file!("calls.js", SCRIPT),
    file!("dialog.js", SCRIPT),
    file!("dom.js", SCRIPT),
    file!("format.js", SCRIPT),
    file!("lists.js", SCRIPT),
    file!("main.js", SCRIPT),
    file!("pauses.js", SCRIPT),
    file!("providers.js", SCRIPT),
    file!("search.js", SCRIPT),
    file!("section.js", SCRIPT),
    file!("session.js", SCRIPT),
    file!("suggestion.js", SCRIPT),
    file!("summary.js", SCRIPT),
    file!("table.js", SCRIPT),
    file!("usage.js", SCRIPT),
    file!("usage_plot.js", SCRIPT),
    file!("view.js", SCRIPT),
];

pub fn routes() -> Router<Arc<Admin>> {
    FILES.iter().fold(Router::new(), |router, &(path, content_type, text)| {
        let headers = [
            (CONTENT_TYPE, content_type),
            (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}
