//! One call by curl, directly or through the gateway.

use std::ffi::OsString;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStringExt;

use outpace_testkit::tls::MOCK_CA;
use outpace_testkit::{Gateway, Program, Way};

use super::cases::Case;

/// Names in lower case, and values with unprintable bytes escaped. Lines of one name keep their order.
pub type Fields = Vec<(String, String)>;

#[derive(Clone, Debug, PartialEq)]
pub struct Got {
    /// curl reported no error.
    pub is_whole: bool,
    pub interim: Vec<(u16, Fields)>,
    pub status: u16,
    pub headers: Fields,
    pub body: Digest,
    pub trailers: Fields,
}

/// A body's length and hash, which are short enough to print.
#[derive(Clone, Debug, PartialEq)]
pub struct Digest(usize, u64);

impl Digest {
    pub fn of(body: &[u8]) -> Digest {
        let mut hasher = DefaultHasher::new();
        body.hash(&mut hasher);
        Digest(body.len(), hasher.finish())
    }
}

/// Without `way`, the call goes directly, over HTTP/1.1.
pub async fn call(case: &Case, url: &str, way: Option<Way>, gateway: &Gateway) -> Got {
    let (proxy, host) = (format!("http://{}", gateway.address), url.split_once("//").unwrap().1);
    let host = format!("Host: {host}");
    let (prefix, args) = match way {
        None => ("", vec!["--http1.1", url]),
        Some(Way::BaseUrl) => ("/api", vec![&*proxy]),
        Some(Way::Proxy) => (url, vec!["--header", &host, &proxy]),
        Some(Way::Tunnel) => ("", vec!["--http1.1", "--proxytunnel", "--proxy", &proxy, url]),
        Some(Way::TunnelH2) => ("", vec!["--http2", "--proxy", &proxy, url]),
    };
    let roots = MOCK_CA.pem() + &fs::read_to_string(gateway.ca_path()).unwrap();
    for (name, content) in
        [("roots", roots.as_bytes()), ("sent", &case.body), ("head", b""), ("body", b"")]
    {
        fs::write(gateway.path(name), content).unwrap();
    }
    let common =
        "--silent --suppress-connect-headers --cacert roots --dump-header head --output body";
    let mut curl = Program::new("curl").dir(gateway.path("")).args(common.split(' ')).args(args);
    let target = OsString::from_vec([prefix.as_bytes(), &case.target].concat());
    curl = curl.args(["--request-target".into(), target]);
    curl = match case.method {
        "HEAD" => curl.args(["--head"]),
        method => curl.args(["--request", method]),
    };
    if !case.body.is_empty() {
        // An empty value leaves the header out, unless the case has one of its own.
        curl = curl.args(["--data-binary", "@sent", "--header", "Expect:"]);
    }
    for header in &case.headers {
        curl = curl.args(["--header".into(), OsString::from_vec(header.clone())]);
    }
    let is_whole = curl.run().await.code == Some(0);

    let (mut heads, mut trailers) = (Vec::new(), Fields::new());
    let dumped = fs::read(gateway.path("head")).unwrap();
    let mut lines = dumped.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end);
    while let Some(line) = lines.next() {
        match line.starts_with(b"HTTP/") {
            true => {
                let status =
                    String::from_utf8_lossy(line).split(' ').nth(1).unwrap().parse().unwrap();
                heads.push((status, fields(lines.by_ref().take_while(|line| !line.is_empty()))));
            }
            false => trailers.extend(fields([line])),
        }
    }
    let (status, headers) = heads.pop().unwrap_or_default();
    // Whether a `100 Continue` comes is a matter of timing.
    heads.retain(|(status, _)| *status != 100);
    // For HEAD, curl prints the head in place of a body.
    let body =
        if case.method == "HEAD" { Vec::new() } else { fs::read(gateway.path("body")).unwrap() };
    Got { is_whole, interim: heads, status, headers, body: Digest::of(&body), trailers }
}

pub fn fields<'a>(lines: impl IntoIterator<Item = &'a [u8]>) -> Fields {
    let text = |bytes: &[u8]| bytes.trim_ascii().escape_ascii().to_string();
    let field = |line: &[u8]| {
        let colon = line.iter().position(|byte| *byte == b':')?;
        Some((text(&line[..colon]).to_lowercase(), text(&line[colon + 1..])))
    };
    let mut fields: Fields = lines.into_iter().filter_map(field).collect();
    fields.sort_by(|(one, _), (other, _)| one.cmp(other));
    fields
}
