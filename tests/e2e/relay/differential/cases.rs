//! The requests that are compared, each with the reply that the scripted server gives.

use std::fmt;

use fastrand::Rng;
use outpace_testkit::Then;

pub const DATE: &str = "Tue, 15 Nov 1994 08:12:31 GMT";
const CHUNKED: &str = "Transfer-Encoding: chunked";

#[derive(Clone)]
pub struct Case {
    pub method: &'static str,
    pub target: Vec<u8>,
    /// As curl's `--header` takes them.
    pub headers: Vec<Vec<u8>>,
    pub body: Vec<u8>,
    pub reply: Vec<u8>,
    /// With `Stall`, the server does not read the request's body.
    pub then: Then,
    /// Whether curl takes the reply for whole when it calls directly.
    pub is_whole: bool,
}

fn request(method: &'static str, target: impl AsRef<[u8]>) -> Case {
    let (target, headers, body) = (target.as_ref().to_vec(), Vec::new(), Vec::new());
    let case = Case {
        method,
        target,
        headers,
        body,
        reply: Vec::new(),
        then: Then::NextCall,
        is_whole: true,
    };
    case.reply("200 OK", "Content-Length: 2", "ok")
}

fn get() -> Case {
    request("GET", "/")
}

fn upload(size: usize) -> Case {
    let mut random = Rng::with_seed(size as u64);
    Case { body: (0..size).map(|_| random.u8(..)).collect(), ..request("POST", "/") }
}

impl Case {
    fn header(mut self, line: impl AsRef<[u8]>) -> Case {
        self.headers.push(line.as_ref().to_vec());
        self
    }

    fn reply(self, status: &str, headers: &str, body: &str) -> Case {
        self.raw(&format!("HTTP/1.1 {status}\r\nDate: {DATE}\r\n{headers}\r\n\r\n{body}"))
    }

    fn raw(self, reply: &str) -> Case {
        Case { reply: reply.into(), ..self }
    }

    fn after(self, interim: &str) -> Case {
        Case { reply: [interim.as_bytes(), &self.reply].concat(), ..self }
    }

    fn then(self, then: Then) -> Case {
        Case { then, ..self }
    }

    fn cut_off(self) -> Case {
        Case { is_whole: false, then: Then::Close, ..self }
    }
}

pub fn listed() -> Vec<Case> {
    let long = "x".repeat(100_000);
    let targets: [&[u8]; 12] = [
        br#"/s?q="a""#,
        b"/s?q=<b>&r=`c`",
        br#"/<a>/`b`/"c"/{d}/[e]/f|g/h^i/j\k"#,
        br#"/s?filter={"a":[1,2]}&b=^|\"#,
        "/café?q=日本".as_bytes(),
        b"/caf\xe9?q=\xff\xfe",
        b"/a?",
        b"/a??b=c?d",
        b"//a//b/",
        b"/a/./b/../c",
        b"/%7e%2F%41;p=1?%22=%zz&a+b=%",
        b"/a:b@c?http://d/",
    ];
    let mut cases: Vec<_> = targets.into_iter().map(|target| request("GET", target)).collect();
    cases.extend(["POST", "DELETE", "OPTIONS", "PROPFIND"].map(|method| request(method, "/")));
    cases.extend([
        request("HEAD", "/").reply("200 OK", "Content-Length: 1234", ""),
        request("GET", format!("/{}", &long[..6000])),
        get().header("X-Empty;").header("X-Twice: 1").header("X-Twice: 2").header("x_low: a  b"),
        get().header(b"X-Latin: caf\xe9").header(format!("X-Long: {}", &long[..6000])),
        get().header("Cookie: a=1; b=2").header("Range: bytes=0-1").header("If-None-Match: \"a\""),
        upload(1),
        upload(100_000),
        upload(2 << 20),
        upload(100_000).header(CHUNKED),
        upload(100).header("Expect: 100-continue"),
        Case { method: "GET", ..upload(100) },
        get().reply("204 No Content", "X-A: 1", ""),
        get().reply("304 Not Modified", "ETag: \"a\"", ""),
        get().reply("299 Odd", "Content-Length: 0", ""),
        get().reply("500 Broken", "Content-Length: 4", "oops"),
        get().reply("302 Found", "Location: https://elsewhere.example/a\r\nContent-Length: 0", ""),
        get().reply(
            "200 OK",
            "Set-Cookie: a=1\r\nX-Empty:\r\nSet-Cookie: b=é\r\nContent-Length: 0",
            "",
        ),
        get().reply("200 OK", "Content-Length: 100000", &long),
        get().reply("200 OK", CHUNKED, "1\r\na\r\n2;name=value\r\nbc\r\n0\r\n\r\n"),
        get().reply("200 OK", "Connection: close", &long).then(Then::Close),
        get().reply("200 OK", "Content-Length: 10", "half").cut_off(),
    ]);
    cases
}

