//! Fixed credentials: where they go, who gets them, and where they never go.

use outpace_testkit::*;

const CALLERS: &str = "callers: { search: { password: open-sesame }, other: { password: pw2 } }";

#[tokio::test]
async fn a_credential_replaces_the_callers_on_every_way_in_and_has_one_budget() {
    let mock = Mock::ok(Wire::Tls).await;
    let keys = "{ credential: real, account: { header: Authorization }, limits: { hour: { rate: 4, per: 1h } } }";
    let gateway = Gateway::before(&mock, keys).await;

    for (number, way) in Way::ALL.into_iter().enumerate() {
        let call = gateway.client(way, &mock).get("/").key(&format!("own-{number}")).key("again");
        call.header("connection", if way == Way::TunnelH2 { "" } else { "authorization" })
            .await
            .assert_ok();
        assert_eq!(mock.last().header("authorization").unwrap(), "Bearer real", "{way:?}");
    }
    gateway.api().get("/").key("another").no_wait().await.assert_refused(429, "limit");
}

#[tokio::test]
async fn it_goes_where_the_policy_or_the_preset_says() {
    let mock = Mock::ok(Wire::Tls).await;
    for (keys, header, value) in [
        ("credential: { header: X-Api-Key, value: real }", "x-api-key", "real"),
        ("credential: { scheme: Token, value: real }", "authorization", "Token real"),
        ("credential: Bearer real", "authorization", "Bearer real"),
        ("{ preset: anthropic, credential: real }", "x-api-key", "real"),
        ("{ preset: discord, credential: real }", "authorization", "Bot real"),
        ("{ preset: jira, credential: 'me:real' }", "authorization", "Basic bWU6cmVhbA=="),
        ("{ preset: shopify, credential: real }", "x-shopify-access-token", "real"),
    ] {
        let gateway = Gateway::before(&mock, keys).await;
        gateway.api().get("/").header(header, "own").await.assert_ok();
        assert_eq!(mock.last().header(header).unwrap(), value, "{keys}");
    }
}

#[tokio::test]
async fn one_in_the_query_is_text_and_is_taken_out_of_links() {
    let mock = Mock::answering(Wire::Tls, |call| {
        let url = format!("https://{}{}", call.host, call.target);
        MockReply::status(302)
            .header("location", &url)
            .header("link", format!("<{url}&page=2>; rel=next"))
    })
    .await;
    let gateway = Gateway::before(&mock, "credential: { query: key, value: 'a&b=c' }").await;

    let reply = gateway.api().get("/items?k%65y=own&q=%2f&key=own").await.assert_status(302);

    assert_eq!(mock.targets(), ["/items?q=%2f&key=a%26b%3Dc"]);
    let url = format!("http://{}/api/items?q=%2f", gateway.address);
    assert_eq!(reply.header("location").unwrap(), url);
    assert_eq!(reply.header("link").unwrap(), format!("<{url}&page=2>; rel=next"));
}

#[tokio::test]
async fn a_login_in_the_place_of_a_key_names_the_caller_and_is_never_forwarded() {
    let mock = Mock::ok(Wire::Tls).await;
    let keys = "{ preset: anthropic, credential: real, defer: true }";
    let gateway = Gateway::start(&Policy::api(&mock, keys).with(CALLERS)).await;
    let (api, login) = (gateway.api(), "search:open-sesame");

    for call in [
        api.get("/").header("x-api-key", login),
        api.get("/").key(login).header("x-copy", format!("key={login}")),
        api.get(&format!("/?api_key={login}"))
            .header("authorization", "Basic c2VhcmNoOm9wZW4tc2VzYW1lOg=="),
        api.clone().caller("other", "pw2").get("/").header("x-api-key", login),
        gateway.client(Way::Proxy, &mock).get("/").key(login),
    ] {
        call.await.assert_ok();
        let sent = format!("{:?}", mock.last());
        assert!(!sent.contains("sesame") && !sent.contains("authorization"), "{sent}");
    }
    gateway.metric_reaches("outpace_requests_total", &[("caller", "search")], 4.0).await;
    let stored = api.post("/", "").key(login).header("egress-defer", 60).await.assert_status(202);
    let root = Client::new(Way::BaseUrl, gateway.address, &format!("http://{}", gateway.address));
    let path = stored.header("location").unwrap();
    eventually("it to be sent", async || {
        root.get(&path).key(login).await.json()["state"] == "done"
    })
    .await;

    for call in [api.get("/"), api.get("/").key("search:wrong"), api.get("/").key("sk-a-real-key")]
    {
        call.await.assert_refused(401, "unauthenticated");
    }
    assert_eq!(mock.count(), 6);
}

#[tokio::test]
async fn a_flood_of_wrong_passwords_is_cut_short_and_stops_no_known_caller() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::start(&Policy::api(&mock, "").with(CALLERS)).await;
    let call = |name, password: &str| gateway.api().caller(name, password).get("/");
    call("search", "open-sesame").await.assert_ok();

    let guesses = (0..100).map(|guess| call("search", &guess.to_string()).spawn());
    let guesses: Vec<_> = guesses.collect();
    call("search", "open-sesame").await.assert_ok();
    call("other", "pw2").await.assert_ok();

    let replies = futures_util::future::try_join_all(guesses).await.unwrap();
    assert!(
        replies.iter().filter(|reply| reply.json()["reason"] == "too_many_logins").count() > 50
    );
}

