"""The rules of docs/development/architecture.md that the compiler does not check."""

import subprocess
import unittest
from pathlib import Path

from imports import Crate, Module

ROOT = Path(__file__).parents[2]


def read_crate(folder: Path) -> Crate:
    sources: dict[Module, str] = {}
    for file in folder.rglob("*.rs"):
        parts = file.relative_to(folder).with_suffix("").parts
        if "tests" not in parts:
            module = tuple(part for part in parts if part not in ("mod", "lib", "main"))
            sources[module] = file.read_text()
    return Crate(sources)


def dependencies(package: str) -> list[str]:
    """A line for each crate in the package's production build: `name vVERSION FEATURES`."""
    command = ["cargo", "tree", "--locked", "--package", package, "--edges", "normal"]
    command += ["--prefix", "none", "--format", "{p} {f}"]
    return subprocess.check_output(command, cwd=ROOT, text=True).splitlines()


def crate_names(package: str) -> set[str]:
    return {line.split()[0] for line in dependencies(package)}


class Layout(unittest.TestCase):
    def test_no_two_modules_of_a_crate_import_each_other(self) -> None:
        folders = [ROOT / "gateway/src", *ROOT.glob("gateway/*/src")]
        self.assertIn(ROOT / "gateway/core/src", folders)
        for folder in folders:
            with self.subTest(crate=str(folder.relative_to(ROOT))):
                self.assertEqual(read_crate(folder).cycles(), [])

    def test_a_cycle_is_found_however_it_is_written(self) -> None:
        crate = Crate(
            {
                (): "mod a; mod b; mod c;",
                ("a",): "mod x; mod y; pub use x::X; pub use y::Y;",
                ("a", "x"): "use super::Y; pub struct X;",
                ("a", "y"): "use crate::{a::{X}, b::B}; pub struct Y;",
                ("b",): "pub struct B(crate::a::X);",
                ("c",): "mod z; use z::Z; use crate::b::B; pub struct C;",
                ("c", "z"): "use super::C; pub struct Z;",
            }
        )
        self.assertEqual(crate.cycles(), [("a", "b"), ("a::x", "a::y"), ("c", "c::z")])

    def test_the_core_has_no_runtime_sockets_or_clock(self) -> None:
        banned = {
            "tokio",
            "mio",
            "socket2",
            "nix",
            "redis",
            "rusqlite",
            "outpace-clock",
        }
        self.assertEqual(crate_names("outpace-core") & banned, set())

    def test_the_test_kit_shares_no_code_with_the_gateway(self) -> None:
        ours = {
            name
            for name in crate_names("outpace-testkit")
            if name.startswith("outpace")
        }
        self.assertEqual(ours, {"outpace-testkit"})

    def test_the_binary_is_built_without_features_for_tests(self) -> None:
        lines = dependencies("outpace")
        self.assertEqual([line for line in lines if "test-util" in line], [])
        ours = [line for line in lines if line.startswith("outpace")]
        self.assertEqual([line for line in ours if line.endswith("testing")], [])
