"""The Debian package, the tarball and their systemd unit."""

import re
import shutil
from pathlib import Path

from support import DEPLOY, OUTPACE, VERSION, Case, fetch, mounted


class Packages(Case):
    def check_installed(self, root: Path, prefix: str) -> None:
        binary = root / prefix / "bin/outpace"
        self.output(binary, "init", root / "first.yaml")
        self.output(binary, "check", root / "first.yaml")
        completions = root / prefix / "share/bash-completion/completions/outpace"
        self.output("bash", "-n", completions)

        (root / "etc").mkdir(exist_ok=True)
        users = self.output(
            "systemd-sysusers", f"--root={root}", "--dry-run", "outpace.conf"
        )
        self.assertIn("user 'outpace'", users)

        # The unit depends on the system's own.
        shutil.copytree(
            "/lib/systemd/system", root / "lib/systemd/system", symlinks=True
        )
        analyze = ["systemd-analyze", f"--root={root}", "outpace.service"]
        self.assertEqual(self.output(analyze[0], "verify", *analyze[1:]), "")
        self.output(
            analyze[0], "security", "--offline=true", "--threshold=20", *analyze[1:]
        )
        binary.unlink()
        self.assert_fails("bin/outpace", analyze[0], "verify", *analyze[1:])

    def test_both_hold_a_working_gateway_and_a_sound_unit(self) -> None:
        out = self.folder / "a folder"
        self.output(DEPLOY / "package", "--binary", OUTPACE, "--out", out.name)
        self.output("sha256sum", "--check", "SHA256SUMS", cwd=out)
        [package], [tarball] = out.glob("*.deb"), out.glob("*.tar.gz")

        root = self.folder / "debian"
        self.output("dpkg-deb", "--raw-extract", package, root)
        self.output("md5sum", "--check", "DEBIAN/md5sums", cwd=root)
        fields = self.output("dpkg-deb", "--field", package)
        self.assertIn(f"Version: {VERSION.replace('-', '~', 1)}\n", fields)
        self.assertIn("libc6 (>=", fields)
        for line in self.output("dpkg-deb", "--contents", package).splitlines():
            self.assertRegex(line, r"^.rw.r-.r-. root/root ")
        [conffile] = (root / "DEBIAN/conffiles").read_text().split()
        self.output("outpace", "check", root / conffile.lstrip("/"))
        self.check_installed(root, "usr")

        root = self.folder / "tarball"
        (root / "usr/local").mkdir(parents=True)
        self.output(
            "tar", "-xf", tarball, "--strip-components=1", "-C", root / "usr/local"
        )
        self.check_installed(root, "usr/local")

    def test_what_is_not_the_gateway_is_not_packed(self) -> None:
        self.assert_fails("is not Outpace", DEPLOY / "package", "--binary", "/bin/true")
        self.assert_fails("cannot run", DEPLOY / "package", "--binary", "missing")
        self.assert_fails("usage", DEPLOY / "package", "--binary")

    def test_the_services_policy_keeps_its_state_where_the_unit_allows(self) -> None:
        unit = (DEPLOY / "systemd/outpace.service").read_text()
        [name] = re.findall(r"^StateDirectory=(.+)", unit, re.MULTILINE)
        policy = (DEPLOY / "systemd/outpace.yaml").read_text()
        self.assertIn(f"state_dir: /var/lib/{name} ", policy)
        state = self.folder / "state"

        admin = self.start_gateway(mounted(policy, {f"/var/lib/{name}": state}))

        self.assertEqual(fetch(f"{admin}/ca.pem"), (state / "ca.pem").read_text())
