//! The gateway's own answers in JSON.

use bytes::Bytes;
use http::StatusCode;
use pingora::http::ResponseHeader;
use serde_json::Value;

use super::{Downstream, Failure};

pub async fn send_json(
    downstream: &mut Downstream,
    status: StatusCode,
    extra_header: Option<(&'static str, String)>,
    body: &Value,
) -> Result<(), Failure> {
    let body = Bytes::from(format!("{body}\n"));
    let head = || -> pingora::Result<ResponseHeader> {
        let mut head = ResponseHeader::build(status, Some(6))?;
        head.insert_header("Content-Type", "application/json")?;
        head.insert_header("Content-Length", body.len())?;
        head.insert_header("Cache-Control", "no-store")?;
        if let Some((name, value)) = extra_header {
            head.insert_header(name, value)?;
        }
        Ok(head)
    };
    downstream.send_whole(head().map_err(|_| Failure::CallerLeft)?, body).await
}
