"""Compares what a command printed with what a page says that it prints."""

import re

DURATION = r"\b\d+(?:\.\d+)? ?(?:ms|s|m \d+s|m)\b"
REQUEST_ID = r"\b[0-9a-f]{24}\b"
# In a block whose figures vary, 0 must still be 0 and a status line's code must be the same.
FIGURE = r"(?<![\w.,])(?!0(?![.\d])|200 OK|429 Too)\d+(?:[.,]\d+)*"


def commands(transcript: str) -> list[tuple[str, str]]:
    """Each command after a `$`, with the output that is shown for it."""
    parts = re.split(r"^\$ (.*)\n", transcript, flags=re.MULTILINE)
    return list(zip(parts[1::2], parts[2::2], strict=True))


def fits(shown: str, printed: str, figures_vary: bool) -> bool:
    """`...` stands for any text. Durations, ids and the widths of columns may differ."""

    def plain(text: str) -> str:
        text = re.sub(DURATION, "DURATION", re.sub(REQUEST_ID, "ID", text))
        text = re.sub(FIGURE, "FIGURE", text) if figures_vary else text
        return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())

    pieces = (re.escape(piece.strip()) for piece in plain(shown).split("..."))
    return re.fullmatch(".*".join(pieces), plain(printed), re.DOTALL) is not None
