//! Credentials that the gateway holds, with real SDKs.

use serde_json::json;

use super::*;

#[tokio::test]
async fn teams_use_the_real_sdks_with_only_a_base_url_and_a_key() {
    let answer = |_: &Arrival| MockReply::status(200).json(json!({ "id": "served" }));
    let (openai, anthropic) =
        (Mock::answering(Wire::Tls, answer).await, Mock::answering(Wire::Tls, answer).await);
    let example = fs::read_to_string(project_path("config/examples/llm-teams.yaml")).unwrap();
    let policy =
        Policy::new(&example).provider("openai", &openai, "").provider("anthropic", &anthropic, "");
    let setup = Setup::new(&policy).env("SEARCH_PASSWORD", "s3").env("INTERNS_PASSWORD", "i3");
    let gateway =
        setup.env("OPENAI_KEY", "of-openai").env("ANTHROPIC_KEY", "of-anthropic").start().await;

    for (sdk, key, model, printed) in [
        ("openai", "search:s3", "gpt-4o", "served"),
        ("openai", "interns:i3", "gpt-4o-mini", "served"),
        ("anthropic", "search:s3", "claude", "served"),
        ("openai", "interns:i3", "gpt-4o", "callers.interns.allow.openai.model"),
        ("anthropic", "interns:i3", "claude", "PermissionDeniedError"),
        ("openai", "search:wrong", "gpt-4o", "AuthenticationError"),
        ("anthropic", "search:wrong", "claude", "AuthenticationError"),
    ] {
        let url =
            format!("http://{}/{sdk}{}", gateway.address, if sdk == "openai" { "/v1" } else { "" });
        let python = Program::new(project_path("target/tools/python/bin/python"));
        let ran = python
            .args([project_path("tests/clients/with_teams_key.py")])
            .args([sdk, &url, key, model])
            .run()
            .await;
        assert!(ran.stdout.contains(printed), "{sdk} with {key}: {ran:?}");
    }
    assert_eq!((openai.count(), anthropic.count()), (2, 1));
    assert_eq!(openai.last().header("authorization").unwrap(), "Bearer of-openai");
    assert_eq!(anthropic.last().header("x-api-key").unwrap(), "of-anthropic");
    assert!(!format!("{:?}", (openai.arrivals(), anthropic.arrivals())).contains(":s3"));
    let status = gateway.operate(&["status", "interns"]).run().await.assert_ok().stdout;
    assert!(status.contains("caller=interns"), "{status}");
}

#[tokio::test]
async fn botocore_agrees_with_each_signature() {
    for (service, wire) in [("bedrock", Wire::Tls), ("s3", Wire::TlsH1)] {
        let mock = Mock::ok(wire).await;
        let keys = format!(
            "{{ defer: true, credential: {{ aws_sigv4: {{ service: {service}, region: eu-west-1 }} }} }}"
        );
        let setup = Setup::new(&Policy::api(&mock, &keys)).env("AWS_ACCESS_KEY_ID", "id");
        let gateway = setup
            .env("AWS_SECRET_ACCESS_KEY", "secret")
            .env("AWS_SESSION_TOKEN", "session")
            .start()
            .await;
        let (api, (feed, chunked)) = (gateway.api(), Body::fed());
        feed.send("in pieces");
        drop(feed);

        api.get("/?b=2&a=x%20y&empty").await.assert_ok();
        api.call("POST", "/model/a.b%3A0/invoke").json(json!({ "é": 1 })).await.assert_ok();
        api.call("PUT", "/bucket/a:b%20c//d")
            .stream(chunked)
            .header("x-amz-meta-a", "one  two")
            .await
            .assert_ok();
        let stale = api.post("/", "later").key("own").header("x-amz-date", "20000101T000000Z");
        stale.header("egress-defer", 60).await.assert_status(202);
        eventually("the deferred call", async || mock.last().body == "later").await;

        for call in mock.arrivals() {
            let authorization = call.header("authorization").unwrap();
            let part = |name| authorization.split_once(name).unwrap().1.split(',').next().unwrap();
            let value = |name: &str| {
                if name == "host" { call.host.clone() } else { call.header(name).unwrap() }
            };
            let headers: serde_json::Value =
                part("SignedHeaders=").split(';').map(|name| (name, value(name))).collect();
            assert_eq!(headers["x-amz-security-token"], "session");
            assert!(!value("x-amz-date").starts_with("2000"));
            let (url, body) = (
                format!("https://{}{}", call.host, call.target),
                str::from_utf8(&call.body).unwrap(),
            );
            let request = json!({ "method": call.method.as_str(), "url": url, "headers": headers, "body": body, "service": service });
            let script =
                r#"printf %s "$1" | target/tools/python/bin/python tests/clients/with_botocore.py"#;
            let ran = Program::new("sh")
                .args(["-c", script, "sh", &request.to_string()])
                .dir(project_path(""))
                .run()
                .await;
            assert_eq!(ran.assert_ok().stdout, part("Signature="), "{request}");
        }
    }
}
