"""The Dockerfile and the Compose file, as far as they can be tested without an engine."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import yaml
from support import DEPLOY, PROJECT, Case, fetch, free_port, mounted

DOCKERFILE = DEPLOY / "docker/Dockerfile"


def instruction(name: str) -> list[str]:
    return re.findall(rf"^{name} (.+)", DOCKERFILE.read_text(), re.MULTILINE)


class Image(Case):
    def test_the_dockerfile_is_sound_and_not_root(self) -> None:
        self.assertEqual(self.output("dockerfile-utils", "lint", DOCKERFILE), "")
        self.assertRegex(instruction("USER")[-1], r"^[1-9]\d*:[1-9]\d*$")
        [rust] = re.findall(r"rust:([\d.]+)", instruction("FROM")[0])
        self.assertIn(f'rust-version = "{rust}"', (PROJECT / "Cargo.toml").read_text())

    def test_the_build_gets_every_file_that_the_compiler_read(self) -> None:
        lines = (DEPLOY / "docker/Dockerfile.dockerignore").read_text().splitlines()
        sent = [PROJECT / line[1:] for line in lines if line.startswith("!")]
        lists = (PROJECT / "target/debug/deps").glob("outpace*.d")
        read = {
            (PROJECT / line.removesuffix(":")).resolve()
            for each in lists
            for line in each.read_text().splitlines()
            if line.endswith(":") and not line.startswith("#")
        }
        self.assertIn(PROJECT / "config/outpace.yaml", read)
        for file in read:
            is_ours = file.is_relative_to(PROJECT) and "target" not in file.parts
            if is_ours and file.name != "clippy.toml":
                self.assertTrue(any(map(file.is_relative_to, sent)), file)

    def test_its_policy_runs_on_its_volume_and_passes_its_health_check(self) -> None:
        self.env |= {"OUTPACE_ADMIN_TOKEN": "a-token", "APP_PASSWORD": "a-password"}
        [volume], state = instruction("VOLUME"), self.folder / "state"
        policy = (DEPLOY / "docker/outpace.yaml").read_text()
        self.assertIn(f"state_dir: {volume}\n", policy)

        admin = self.start_gateway(mounted(policy, {volume: state}))

        [check] = instruction("    CMD")
        self.output(*json.loads(check.replace("http://127.0.0.1:8081", admin)))


class Compose(Case):
    def setUp(self) -> None:
        super().setUp()
        copy = self.folder / "deploy"
        shutil.copytree(DEPLOY, copy, ignore=shutil.ignore_patterns("secrets"))
        self.home = copy / "compose"
        self.output(self.home / "make-secrets")
        text = self.output("docker-compose", "config", "--format=json", cwd=self.home)
        self.stack: dict[str, Any] = json.loads(text.replace("$$", "$"))
        self.services: dict[str, Any] = self.stack["services"]

    def mounts(self, service: str) -> dict[str, Path]:
        mounts = {}
        for volume in self.services[service].get("volumes", []):
            mounts[volume["target"]] = source = self.folder / volume["source"]
            if volume["type"] == "volume":
                source.mkdir(exist_ok=True)
        for secret in self.services[service].get("secrets", []):
            file = self.stack["secrets"][secret["source"]]["file"]
            mounts[f"/run/secrets/{secret['source']}"] = Path(file)
        return mounts

    def test_every_mount_exists_and_every_port_is_on_loopback(self) -> None:
        for name, service in self.services.items():
            for source in self.mounts(name).values():
                self.assertTrue(source.exists(), source)
            for port in service.get("ports", []):
                self.assertEqual(port["host_ip"], "127.0.0.1")

    def test_secrets_are_private_and_made_once(self) -> None:
        secrets = self.home / "secrets"
        first = {file: file.read_text() for file in secrets.iterdir()}
        self.output(self.home / "make-secrets")

        self.assertEqual({file: file.read_text() for file in secrets.iterdir()}, first)
        self.assertEqual(len(set(first.values())), len(first))
        self.assertEqual(secrets.stat().st_mode & 0o777, 0o700)

    def test_the_gateway_runs_on_its_redis_and_takes_the_token_of_prometheus(
        self,
    ) -> None:
        redis, mounts, port = self.services["redis"], self.mounts("redis"), free_port()
        command = [mounted(word, mounts) for word in redis["command"]]
        command += ["--bind", "127.0.0.1", "--port", str(port)]
        self.serve(*command, is_up=lambda log: "Ready to accept" in log)
        check = mounted(redis["healthcheck"]["test"][1], mounts)
        self.output("sh", "-c", check.replace("redis-cli", f"redis-cli -p {port}"))
        ca = self.services["ca"]
        for _ in range(2):
            self.output(*ca["entrypoint"], cwd=self.mounts("ca")[ca["working_dir"]])

        mounts = self.mounts("outpace")
        policy = mounted((mounts["/etc/outpace"] / "outpace.yaml").read_text(), mounts)
        admin = self.start_gateway(policy.replace("redis:6379", f"127.0.0.1:{port}"))

        mounts = self.mounts("prometheus")
        config = mounts["/etc/prometheus/prometheus.yml"]
        config.write_text(mounted(config.read_text(), mounts))
        self.assertIn("rules found", self.output("promtool", "check", "config", config))
        [job] = yaml.safe_load(config.read_text())["scrape_configs"]
        token = Path(job["authorization"]["credentials_file"]).read_text()
        self.assertIn("\noutpace_store_up 1\n", fetch(f"{admin}/metrics", token))
        self.assertIn("BEGIN CERTIFICATE", fetch(f"{admin}/ca.pem"))
