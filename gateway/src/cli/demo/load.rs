//! `outpace demo load`: a job that sends calls at a steady rate, whatever the answers are.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use http::header::HOST;
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri};
use tokio::task::JoinSet;

use crate::cli::endpoint::Endpoint;
use crate::cli::fetch::{fetch, parse_header};
use crate::cli::output::print;
use crate::cli::output::{counted, duration};

#[derive(clap::Args)]
pub struct Args {
    /// An http:// URL on this machine, such as http://127.0.0.1:9000/orders
    url: Uri,
    /// How many GETs to send
    #[arg(long, default_value_t = 150, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    calls: u32,
    /// How many to send in each second
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// A header for each call; may be repeated
    #[arg(short = 'H', long, value_name = "NAME: VALUE", value_parser = parse_header)]
    header: Vec<(HeaderName, HeaderValue)>,
}

pub struct Job {
    /// Each call adds its number to this, so that no cache can answer it.
    pub target: String,
    pub headers: HeaderMap,
    pub calls: u32,
    pub rate: u32,
}

pub async fn run(Args { url, calls, rate, header }: Args) -> anyhow::Result<()> {
    let authority = url.authority().filter(|_| url.scheme_str() == Some("http"));
    let authority = authority.context("the URL must start with http://")?.as_str();
    let peer = Endpoint::parse(authority, 80).context("the URL's host and port are not valid")?;
    let is_loopback = peer.bare_host().parse().is_ok_and(|it: IpAddr| it.is_loopback());
    ensure!(
        is_loopback || peer.host == "localhost",
        "the demo sends load only to this machine; give a URL at 127.0.0.1"
    );
    let mut headers = HeaderMap::from_iter(header);
    headers.entry(HOST).or_insert(authority.parse()?);
    let query = url.query().map(|query| format!("{query}&")).unwrap_or_default();
    let job = Job { target: format!("{}?{query}call=", url.path()), headers, calls, rate };

    let (start, mut statuses) = (Instant::now(), BTreeMap::<_, usize>::new());
    let mut replies = job.send_to(&peer)?;
    while let Some(reply) = replies.join_next().await {
        let status = reply?.with_context(|| format!("a call to {authority} got no answer"))?;
        *statuses.entry(status).or_default() += 1;
    }
    let (sent, took) = (counted(calls.into(), "calls"), duration(start.elapsed()));
    let lines = statuses.iter().map(|(status, count)| format!("  {status}: {count}\n"));
    print(format!("Sent {sent}, which took {took}.\n{}", lines.collect::<String>()))
}

impl Job {
    /// `peer` is the API itself, or a proxy.
    pub fn send_to(&self, peer: &Endpoint) -> anyhow::Result<JoinSet<anyhow::Result<StatusCode>>> {
        let mut calls = JoinSet::new();
        for number in 0..self.calls {
            let mut request =
                Request::get(format!("{}{number}", self.target)).body(Default::default())?;
            *request.headers_mut() = self.headers.clone();
            let (peer, delay) = (peer.clone(), Duration::from_secs(1) * number / self.rate);
            calls.spawn(async move {
                tokio::time::sleep(delay).await;
                Ok(fetch(&peer, request).await?.status())
            });
        }
        Ok(calls)
    }
}
