"""Prints a user's name from PyGithub or, with `stream`, a download."""

import os
import sys

from github import Auth, Github

github = Github(
    base_url=sys.argv[1], auth=Auth.Token(os.environ["API_KEY"]), retry=None
)
if "stream" in sys.argv:
    for piece in github.requester.getStream("/asset")[2]:
        print(piece.decode(), end="", flush=True)
else:
    print(github.get_user("someone").name, end="")
