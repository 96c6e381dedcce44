//! git, against a mock that runs git's own server side.

use std::path::Path;

use tempfile::TempDir;

use super::*;

const COMMIT: &str =
    "git add .; git -c user.name=test -c user.email=test@example.invalid commit -m .";

/// Too large for git to send with a length, and not to be compressed.
fn noise(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..1_500_000).map(|_| random.u8(..)).collect()
}

async fn in_folder(folder: &Path, script: &str) -> Ran {
    let shell = Program::new("sh").args(["-ec", script]).dir(folder).env("HOME", folder);
    shell.run().await.assert_ok()
}

/// Git's smart HTTP. The second half of a pack waits for the latch.
async fn serve(folder: &Path, call: Arrival, latch: Latch) -> MockReply {
    let service = if call.target.ends_with("upload-pack") { "upload-pack" } else { "receive-pack" };
    let (flag, kind) = match call.method.as_str() {
        "GET" => ("--advertise-refs", "advertisement"),
        _ => ("", "result"),
    };
    fs::write(folder.join("in"), &call.body).unwrap();
    in_folder(folder, &format!("git {service} --stateless-rpc {flag} bare <in >out")).await;
    let out = fs::read(folder.join("out")).unwrap();
    let answer = MockReply::status(200)
        .header("content-type", format!("application/x-git-{service}-{kind}"));
    if kind == "advertisement" {
        let line = format!("# service=git-{service}\n");
        return answer
            .body([format!("{:04x}{line}0000", line.len() + 4).into_bytes(), out].concat());
    }
    let (first, second) = out.split_at(out.len() / 2);
    answer.stream(held_back([first.to_vec(), second.to_vec()], &latch))
}

#[tokio::test]
async fn a_clone_streams_a_push_arrives_and_a_refusal_shows_its_status() {
    let (remote, latch) = (TempDir::new().unwrap(), Latch::default());
    fs::write(remote.path().join("first"), noise(1)).unwrap();
    in_folder(remote.path(), &format!("git init; {COMMIT}; git clone --bare . bare")).await;
    let (folder, held) = (remote.path().to_owned(), latch.clone());
    let mock = Mock::start(Wire::Tls, move |call| {
        let (folder, latch) = (folder.clone(), held.clone());
        async move { serve(&folder, call, latch).await }
    })
    .await;
    // Two calls for the clone. The push probes before it sends, and so takes three.
    let gateway = start(allowing(5, &mock).with(CALLERS)).await;

    let clone = format!("git clone --progress {} copy", mock.url("/repository"));
    streamed(&gateway, AS_CALLER, &clone, "remote: ", &latch).await;
    assert!(fs::read(gateway.path("copy/first")).unwrap() == noise(1));

    fs::write(gateway.path("copy/second"), noise(2)).unwrap();

    let push = format!("cd copy; {COMMIT}; GIT_TRACE_CURL=1 GIT_TRACE_CURL_NO_DATA=1 git push");
    let trace = shell(&gateway, AS_CALLER, &push).run().await.assert_ok().stderr;
    // On h2 the push would hang, but only for some sizes.
    assert!(trace.contains("git-receive-pack HTTP/1.1"), "{trace}");
    in_folder(remote.path(), "git -C bare show HEAD:second >pushed").await;
    assert!(fs::read(remote.path().join("pushed")).unwrap() == noise(2));

    shell(&gateway, AS_CALLER, "git -C copy fetch").run().await.assert_failed(&["error: 429"]);
    assert_eq!(mock.count(), 5);
}
