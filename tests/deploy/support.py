"""Programs and servers for the tests of deploy/. Servers listen on loopback only."""

import json
import os
import re
import socket
import ssl
import subprocess
import tempfile
import time
import tomllib
import unittest
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
DEPLOY = PROJECT / "deploy"
OUTPACE = PROJECT / "target/debug/outpace"
VERSION: str = tomllib.loads((PROJECT / "Cargo.toml").read_text())["package"]["version"]
TIMEOUT_SECONDS = 180


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def fetch(
    url: str, token: str = "", body: object = None, tls: ssl.SSLContext | None = None
) -> str:
    """Raises OSError unless the reply is a success."""
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    )
    request = urllib.request.Request(url, data, headers)
    with opener.open(request, timeout=TIMEOUT_SECONDS) as reply:
        return str(reply.read().decode())


def mounted(text: str, mounts: Mapping[str, Path]) -> str:
    """`text`, with each path in a container changed to what is mounted there."""
    targets = "|".join(map(re.escape, mounts))
    return re.sub(rf"({targets})(?![\w.-])", lambda found: str(mounts[found[1]]), text)


class Case(unittest.TestCase):
    """Has a folder of its own, and gives programs none of this machine's settings."""

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        path = f"{OUTPACE.parent}:{os.environ['PATH']}"
        self.env = {"PATH": path, "HOME": str(self.folder)}

    def attempt(
        self, *command: str | Path, cwd: Path | None = None
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            cwd=cwd or self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )

    def output(self, *command: str | Path, cwd: Path | None = None) -> str:
        ran = self.attempt(*command, cwd=cwd)
        self.assertEqual(ran.returncode, 0, f"{command}\n{ran.stdout}{ran.stderr}")
        return ran.stdout + ran.stderr

    def assert_fails(self, words: str, *command: str | Path) -> None:
        ran = self.attempt(*command)
        self.assertNotEqual(ran.returncode, 0, command)
        self.assertIn(words, ran.stdout + ran.stderr)

    def serve(self, *command: str | Path, is_up: Callable[[str], object]) -> str:
        """Starts a server for the rest of the test, and returns its log once that is up."""
        log = Path(tempfile.mkdtemp(dir=self.folder)) / "log"
        with log.open("w") as file:
            server = subprocess.Popen(
                command, cwd=self.folder, env=self.env, stdout=file, stderr=file
            )
        self.addCleanup(server.wait)
        self.addCleanup(server.kill)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            try:
                if is_up(text := log.read_text()):
                    return text
            except OSError:
                pass
            time.sleep(0.1)
        self.fail(f"{command[0]} did not start:\n{log.read_text()}")

    def check_policy(self, policy: str) -> None:
        (self.folder / "checked.yaml").write_text(policy)
        self.assertNotIn("warning", self.output("outpace", "check", "checked.yaml"))

    def start_gateway(self, policy: str) -> str:
        """Checks a shipped policy, runs it on free ports, and returns the admin port's URL."""
        self.check_policy(policy)
        policy, moved = re.subn(r"[\d.]+:808[01]\b", "127.0.0.1:0", policy)
        self.assertEqual(moved, 2)
        (self.folder / "running.yaml").write_text(policy)
        listening = re.compile(r'"admin":"(.+?)"')
        run = ["run", "--config", "running.yaml", "--log-format", "json"]
        log = self.serve("outpace", *run, is_up=listening.search)
        return f"http://{listening.findall(log)[0]}"
