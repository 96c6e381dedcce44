"""Prints the body at a URL as it comes, fetched by httpx."""

import os
import sys

import httpx

headers = {"Authorization": f"Bearer {os.environ['API_KEY']}"}
with httpx.stream("GET", sys.argv[1], headers=headers, timeout=50) as reply:
    for piece in reply.iter_text():
        print(piece, end="", flush=True)
    reply.raise_for_status()
