"""The Helm chart: what it renders is run here, and installed into a real API server."""

import base64
import json
import re
import ssl
import urllib.request
from pathlib import Path
from typing import Any

import yaml
from support import DEPLOY, PROJECT, VERSION, Case, fetch, free_port, mounted

CHART = DEPLOY / "helm/outpace"
ONE = ["--set", "image.repository=registry.example/outpace"]
SEVERAL = [*ONE, "--values", str(DEPLOY / "helm/several-nodes.yaml")]
SECRET_KEYS = ["admin-token", "read-token", "secret", "app-password", "redis-password"]
TOKEN = "the-clusters-token"


class Chart(Case):
    def render(self, *flags: str) -> dict[str, Any]:
        text = self.output("helm", "template", "outpace", CHART, *flags)
        return {each["kind"]: each for each in yaml.safe_load_all(text) if each}

    def policy(self, objects: dict[str, Any]) -> str:
        """As the pod would read it, with the Secrets that docs/guides/kubernetes.md makes."""
        secret, ca = self.folder / "secret", self.folder / "ca"
        if not secret.exists():
            secret.mkdir()
            for key in SECRET_KEYS:
                (secret / key).write_text(f"the-{key}-of-this-release-which-is-long")
            self.output("outpace", "ca", ca)
            (ca / "ca.pem").rename(ca / "tls.crt")
            (ca / "ca.key").rename(ca / "tls.key")
        pod = objects["Deployment"]["spec"]["template"]["spec"]
        sources = {"outpace": secret, "outpace-ca": ca, "tls": self.folder / "tls"}
        volumes = {
            volume["name"]: sources[volume["secret"]["secretName"]]
            if "secret" in volume
            else self.folder / volume["name"]
            for volume in pod["volumes"]
        }
        [container] = pod["containers"]
        mounts = {
            each["mountPath"]: volumes[each["name"]]
            for each in container["volumeMounts"]
        }
        return mounted(objects["ConfigMap"]["data"]["outpace.yaml"], mounts)

    def run_pod(self, objects: dict[str, Any], policy: str) -> str:
        admin = self.start_gateway(policy)
        [container] = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            fetch(admin + container[probe]["httpGet"]["path"])
        return admin

    def test_its_rules_are_the_shipped_alerts_for_its_own_job(self) -> None:
        objects = self.render(*ONE, "--set", "prometheusRule.enabled=true")
        shipped = (CHART.parent.parent / "prometheus/alerts.yaml").read_text()
        job = objects["Service"]["metadata"]["name"]

        self.assertEqual(
            objects["PrometheusRule"]["spec"],
            yaml.safe_load(shipped.replace(".*outpace.*", job)),
            "copy deploy/prometheus/alerts.yaml into the chart",
        )

    def test_it_passes_the_linter_and_has_the_gateways_version(self) -> None:
        for flags in (ONE, SEVERAL):
            self.output("helm", "lint", "--strict", CHART, *flags)
        chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
        self.assertEqual(chart["appVersion"], VERSION)

    def test_one_node_keeps_its_state_on_its_volume(self) -> None:
        objects = self.render(*ONE)
        policy = self.policy(objects)
        self.assertIn(f"state_dir: {self.folder}", policy)

        admin = self.run_pod(objects, policy)

        self.assertEqual(
            fetch(f"{admin}/ca.pem"), (self.folder / "state/ca.pem").read_text()
        )
        self.assertEqual(
            objects["Deployment"]["spec"]["strategy"], {"type": "Recreate"}
        )

    def test_with_a_certificate_the_probes_and_the_scrape_use_tls(self) -> None:
        flags = ["--set", "tlsSecret=tls", "--set", "serviceMonitor.enabled=true"]
        objects, tls = self.render(*ONE, *flags), self.folder / "tls"
        self.output("outpace", "ca", tls)
        (tls / "ca.pem").rename(tls / "tls.crt")
        (tls / "ca.key").rename(tls / "tls.key")
        # The kubelet does not check the certificate either.
        unchecked = ssl.create_default_context()
        unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE

        admin = self.start_gateway(self.policy(objects)).removeprefix("http")

        [container] = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            get = container[probe]["httpGet"]
            url = get["scheme"].lower() + admin + get["path"]
            with urllib.request.urlopen(url, context=unchecked) as reply:
                self.assertEqual(reply.status, 200)
        [scrape] = objects["ServiceMonitor"]["spec"]["endpoints"]
        self.assertEqual(scrape["scheme"], "https")

    def test_several_nodes_use_the_store_and_the_given_ca(self) -> None:
        objects = self.render(*SEVERAL, "--set", "serviceMonitor.enabled=true")
        policy = self.policy(objects)
        redis = self.start_redis((self.folder / "secret/redis-password").read_text())

        admin = self.run_pod(objects, policy.replace("redis:6379", redis))

        self.assertEqual(
            fetch(f"{admin}/ca.pem"), (self.folder / "ca/tls.crt").read_text()
        )
        [scrape] = objects["ServiceMonitor"]["spec"]["endpoints"]
        token = (
            self.folder / "secret" / scrape["authorization"]["credentials"]["key"]
        ).read_text()
        self.assertIn("\noutpace_store_up 1\n", fetch(f"{admin}/metrics", token))

    def test_a_policy_arrives_as_it_was_saved_and_replaces_no_pod(self) -> None:
        file = self.folder / "own.yaml"
        text = "---\nproviders:\n  'no': { preset: github, docs: null } # {{ .Values }}"
        flags = [
            *ONE,
            "--set-file",
            f"policy={file}",
            "--set",
            "server.allow_from={10.0.0.0/8}",
        ]
        pods = []
        for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
            file.write_text(saved)
            objects = self.render(*flags)
            self.assertTrue(self.policy(objects).startswith(saved))
            self.check_policy(self.policy(objects))
            pods.append(objects["Deployment"])
        self.assertEqual(pods[0], pods[1])
        self.assertNotEqual(
            self.render(*flags, "--set", "server.threads=2")["Deployment"], pods[1]
        )

    def test_a_pod_gets_time_to_drain(self) -> None:
        objects = self.render(*SEVERAL, "--set", "drainSeconds=600,stopDelaySeconds=20")

        self.assertEqual(
            yaml.safe_load(self.policy(objects))["server"]["drain"], "600s"
        )
        pod = objects["Deployment"]["spec"]["template"]["spec"]
        self.assertGreater(pod["terminationGracePeriodSeconds"], 620)

    def test_values_that_cannot_work_are_refused(self) -> None:
        starter = PROJECT / "config/outpace.yaml"
        for words, flags in [
            ("image.repository", []),
            ("need server.store", [*ONE, "--set", "replicas=2"]),
            ("caSecret", [*SEVERAL, "--set", "caSecret="]),
            ("sets server.listen itself", [*ONE, "--set", "server.listen=:80"]),
            ("take `server` out", [*ONE, "--set-file", f"policy={starter}"]),
            ("replicaCount", [*ONE, "--set", "replicaCount=2"]),
        ]:
            self.assert_fails(words, "helm", "template", CHART, *flags)

    def test_kubernetes_takes_it_under_its_restricted_standard(self) -> None:
        api, certificate = self.start_api_server()
        tls = ssl.create_default_context(cafile=certificate)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"metadata": {"name": "egress", "labels": labels}}
        fetch(f"{api}/api/v1/namespaces", TOKEN, namespace, tls)
        helm = [
            "helm",
            "upgrade",
            "--install",
            "outpace",
            str(CHART),
            "--namespace=egress",
        ]
        helm += [
            f"--kube-apiserver={api}",
            f"--kube-ca-file={certificate}",
            f"--kube-token={TOKEN}",
        ]

        for flags, strategy in [
            (ONE, "Recreate"),
            (SEVERAL, "RollingUpdate"),
            (ONE, "Recreate"),
        ]:
            self.assertNotIn("warning", self.output(*helm, *flags).lower())
            path = "apis/apps/v1/namespaces/egress/deployments/outpace"
            spec = json.loads(fetch(f"{api}/{path}", TOKEN, tls=tls))["spec"]
            self.assertEqual(spec["strategy"]["type"], strategy)
            pod = {"metadata": {"name": "one"}, "spec": spec["template"]["spec"]}
            pods = f"{api}/api/v1/namespaces/egress/pods?dryRun=All"
            fetch(pods, TOKEN, pod, tls)
        del pod["spec"]["securityContext"]
        with self.assertRaisesRegex(OSError, "403"):
            fetch(pods, TOKEN, pod, tls)

    def test_the_guide_leads_to_three_nodes_that_share_a_store(self) -> None:
        guide = (PROJECT / "docs/guides/kubernetes.md").read_text()
        (self.folder / "deploy").symlink_to(DEPLOY)
        self.env["REDIS_PASSWORD"] = password = "the-password-of-redis"
        api, certificate = self.start_api_server()
        for setting in [
            f"set-cluster test --server={api} --certificate-authority={certificate}",
            f"set-credentials test --token={TOKEN}",
            "set-context test --cluster=test --user=test",
            "use-context test",
        ]:
            self.output("kubectl", "config", *setting.split())

        for kind, text in re.findall(r"```(yaml|sh)\n(.*?)```", guide, re.DOTALL):
            if kind == "sh":
                self.output("bash", "-ec", text)
            else:
                (self.folder / text.split()[1]).write_text(text)

        # The cluster has no node, so its pods are run here, from what it has stored.
        def stored(name: str) -> Any:
            return json.loads(self.output("kubectl", "get", name, "--output=json"))

        for name, folder in [("outpace", "secret"), ("outpace-ca", "ca")]:
            (self.folder / folder).mkdir(exist_ok=True)
            for file, data in stored(f"secret/{name}")["data"].items():
                (self.folder / folder / file).write_bytes(base64.b64decode(data))
        objects = {it: stored(f"{it}/outpace") for it in ("Deployment", "ConfigMap")}
        policy = self.policy(objects).replace("redis:6379", self.start_redis(password))
        replicas = objects["Deployment"]["spec"]["replicas"]
        admins = [self.run_pod(objects, policy) for _ in range(replicas)]
        [shown] = re.findall(r"8081/readyz\n(.*)\n", guide)
        self.assertEqual(fetch(f"{admins[-1]}/readyz"), shown)

    def start_redis(self, password: str) -> str:
        port = free_port()
        flags = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", password]
        self.serve("redis-server", *flags, is_up=lambda log: "Ready to accept" in log)
        return f"127.0.0.1:{port}"

    def start_api_server(self) -> tuple[str, Path]:
        """With no node and no controller, so that nothing is ever run."""
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.serve(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            is_up=lambda _: fetch(f"{etcd}/health"),
        )
        self.output("outpace", "ca", "signer")
        (self.folder / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n")
        port, certificate = free_port(), self.folder / "apiserver.crt"
        api = f"https://127.0.0.1:{port}"
        self.serve(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={port}",
            f"--cert-dir={self.folder}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=https://issuer.example",
            "--service-account-key-file=signer/ca.pem",
            "--service-account-signing-key-file=signer/ca.key",
            "--disable-admission-plugins=ServiceAccount",
            is_up=lambda _: fetch(
                f"{api}/readyz",
                TOKEN,
                tls=ssl.create_default_context(cafile=certificate),
            ),
        )
        return api, certificate
