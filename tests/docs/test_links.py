"""Every link and every mention of a page leads somewhere."""

import re
import subprocess
import unittest
from pathlib import Path

from markdown import PROJECT, anchors, links


def tracked(*patterns: str) -> list[Path]:
    names = subprocess.check_output(
        ["git", "ls-files", *patterns], cwd=PROJECT, text=True
    )
    return [PROJECT / name for name in names.splitlines()]


def leads_somewhere(page: Path, link: str) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target.read_text()))


class Links(unittest.TestCase):
    maxDiff = None

    def test_each_link_within_the_project_has_its_file_and_heading(self) -> None:
        broken = [
            f"{page.relative_to(PROJECT)}: {link}"
            for page in tracked("*.md")
            for link in links(page.read_text())
            if not link.startswith("https://") and not leads_somewhere(page, link)
        ]
        self.assertEqual(broken, [])

    def test_each_page_that_code_or_a_policy_names_exists(self) -> None:
        missing = [
            f"{file.relative_to(PROJECT)}: {name}"
            for file in tracked("*.rs", "*.py", "*.yaml", "*.toml")
            for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", file.read_text())
            if not (PROJECT / name).exists()
        ]
        self.assertEqual(missing, [])

    def test_the_index_lists_every_page(self) -> None:
        index = PROJECT / "docs/README.md"
        listed = {index.parent / link for link in links(index.read_text())}
        self.assertEqual(set(tracked("docs/*.md")) - listed, {index})
