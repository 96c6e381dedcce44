//! What the CA vouches for.

use std::fs;

use super::*;

#[tokio::test]
async fn a_certificate_is_for_the_tunnels_host_whatever_name_the_caller_asks_for() {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = Gateway::before(&mock, "").await;
    let ca = fs::read_to_string(gateway.ca_path()).unwrap();
    let tunnel = gateway.proxy(Way::Tunnel, &format!("http://{}", mock.host()));

    let secured = tunnel.raw().await.unwrap().secure("bank.example", &ca, "http/1.1").await;

    let error = secured.err().unwrap().to_string();
    assert!(error.contains("not valid for name"), "{error}");
}

#[tokio::test]
async fn a_ca_made_as_the_manual_says_vouches_for_its_names_alone() {
    let manual = fs::read_to_string(project_path("docs/reference/security.md")).unwrap();
    let recipe = manual.split("```").find_map(|block| block.strip_prefix("sh\nopenssl")).unwrap();
    let recipe = format!("openssl{}", recipe.replace("api.crm.example", "localhost"));
    let mock = Mock::ok(Wire::Tls).await;
    let policy = Policy::api(&mock, &format!("hosts: ['{}']", mock.address));
    let setup = Setup::new(&policy.with("server: { ca: { cert: ca.pem, key: ca.key } }"));
    Program::new("sh").args(["-ec", &recipe]).dir(setup.path("")).run().await.assert_ok();
    let gateway = setup.start().await;
    let curl = |url: String| {
        let proxy = gateway.address.to_string();
        let args = ["--silent", "--show-error", "--cacert", "ca.pem", "--proxy", &proxy, &url];
        Program::new("curl").args(args).dir(gateway.path("")).run()
    };

    assert_eq!(curl(mock.url("/")).await.assert_ok().stdout, "ok");
    curl(format!("https://{}/", mock.address)).await.assert_failed(&["subtree violation"]);
    assert_eq!(mock.count(), 1);
}