#[tokio::test]
async fn a_call_that_could_show_the_credential_to_a_stranger_is_refused() {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = Gateway::before(&mock, "{ credential: real, hosts: [files.example] }").await;
    let api = gateway.api();

    for call in [
        api.call("TRACE", "/"),
        api.call("trace", "/"),
        api.post("/", "").header("x-http-method-override", "Trace"),
        api.get("/").header("sec-fetch-site", "cross-site").header("sec-fetch-dest", "document"),
        gateway.client(Way::Tunnel, &mock).get("/").header("sec-fetch-site", "cross-site"),
        gateway.proxy(Way::Proxy, "http://files.example").get("/"),
        gateway.proxy(Way::Tunnel, "http://files.example:443").get("/"),
    ] {
        call.await.assert_refused(403, "denied");
    }
    assert_eq!(mock.count(), 0);
}

#[tokio::test]
async fn each_account_has_its_own_credential_and_its_own_cache() {
    let mock =
        Mock::answering(Wire::Tls, |call| MockReply::ok(call.header("x-key").unwrap())).await;
    let keys = "
        cache: { ttl: 1h }
        send_credential: { value: { header: X-Key } }
        account: { header: Authorization }
        accounts: { a: { callers: [search], credential: of-a }, b: { callers: [other], credential: of-b } }";
    let policy = Policy::api(&mock, keys).with(CALLERS);
    let gateway = Gateway::start(&policy).await;
    let get = async |name, password| {
        gateway.api().caller(name, password).get("/").await.assert_ok().text()
    };

    for _ in 0..2 {
        assert_eq!(
            [get("search", "open-sesame").await, get("other", "pw2").await],
            ["of-a", "of-b"]
        );
    }
    assert_eq!(mock.count(), 2);
    gateway
        .reload(&policy.provider("api", &mock, "accounts: { a: { credential: new-of-a } }"))
        .await;
    assert_eq!(
        [get("search", "open-sesame").await, get("other", "pw2").await],
        ["new-of-a", "of-b"]
    );
    assert_eq!(mock.count(), 3);
}

#[tokio::test]
async fn under_a_wildcard_a_credential_goes_only_to_its_accounts_host() {
    let mock = Mock::ok(Wire::Tls).await;
    let policy = Policy::new(
        "{ server: { allow_private: [127.0.0.0/8, '::1/128'] }, providers: { api: { hosts: ['*'], account: { host: true },
            accounts: { shop: { keys: [localhost], callers: [sync], credential: real } } } } }",
    );
    let gateway = Gateway::start(&policy).await;
    let to =
        |host: &str| gateway.proxy(Way::Tunnel, &format!("https://{host}:{}", mock.address.port()));

    to("localhost").get("/").await.assert_ok();
    to("127.0.0.1").get("/").await.assert_ok();
    to("127.0.0.1").caller("sync", "").get("/").await.assert_refused(403, "denied");

    let sent: Vec<_> = mock.arrivals().iter().map(|call| call.header("authorization")).collect();
    assert_eq!(sent, [Some("Bearer real".into()), None]);
}

#[tokio::test]
async fn check_refuses_a_credential_that_is_unsafe_or_cannot_work() {
    let url = "url: 'https://t.example/{account}'";
    for (keys, words) in [
        ("preset: shopify, credential: planted", "a stranger may get a name"),
        ("hosts: ['*'], credential: planted", "a stranger may get a name"),
        ("hosts: a.example, credential: { header: X-Key }", "has one of"),
        ("hosts: a.example, credential: \"plan\\nted\"", "line break"),
        ("hosts: a.example, credential: { header: Host, value: planted }", "cannot carry"),
        (
            "hosts: a.example, credential: { url: 'https://{account}.example/planted' }",
            "not in the host",
        ),
        (
            &format!("hosts: a.example, account: {{ header: X-Id }}, credential: {{ {url} }}"),
            "show: true",
        ),
        (
            "hosts: a.example, credential: { aws_sigv4: { service: s3, region: r } }",
            "AWS_ACCESS_KEY_ID is not set",
        ),
        (
            "preset: openai, credential: planted, accounts: { a: { keys: [other] } }",
            "no call has these",
        ),
    ] {
        let setup = Setup::new(&Policy::new(&format!("providers: {{ api: {{ {keys} }} }}")));
        let ran = setup.command(&["check"]).run().await.assert_failed(&[words]);
        assert!(!ran.stderr.contains("planted"), "{ran:?}");
    }
    let open = "{ server: { listen: '0.0.0.0:0', allow_from: [10.0.0.0/8] }, providers: { api: { preset: openai, credential: k } } }";
    Setup::new(&Policy::new(open))
        .command(&["check"])
        .run()
        .await
        .assert_failed(&["needs top-level `callers`"]);
}
