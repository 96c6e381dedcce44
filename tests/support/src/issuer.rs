//! An issuer of tokens, and a provider that accepts only those which are still good.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::json;

use super::{Mock, MockReply, Wire};

/// A token is `planted-OWNER-NUMBER`, where the owner is the last segment of the path that was asked.
pub struct Issuer {
    pub mock: Mock,
    pub api: Mock,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    expiries: Mutex<HashMap<String, Instant>>,
    /// The status with which the issuer fails, or 0.
    failure: AtomicU16,
    rejected: Mutex<Vec<String>>,
}

impl Issuer {
    pub async fn start(lifetime: Duration) -> Issuer {
        let state = Arc::new(State::default());
        let (issuing, checking) = (state.clone(), state.clone());
        let mock = Mock::answering(Wire::Tls, move |call| {
            if let status @ 1.. = issuing.failure.load(Ordering::SeqCst) {
                return MockReply::status(status).body("planted trouble");
            }
            let token =
                format!("planted-{}-{}", call.path().rsplit('/').next().unwrap(), call.index);
            issuing.expiries.lock().unwrap().insert(token.clone(), Instant::now() + lifetime);
            MockReply::status(200)
                .json(json!({ "access_token": token, "expires_in": lifetime.as_secs() }))
        });
        let api = Mock::answering(Wire::Tls, move |call| {
            let token = call.header("authorization").unwrap_or_default().replace("Bearer ", "");
            if checking.expiries.lock().unwrap().get(&token).is_some_and(|end| call.at < *end) {
                let owner = token.rsplit_once('-').unwrap().0.replace("planted-", "");
                return MockReply::ok(owner);
            }
            checking.rejected.lock().unwrap().push(token);
            MockReply::status(401)
        });
        Issuer { mock: mock.await, api: api.await, state }
    }

    /// The issuer answers with `status` from now on, or with `None` works again.
    pub fn fail_with(&self, status: Option<u16>) {
        self.state.failure.store(status.unwrap_or(0), Ordering::SeqCst);
    }

    pub fn revoke_all(&self) {
        self.state.expiries.lock().unwrap().clear();
    }

    /// The tokens that the provider has answered with a 401.
    pub fn rejected(&self) -> Vec<String> {
        self.state.rejected.lock().unwrap().clone()
    }
}
