"""Runs as root inside the virtual machine of tests/systemd/run."""

import json
import os
import signal
import subprocess
import threading
import time
import unittest
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from provider import Provider

POLICY = """
server: {{ listen: 127.0.0.1:8080, admin: 127.0.0.1:8081, state_dir: /var/lib/outpace, drain: 4m }}
providers:
  api:
    base_url: http://127.0.0.1:{port}
    limits:
      daily: {{ rate: 1000000, per: 1d }}
"""
POLICY_FILE = Path("/etc/outpace/outpace.yaml")
INSTALL = "dpkg --install outpace_*.deb"
UNPACK = (
    "tar -xf outpace-*.tar.gz --strip-components=1 --no-overwrite-dir -C /usr/local"
)


def shell(command: str) -> str:
    return subprocess.check_output(command, shell=True, text=True).strip()


def service(name: str) -> str:
    return shell(f"systemctl show outpace --value --property {name}")


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.1)
    raise TimeoutError(shell("journalctl --unit outpace --lines 30"))


def is_running(pid: str) -> bool:
    return Path("/proc", pid).exists()


def call(path: str = "fast") -> int:
    with urlopen(f"http://127.0.0.1:8080/api/{path}", b"", timeout=240) as reply:
        return int(reply.status)


def used() -> int:
    with urlopen("http://127.0.0.1:8081/v1/budgets") as reply:
        return int(json.load(reply)["budgets"][0]["used"])


class Service(unittest.TestCase):
    def setUp(self) -> None:
        self.provider = Provider()
        self.threads = ThreadPoolExecutor()
        self.addCleanup(self.remove)

    def remove(self) -> None:
        self.provider.may_answer.set()
        self.provider.shutdown()
        self.provider.server_close()
        shell(
            "systemctl disable --quiet --now outpace; dpkg --purge outpace;"
            "rm -rf /usr/local/* /var/lib/outpace /etc/outpace; systemctl daemon-reload"
        )

    def start(self, install: str = INSTALL) -> None:
        shell(install)
        POLICY_FILE.parent.mkdir(exist_ok=True)
        POLICY_FILE.write_text(POLICY.format(port=self.provider.server_port))
        shell("systemctl enable --quiet --now outpace")
        wait_for(call)

    def slow_call(self) -> Future[int]:
        reply = self.threads.submit(call, "slow")
        wait_for(lambda: "/slow" in self.provider.received)
        return reply

    @contextmanager
    def no_call_fails(self) -> Iterator[None]:
        is_over = threading.Event()

        def send() -> set[int]:
            return {call() for _ in iter(lambda: is_over.wait(0.05), True)}

        senders = [self.threads.submit(send) for _ in range(2)]
        try:
            yield
        finally:
            is_over.set()
        self.assertEqual([sender.result() for sender in senders], [{204}, {204}])

    def check_upgrades(self, upgrade: str) -> None:
        pids = [service("MainPID")]
        slow = self.slow_call()
        with self.no_call_fails():
            for _ in range(2):
                shell(upgrade)
                pids.append(service("MainPID"))
            self.provider.may_answer.set()
            self.assertEqual(slow.result(), 204)
            wait_for(lambda: not any(map(is_running, pids[:-1])))
            shell("systemctl reload outpace")

        self.assertEqual(len(set(pids)), 3)
        self.assertEqual(service("MainPID"), pids[-1], "the binary was not new")
        self.assertEqual(service("NRestarts"), "0")
        self.assertGreaterEqual(used(), len(self.provider.received))

    def test_the_package_upgrades_and_no_call_fails(self) -> None:
        self.start()
        self.check_upgrades(INSTALL)

    def test_the_tarball_upgrades_and_no_call_fails(self) -> None:
        self.start(f"{UNPACK} && systemd-sysusers outpace.conf")
        self.check_upgrades(f"{UNPACK} && systemctl reload outpace")

    def test_an_upgrade_that_cannot_start_leaves_the_old_process(self) -> None:
        self.start()
        old, policy = service("MainPID"), POLICY_FILE.read_text()
        with self.no_call_fails():
            POLICY_FILE.write_text("providers: 7")
            self.assertIn("old Outpace is still running", shell(f"{INSTALL} 2>&1"))
            # This one is valid, but the provider has that port.
            POLICY_FILE.write_text(
                policy.replace("8081", str(self.provider.server_port))
            )
            self.assertIn("old Outpace is still running", shell(f"{INSTALL} 2>&1"))
            self.assertEqual(service("MainPID"), old)

            POLICY_FILE.write_text(policy)
            shell("systemctl reload outpace")
        self.assertNotEqual(service("MainPID"), old)

    def test_a_process_that_took_over_is_restarted_if_it_crashes(self) -> None:
        self.start()
        old = service("MainPID")
        shell(INSTALL)
        wait_for(lambda: not is_running(old))

        os.kill(int(service("MainPID")), signal.SIGKILL)

        wait_for(lambda: service("NRestarts") == "1" and call())

    def test_a_stop_waits_for_the_calls_of_an_old_process(self) -> None:
        self.start()
        slow = self.slow_call()
        shell(INSTALL)

        shell("systemctl stop --no-block outpace")
        # Long enough for a process with no calls of its own to exit.
        time.sleep(10)
        self.assertEqual(service("ActiveState"), "deactivating")
        self.provider.may_answer.set()

        self.assertEqual(slow.result(), 204)
        wait_for(lambda: service("ActiveState") == "inactive")
        self.assertEqual(service("Result"), "success")

    def test_removing_keeps_the_state_and_purging_deletes_it(self) -> None:
        self.start()
        pid = service("MainPID")

        shell("dpkg --remove outpace")
        self.assertFalse(is_running(pid))
        self.assertTrue(Path("/var/lib/outpace/state.db").exists())

        shell("dpkg --purge outpace")
        self.assertFalse(Path("/var/lib/outpace").exists())
