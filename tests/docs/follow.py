"""Follows one page in one shell, as a reader would: follow.py PAGE.

A `yaml` block that starts with `# NAME` is saved as that file. An `sh` block is run. In a `console`
block, each command is run and must print what the block shows. The pages use fixed ports and leave
processes running, so this is started in namespaces of its own.
"""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from markdown import Block, blocks
from transcript import commands, fits

TIMEOUT_SECONDS = 40
POLICY, LOG = Path("outpace.yaml"), Path("gateway.log")
# These change nothing, and a reader would run them some seconds after the calls that they show.
REPEATABLE = re.compile(r"outpace (status|usage|calls)|jq ")
# `.ci/run` has built the binary, and run the tests.
NOT_RUN = re.compile(r"cargo install|tests/run")


def wait_for(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting for {what}\n{read(LOG)}")
        time.sleep(0.1)


def read(file: Path) -> str:
    return file.read_text() if file.exists() else ""


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Reader:
    def __init__(self) -> None:
        self.shell = subprocess.Popen(
            ["bash"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.commands_run = 0

    def follow(self, block: Block) -> None:
        if block.language == "yaml":
            name = block.text.partition("\n")[0].removeprefix("# ")
            self.changing_files(lambda: Path(name).write_text(block.text))
        elif block.language == "sh":
            # A command goes on over the lines that are indented, and over a closing brace.
            for command in re.split(r"\n(?![ }])", block.text.strip()):
                if not NOT_RUN.match(command):
                    self.run(command)
        elif block.language == "console":
            for command, shown in commands(block.text):
                self.check(command, shown, block.figures_vary)

    def check(self, command: str, shown: str, figures_vary: bool) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not fits(shown, printed := self.run(command), figures_vary):
            if not REPEATABLE.match(command) or time.monotonic() > deadline:
                sys.exit(f"$ {command}\n{printed}\nThe page shows:\n{shown}")
            time.sleep(0.5)

    def run(self, command: str) -> str:
        """Waits for a server that the command starts, which is up before a reader types more."""
        self.commands_run += 1
        output, starts = (
            Path.home() / f"output-{self.commands_run}",
            logged("listening"),
        )
        self.changing_files(lambda: self.send(command, output))
        if command.startswith("outpace demo api"):
            wait_for("the mock", lambda: is_listening(9000))
        elif command.startswith("outpace run"):
            wait_for("the gateway", lambda: logged("listening") > starts)
        return output.read_text()

    def send(self, command: str, output: Path) -> None:
        assert self.shell.stdin and self.shell.stdout
        script = f"{{ {command}\n}} >{output} 2>&1 </dev/null; echo $?"
        print(script, file=self.shell.stdin, flush=True)
        if (code := self.shell.stdout.readline().strip()) != "0":
            sys.exit(f"$ {command}\n{read(output)}\nIt ended with {code}.")

    def changing_files(self, change: Callable[[], object]) -> None:
        """If that changes a running gateway's policy, waits until the gateway has read it."""
        policy, reloads = read(POLICY), logged("reloaded")
        change()
        if LOG.exists() and read(POLICY) != policy:
            wait_for("a reload", lambda: logged("reloaded") > reloads)
            # A reader takes at least this long, in which the mock's window empties.
            time.sleep(1)


def logged(word: str) -> int:
    return read(LOG).count(word)


def main(path: str) -> None:
    subprocess.run(["/sbin/ip", "link", "set", "lo", "up"], check=True)
    page, reader = Path(path).read_text(), Reader()
    for block in blocks(page):
        reader.follow(block)
    for command in re.findall(r"`(kill [^`]+)`", page):
        reader.run(command)
    if "kill %" in page:
        wait_for("the end", lambda: not any(map(is_listening, (8080, 9000))))


if __name__ == "__main__":
    main(sys.argv[1])
