//! Reading a gateway's incidents.

use jiff::Timestamp;
use serde_json::Value;

use super::{Gateway, eventually};

impl Gateway {
    /// Newest first.
    pub async fn incidents(&self) -> Vec<Value> {
        let page = self.admin().get("/v1/incidents").await.assert_ok().json();
        page["incidents"].as_array().expect("a list of incidents").clone()
    }

    /// Waits until there are exactly `count`.
    pub async fn incidents_reach(&self, count: usize) -> Vec<Value> {
        let what = format!("{count} incidents");
        eventually(&what, async || self.incidents().await.len() == count).await;
        self.incidents().await
    }
}

/// The seconds from an incident's receipt to its resume time.
pub fn pause_of(incident: &Value) -> f64 {
    let time = |value: &Value| value.as_str().and_then(|text| text.parse::<Timestamp>().ok());
    let times = time(&incident["decided"]["resume_at"]).zip(time(&incident["received_at"]));
    let (resumed, received) = times.expect("two times");
    resumed.duration_since(received).as_secs_f64()
}
