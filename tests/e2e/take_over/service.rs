//! The script that `systemctl reload` runs, and what systemd is told.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tokio::net::UnixDatagram;

use super::*;

#[tokio::test]
async fn a_reload_takes_over_only_when_the_binary_is_new_and_fails_if_that_cannot_start() {
    let mock = Mock::ok(Wire::Plain).await;
    let setup = Setup::new(&Policy::api(&mock, "{}")).file("binary", "");
    let notify = setup.path("notify");
    let systemd = UnixDatagram::bind(&notify).unwrap();
    let mut gateway = setup.env("NOTIFY_SOCKET", notify.to_str().unwrap()).start().await;
    let (binary, first) = (gateway.path("binary"), gateway.pid().to_string());
    let install = |script: &str| {
        fs::write(&binary, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&binary, fs::Permissions::from_mode(0o755)).unwrap();
    };
    let reload = || {
        let script = Program::new(project_path("deploy/systemd/reload"))
            .args([binary.to_str().unwrap(), &first]);
        script.dir(gateway.path("")).env("STATE_DIRECTORY", gateway.path(".outpace")).run()
    };
    let pid =
        || fs::read_to_string(gateway.path(".outpace/outpace.pid")).unwrap().trim().to_owned();

    reload().await.assert_ok();
    gateway.logged("reloaded the policy").await;
    install("exit 1");
    reload().await.assert_failed(&["the old process goes on"]);
    assert_eq!(pid(), first);
    install(&format!("exec '{}' \"$@\" >new.log 2>&1", outpace_path()));
    reload().await.assert_ok();

    let (second, mut message) = (pid(), [0; 64]);
    let answer = gateway.api().get("/a").attempt().await;
    let length = with_timeout("a message to systemd", systemd.recv(&mut message)).await.unwrap();
    let old_exit = gateway.exited().await;
    Program::new("sh").args(["-c", &format!("kill -9 {second}")]).run().await.assert_ok();
    answer.unwrap().assert_ok();
    assert_eq!(&message[..length], format!("MAINPID={second}").as_bytes());
    assert!(old_exit.success());
}
