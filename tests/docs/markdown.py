"""Reads code blocks, links and headings out of a page."""

import re
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
FIGURES_VARY = "<!-- The figures vary. -->\n"
BLOCK = re.compile(
    rf"^({re.escape(FIGURES_VARY)})?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL
)


@dataclass
class Block:
    language: str
    text: str
    figures_vary: bool


def blocks(page: str) -> list[Block]:
    return [Block(it[2], it[3], bool(it[1])) for it in BLOCK.finditer(page)]


def links(page: str) -> list[str]:
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page))
    return re.findall(r"\]\(([^)\s]+)\)", prose)


def anchors(page: str) -> set[str]:
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)$", BLOCK.sub("", page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}
