//! With each client a call works, a stream streams, and a refusal can be read.

use serde_json::json;

use super::*;

/// A client, and the replies from which it prints `whole.`, and `one.` and then `two.`.
struct Trial {
    /// Takes a URL, and `stream` after it for the stream.
    command: String,
    whole: MockReply,
    stream_type: &'static str,
    piece: fn(&str) -> String,
    /// For `outpace env`.
    flags: &'static str,
    /// Holds the second piece back until the first has been printed.
    latch: Latch,
}

impl Trial {
    fn of_text(command: String) -> Trial {
        Trial {
            command,
            whole: MockReply::ok("whole."),
            stream_type: "text/plain",
            piece: str::to_owned,
            flags: "",
            latch: Latch::default(),
        }
    }

    fn of_json(command: String, whole: serde_json::Value) -> Trial {
        Trial { whole: MockReply::status(200).json(whole), ..Trial::of_text(command) }
    }

    async fn passes(self) {
        let (latch, flags) = (self.latch, format!("{AS_CALLER} {}", self.flags));
        let stream = MockReply::status(200).header("content-type", self.stream_type);
        let stream = stream.stream(held_back(["one.", "two."].map(self.piece), &latch));
        let mock = answering_in_turn([self.whole, stream]).await;
        let gateway = start(allowing(2, &mock).with(CALLERS)).await;
        let call = format!("{} {}", self.command, mock.url(""));

        assert_eq!(shell(&gateway, &flags, &call).run().await.assert_ok().stdout, "whole.");
        let printed = streamed(&gateway, &flags, &format!("{call} stream"), "one.", &latch).await;
        assert!(printed.ends_with("one.two."), "{printed}");
        let refused = shell(&gateway, &flags, &call).run().await.assert_failed(&[]);
        assert_readable(&(refused.stdout + &refused.stderr));

        assert_eq!(mock.count(), 2);
        for call in mock.arrivals() {
            assert!(call.header("authorization").unwrap().ends_with(API_KEY), "{call:?}");
            assert_eq!(call.header("proxy-authorization"), None);
        }
        let refusals = [("caller", "orders"), ("outcome", "limit")];
        gateway.metric_reaches("outpace_requests_total", &refusals, 1.0).await;
    }
}

async fn answering_in_turn(answers: [MockReply; 2]) -> Mock {
    let answers = parking_lot::Mutex::new(answers.into_iter());
    Mock::answering(Wire::Tls, move |_| answers.lock().next().unwrap_or_else(MockReply::reset))
        .await
}

#[tokio::test]
async fn curl() {
    let get = format!(r#"get() {{ {CURL} --no-buffer --oauth2-bearer "$API_KEY" "$1"; }}; get"#);
    Trial::of_text(get).passes().await;
}

#[tokio::test]
async fn requests() {
    Trial::of_text(python("requests")).passes().await;
}

#[tokio::test]
async fn httpx() {
    Trial::of_text(python("httpx")).passes().await;
}

#[tokio::test]
async fn aiohttp() {
    Trial::of_text(python("aiohttp")).passes().await;
}

#[tokio::test]
async fn undici() {
    Trial::of_text(node("undici")).passes().await;
}

#[tokio::test]
async fn axios() {
    // The mock is on localhost, which axios takes a NO_PROXY of 127.0.0.1 to cover.
    Trial { flags: "--no-proxy ''", ..Trial::of_text(node("axios")) }.passes().await;
}

#[tokio::test]
async fn java() {
    Trial::of_text(JAVA.into()).passes().await;
}

#[tokio::test]
async fn openai() {
    let whole = json!({ "choices": [{ "message": { "content": "whole." } }] });
    let piece = |text: &str| {
        format!("data: {}\n\n", json!({ "choices": [{ "delta": { "content": text } }] }))
    };
    let sdk = Trial::of_json(python("openai"), whole);
    Trial { stream_type: "text/event-stream", piece, ..sdk }.passes().await;
}

#[tokio::test]
async fn anthropic() {
    let whole = json!({ "content": [{ "type": "text", "text": "whole." }] });
    let piece = |text: &str| {
        let delta = json!({ "type": "text_delta", "text": text });
        let event = json!({ "type": "content_block_delta", "index": 0, "delta": delta });
        format!("event: content_block_delta\ndata: {event}\n\n")
    };
    let sdk = Trial::of_json(python("anthropic"), whole);
    Trial { stream_type: "text/event-stream", piece, ..sdk }.passes().await;
}

#[tokio::test]
async fn stripe() {
    let whole = json!({ "object": "customer", "id": "cus_1", "name": "whole." });
    Trial::of_json(python("stripe"), whole).passes().await;
}

#[tokio::test]
async fn pygithub() {
    let sdk = Trial::of_json(python("pygithub"), json!({ "name": "whole." }));
    // It reads all of a download before it gives out any.
    sdk.latch.open();
    sdk.passes().await;
}

#[tokio::test]
async fn chromium() {
    const TRUST: &str = r#"mkdir -p "$HOME/.pki/nssdb"
        certutil -d "sql:$HOME/.pki/nssdb" -A -t C,, -n outpace -i .outpace/ca.pem"#;
    // It looks no name up by itself, and sends even loopback to the gateway.
    const OPEN: &str = r#"[ "$(id -u)" = 0 ] && as_root=--no-sandbox
        chromium --proxy-server="$HTTPS_PROXY" --proxy-bypass-list='<-loopback>' \
        --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' $as_root --headless \
        --disable-gpu --disable-quic --no-first-run --disable-background-networking \
        --disable-component-update --disable-sync --enable-logging=stderr --dump-dom"#;
    const NO_ICON: &str = "<link rel=icon href=data:,>";
    let latch = Latch::default();
    let page = || MockReply::status(200).header("content-type", "text/html; charset=utf-8");
    let pieces =
        [format!("{NO_ICON}<script>console.log(6 * 7 + ' so far')</script>"), "two.".into()];
    let whole = page().body(format!("{NO_ICON}whole."));
    let mock = answering_in_turn([whole, page().stream(held_back(pieces, &latch))]).await;
    let gateway = start(allowing(2, &mock)).await;
    let open = format!("{OPEN} {}", mock.url("/"));
    shell(&gateway, "", TRUST).run().await.assert_ok();

    let shown = shell(&gateway, "", &open).run().await.assert_ok();
    assert!(shown.stdout.contains("whole."), "{shown:#?}");
    assert!(streamed(&gateway, "", &open, "42 so far", &latch).await.contains("two."));
    assert_readable(&shell(&gateway, "", &open).run().await.assert_ok().stdout);
    assert_eq!(mock.count(), 2);
}
