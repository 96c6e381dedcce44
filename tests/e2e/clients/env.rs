//! What `outpace env` sets.

use std::fs;

use outpace_testkit::*;

use super::{CURL, JAVA, python, shell, start};

#[tokio::test]
async fn every_client_spends_one_budget() {
    let mock = Mock::ok(Wire::Tls).await;
    let (url, plain_url) = (mock.url("/"), format!("http://{}/", mock.host()));
    let gateway = start(Policy::api(&mock, "limits: { hour: { rate: 8, per: 1h } }")).await;
    let (requests, urllib) = (python("requests"), python("urllib"));
    let version = "--write-out ' %{http_version}'";
    let clients = [
        (format!("{CURL} --http1.1 {version} {url}"), "ok 1.1"),
        (format!("{CURL} --http2 {version} {url}"), "ok 2"),
        (format!("{requests} {url}"), "ok"),
        (format!("{urllib} {url}"), "ok"),
        (format!("wget --no-verbose --output-document - {url}"), "ok"),
        (format!("{JAVA} {url}"), "ok"),
        (format!("{CURL} {plain_url}"), "ok"),
        (format!("{CURL} http://{}/api/", gateway.address), "ok"),
    ];

    for (client, output) in &clients {
        assert_eq!(shell(&gateway, "", client).run().await.assert_ok().stdout, *output, "{client}");
    }
    for (client, _) in &clients {
        let ran = shell(&gateway, "", client).run().await;
        assert!(ran.code != Some(0) && format!("{ran:?}").contains("429"), "{client}: {ran:#?}");
    }
    assert_eq!(mock.count(), 8);
}

#[tokio::test]
async fn the_bundle_keeps_the_systems_roots() {
    let (provider, other) = (Mock::ok(Wire::Tls).await, Mock::ok(Wire::Tls).await);
    let private = "server: { allow_private: [127.0.0.0/8, '::1/128'] }";
    let gateway = start(Policy::api(&provider, "").with(private)).await;

    // The mocks' CA stands in for the system's roots. requests trusts the bundle and nothing else.
    let requests = python("requests");
    let script = format!("{requests} {}; {requests} {}", provider.url("/"), other.url("/"));
    let both = shell(&gateway, "", &script).env("SSL_CERT_FILE", gateway.path("mock-ca.pem"));

    assert_eq!(both.run().await.assert_ok().stdout, "okok");
}

#[tokio::test]
async fn a_callers_password_survives_the_shell_and_the_url() {
    let password = r#"p@ss:w/rd '"`echo` #%41 ü"#;
    let mock = Mock::ok(Wire::Tls).await;
    let callers = serde_json::json!({ "callers": { "orders": { "password": password } } });
    let gateway = start(Policy::api(&mock, "").with(&callers.to_string())).await;
    let script = format!("{CURL} {url}; {} {url}", python("urllib"), url = mock.url("/"));

    let caller = || shell(&gateway, "--caller orders", &script);
    assert_eq!(caller().env("OUTPACE_PASSWORD", password).run().await.assert_ok().stdout, "okok");
    caller().env("OUTPACE_PASSWORD", "wrong").run().await.assert_failed(&["orders", "password"]);
    shell(&gateway, "", &script).run().await.assert_failed(&["--caller"]);
}

#[tokio::test]
async fn a_gateway_elsewhere_gives_its_ca_on_the_admin_port() {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = start(Policy::api(&mock, "")).await;
    fs::remove_file(gateway.path("fixed.yaml")).unwrap();

    let flags =
        format!("--gateway {} --admin {} --no-proxy ''", gateway.address, gateway.admin_address);
    let ran = shell(&gateway, &flags, &format!("{CURL} {}", mock.url("/"))).run().await.assert_ok();

    assert_eq!(ran.stdout, "ok");
    assert!(ran.stderr.contains("SHA-256"), "{ran:#?}");
}

#[tokio::test]
async fn env_keeps_present_settings_and_can_be_run_twice() {
    let gateway = start(Policy::new("")).await;

    let twice = shell(&gateway, "", r#""$OUTPACE" env --json"#);
    let ran = twice
        .env("NO_PROXY", ".corp.example")
        .env("JAVA_TOOL_OPTIONS", "-Xmx1g -Dhttp.nonProxyHosts='own|*.lan'")
        .run()
        .await;

    let variables = ran.assert_ok().json();
    let java = variables["JAVA_TOOL_OPTIONS"].as_str().unwrap();
    assert_eq!(variables["https_proxy"], format!("http://{}", gateway.address));
    let no_proxy = variables["no_proxy"].as_str().unwrap();
    assert!(no_proxy.starts_with(".corp.example,localhost,127.0.0.1,::1,"), "{no_proxy}");
    assert_eq!(no_proxy.matches("169.254.169.254").count(), 1);
    assert!(java.contains(" -Dhttp.nonProxyHosts=own|*.lan|corp.example|"), "{java}");
    assert!(java.starts_with("-Xmx1g -D"), "{java}");
    assert_eq!(java.matches("-Dhttps.proxyHost").count(), 1);
    let bundle = fs::read_to_string(variables["SSL_CERT_FILE"].as_str().unwrap()).unwrap();
    let ca = fs::read_to_string(gateway.ca_path()).unwrap();
    assert_eq!(bundle.matches(&ca).count(), 1);
}

/// Only the printed text is read. Nothing is sent to these hosts.
#[tokio::test]
async fn cloud_metadata_services_are_called_directly() {
    let gateway = start(Policy::new("")).await;
    let variables = shell(&gateway, "", r#""$OUTPACE" env --json"#).run().await.assert_ok().json();
    let listed = |name: &str, entry: &str| {
        variables[name].as_str().unwrap().split([',', '|', '=', ' ']).any(|it| it == entry)
    };
    let names = "169.254.169.254 169.254.170.2 169.254.170.23 100.100.100.200 168.63.129.16 metadata.google.internal";
    for host in names.split(' ').chain(["fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254"]) {
        assert!(listed("NO_PROXY", host) && listed("no_proxy", host), "{host}");
        let for_java = if host.contains(':') { format!("[{host}]") } else { host.into() };
        assert!(listed("JAVA_TOOL_OPTIONS", &for_java), "{host}");
    }
}

#[tokio::test]
async fn env_says_so_when_there_is_no_ca_yet() {
    let setup = Setup::new(&Policy::new("server: { listen: '127.0.0.1:8080' }"));

    let ran = setup.command(&["env"]).run().await.assert_failed(&["no CA", "outpace run"]);
    assert_eq!(ran.stdout, "");
}

#[tokio::test]
async fn env_waits_for_a_gateway_that_is_just_starting() {
    let elsewhere = start(Policy::new("")).await;
    let setup = Setup::new(&Policy::new("server: { listen: '127.0.0.1:8080', state_dir: . }"));
    let bundles = setup.path("bundles");

    let env = setup.command(&["env", "--dir"]).args([&bundles]).run();
    let make_ca = async {
        tokio::time::sleep(millis(300)).await;
        fs::rename(elsewhere.ca_path(), setup.path("ca.pem")).unwrap();
    };

    assert!(tokio::join!(env, make_ca).0.assert_ok().stdout.contains("https_proxy"));
}
