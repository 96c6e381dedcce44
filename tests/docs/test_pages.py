"""The README, the tutorial and the guides do what they say."""

import os
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Callable
from pathlib import Path

from markdown import PROJECT
from transcript import fits

# tests/deploy follows the guide for Kubernetes, since that needs an API server.
GUIDES = [it for it in PROJECT.glob("docs/guides/*.md") if it.stem != "kubernetes"]
# Every process in these ends with the first, and none can reach a network.
NAMESPACES = ["--map-root-user", "--net", "--pid", "--fork", "--kill-child"]


class Pages(unittest.TestCase):
    def test_output_that_differs_does_not_fit(self) -> None:
        shown = "Sent 150 calls, which took 7s.\n  200 OK: 150"
        self.assertTrue(fits(shown, shown.replace("7s", "900ms"), False))
        self.assertTrue(fits(shown, shown.replace("150", "9"), True))
        self.assertFalse(fits(shown, shown.replace("150", "9"), False))
        self.assertFalse(fits(shown, shown.replace("150", "0"), True))
        self.assertFalse(fits(shown, f"{shown}\n  429 Too Many Requests: 1", True))


def following(page: Path) -> Callable[[Pages], None]:
    def test(case: Pages) -> None:
        home = Path(case.enterContext(tempfile.TemporaryDirectory()))
        (home / "work").mkdir()
        follow = [
            sys.executable,
            "-B",
            str(PROJECT / "tests/docs/follow.py"),
            str(page),
        ]
        ran = subprocess.run(
            ["unshare", *NAMESPACES, *follow],
            cwd=home / "work",
            env={
                "PATH": f"{PROJECT}/target/debug:{os.environ['PATH']}",
                "HOME": str(home),
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
            check=False,
        )
        case.assertEqual(ran.returncode, 0, f"\n{ran.stdout}")

    return test


for each in [PROJECT / "README.md", PROJECT / "docs/tutorial.md", *GUIDES]:
    setattr(Pages, f"test_{each.stem.lower().replace('-', '_')}", following(each))