pub fn misbehaving() -> Vec<Case> {
    let hint = "HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\n\r\n";
    vec![
        request("GET", b"/\x01\x1b\x7f?\x02"),
        get().after(hint),
        get().after(hint).after("HTTP/1.1 102 Processing\r\n\r\n"),
        upload(100).after(hint),
        get().after("HTTP/1.1 100 Continue\r\n\r\n"),
        get().raw("HTTP/1.0 200 OK\r\n\r\nuntil it closes").then(Then::Close),
        get().raw("HTTP/1.1 200\r\nContent-Length: 2\r\n\r\nok"),
        get().raw("HTTP/1.1 200 OK\nContent-Length: 2\n\nok"),
        get().reply("200 OK", "Content-Length: 2\r\nConnection: close", "ok").then(Then::Close),
        get().reply("204 No Content", "Content-Length: 0", ""),
        get().reply("304 Not Modified", "Content-Length: 1234", ""),
        get().reply(
            "200 OK",
            &format!("{CHUNKED}\r\nTrailer: X-Sum"),
            "2\r\nok\r\n0\r\nX-Sum: 42\r\n\r\n",
        ),
        get().reply("200 OK", CHUNKED, "4\r\nhalf\r\n").cut_off(),
        upload(16 << 20).reply("413 Too Large", "Content-Length: 2", "no").then(Then::Stall),
        request("POST", "/").raw("").cut_off(),
    ]
}

pub fn for_nginx() -> Vec<Case> {
    vec![
        request("GET", "/trailers").reply("200 OK", CHUNKED, "2\r\nok\r\n0\r\n\r\n"),
        Case { target: "/refuse".into(), ..upload(3 << 20) },
        // Over nginx's `client_max_body_size`.
        upload(16 << 20),
    ]
}

pub fn generated() -> impl Iterator<Item = Case> {
    (0..24).map(|seed| {
        let random = &mut Rng::with_seed(seed);
        let method = ["GET", "POST", "PUT", "PATCH", "DELETE"][random.usize(..5)];
        // No client sends a fragment, and a path that leaves a base URL is refused on purpose.
        let target = [b"/", &text(random, b"#%.")[..], b"?", &text(random, b"#")].concat();
        let size = if method == "GET" { 0 } else { random.usize(..70_000) };
        let mut case = Case { method, target, ..upload(size) };
        for name in 0..random.u8(..4) {
            case = case.header([format!("X-{name}: ").into(), text(random, b"")].concat());
        }
        if size > 0 && random.bool() {
            case = case.header(CHUNKED);
        }
        let (status, body) = (
            ["200 OK", "201 Created", "404 Not Found"][random.usize(..3)],
            "r".repeat(random.usize(1..70_000)),
        );
        match random.bool() {
            true => case.reply(status, &format!("Content-Length: {}", body.len()), &body),
            false => {
                case.reply(status, CHUNKED, &format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len()))
            }
        }
    })
}

/// Visible ASCII, with a byte above it now and then.
fn text(random: &mut Rng, except: &[u8]) -> Vec<u8> {
    let length = random.usize(1..20);
    let byte = || if random.u8(..20) == 0 { random.u8(0x80..) } else { random.u8(b'!'..=b'~') };
    std::iter::repeat_with(byte).filter(|byte| !except.contains(byte)).take(length).collect()
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = |bytes: &[u8]| bytes[..bytes.len().min(120)].escape_ascii().to_string();
        let (target, reply) = (start(&self.target), start(&self.reply));
        write!(f, "{} {target} with {} bytes, answered `{reply}`", self.method, self.body.len())
    }
}
